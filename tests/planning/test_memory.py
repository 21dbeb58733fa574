"""`plan.memory` against the bytes that a real optimizer holds after real steps."""

import pickle
import random

import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hydra_optim import build_optimizer, build_scheduler, compose, resolve
from tests.helpers import optimizer_presets

pytestmark = pytest.mark.filterwarnings("ignore::hydra_optim.OptimWarning", "ignore:Complex")

STAGES = ("lookahead.k=2", "weight_average.decay=0.9")
RAMP = "++option_schedules={momentum:{points:[[0,0.5],[5,0.9]]}}"


def model_in(dtype=torch.float32):
    """With a tie, a frozen layer, two layers of one shape, and a matrix too narrow for Muon."""
    table, head = nn.Embedding(130, 40), nn.Linear(40, 130)
    head.weight = table.weight
    hidden = [nn.Conv2d(4, 8, 3), nn.Linear(40, 120), nn.Linear(40, 120), nn.Linear(40, 2)]
    frozen = nn.Linear(7, 7).requires_grad_(False)
    return nn.Sequential(table, *hidden, frozen, nn.LayerNorm(40), head).to(dtype)


def measured(model, cfg, steps=3):
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, total_steps=100)
    getattr(optimizer, "train", lambda: None)()
    second_order = getattr(optimizer, "is_second_order", False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for _ in range(steps):
        loss = sum((weight.sin().abs() ** 2).sum() for weight in trained)
        grads = torch.autograd.grad(loss, trained, create_graph=second_order)
        for weight, grad in zip(trained, grads, strict=True):
            weight.grad = grad
        optimizer.step()
        scheduler.step()

    def size(values):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(values))
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())

    return {
        "weights": size(list(model.parameters())),
        "gradients": size([weight.grad for weight in trained]),
        "state": size(optimizer.state_dict()["state"]),
    }


def check(cfg, dtype=torch.float32):
    with torch.device("meta"):
        plan = resolve(model_in(dtype), cfg)
    assert plan.memory == measured(model_in(dtype), cfg)


def test_by_hand_and_as_printed():
    with torch.device("meta"):
        model = nn.Linear(100_000, 10_000, bias=False, dtype=torch.bfloat16)
    plan = resolve(model, compose("weight_rounding=master"))
    assert plan.memory == {"weights": 2e9, "gradients": 2e9, "state": 12e9 + 4}
    assert "memory: weights 2 GB, gradients 2 GB, state 12 GB" in str(plan).splitlines()
    assert "state 12 GB" in plan._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [
        *((torch.float32, "auto"), (torch.float64, "auto"), (torch.float16, "auto")),
        *((torch.bfloat16, "nearest"), (torch.bfloat16, "master")),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", optimizer_presets())
def test_every_preset(name, dtype, rounding):
    if (name, rounding) == ("adahessian", "master") or (name, dtype) == (
        "adamw8bit",
        torch.float64,
    ):
        pytest.skip("it cannot train so")
    check(compose(f"optimizer={name}", f"weight_rounding={rounding}"), dtype)


@pytest.mark.parametrize(
    ("dtype", "overrides"),
    [
        (torch.float32, ["group=muon", *STAGES]),
        (torch.float32, ["group=muon", "+group.muon.optimizer.algo=adamuon"]),
        (torch.float32, ["optimizer=momentum", "optimizer._target_=timm.optim.Muon"]),
        (torch.bfloat16, ["group=muon", "weight_rounding=master", *STAGES]),
        (torch.float16, STAGES),
        (torch.float64, ["optimizer=lion", *STAGES]),
        (torch.complex64, ["weight_average.decay=0.9"]),
        (torch.float32, ["+group.a={select:{name:'2'},options:{amsgrad:true}}"]),
        (torch.float32, ["+group.a={select:{name:'2'},freeze:true}", *STAGES]),
        (torch.float32, ["+group.a={select:{name:'2'},freeze_until:1}"]),
        (torch.float32, ["optimizer=novograd", "+optimizer.amsgrad=true"]),
        (torch.float32, ["optimizer=momentum", "optimizer.momentum=0"]),
        (torch.float32, ["optimizer=momentum", "optimizer.momentum=0", "schedule=one_cycle"]),
        pytest.param(
            torch.float32,
            ["optimizer=rmsprop", "optimizer.momentum=0", RAMP],
            marks=pytest.mark.slow,
        ),
        (torch.float32, ["optimizer=momentum", "optimizer.momentum=0", RAMP]),
    ],
    ids=str,
)
def test_rules_stages_and_several_optimizers(dtype, overrides):
    check(compose(*overrides), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cls",
    [
        torch.optim.Adagrad,
        pytorch_optimizer.CAME,
        pytorch_optimizer.MADGRAD,
        schedulefree.AdamWScheduleFree,
    ],
)
def test_third_parties_classes_are_observed(cls):
    check({"optimizer": {"_target_": cls, "lr": 1e-3}})


class Late(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            entry = self.state[weight]
            entry["step"] = entry.get("step", 0) + 1
            if entry["step"] == 10:
                entry["slow"] = weight.clone()


class Aside(torch.optim.SGD):
    def step(self):
        self.copies = [weight.clone() for weight in self.param_groups[0]["params"]]


class InPairs(torch.optim.SGD):
    def step(self):
        weights = self.param_groups[0]["params"]
        for first, second in zip(weights[::2], weights[1::2], strict=False):
            self.state[first]["both"] = torch.cat([first.flatten(), second.flatten()])


def wrapped(params, lr=0.1):
    return timm.optim.Lookahead(torch.optim.SGD(params, lr))


@pytest.mark.parametrize("target", [Late, Aside, wrapped, torch.optim.LBFGS, InPairs])
def test_state_that_cannot_be_foretold_is_unknown(target):
    plan = resolve(nn.Linear(2, 2), {"optimizer": {"_target_": target, "lr": 0.1}})
    assert plan.memory == {"weights": 24, "gradients": 24, "state": None}
    assert "state unknown" in str(plan)


def test_sparse_gradients_and_packed_weights_are_unknown():
    plan = resolve(nn.Embedding(5, 2, sparse=True), compose("optimizer=sgd"))
    assert plan.memory == {"weights": 40, "gradients": None, "state": None}
    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False)
    assert resolve(model, compose()).memory == {"weights": None, "gradients": 8, "state": 20}


def test_two_parameters_on_one_memory_are_one_weight():
    model, cfg = model_in(torch.bfloat16), compose("weight_rounding=master", *STAGES)
    model[3].weight.data = model[2].weight.data
    assert resolve(model, cfg).memory == measured(model, cfg)


def test_it_is_observed_on_demand_and_unnoticed(capsys):
    steps, hooked = [], []

    class Noisy(torch.optim.Adam):
        def step(self):
            steps.append(print(torch.rand(1, device="cpu"), random.random()))
            super().step()

    plan = resolve(nn.Linear(2, 2), {"optimizer": Noisy})
    assert not steps
    before = torch.get_rng_state(), random.getstate()
    with register_optimizer_step_pre_hook(lambda *_: hooked.append(1)), torch.inference_mode():
        assert plan.memory["state"] == 2 * (24 + 4)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert not hooked and not capsys.readouterr().out


def test_it_survives_a_pickle_and_an_older_one_knows_nothing():
    plan = pickle.loads(pickle.dumps(resolve(nn.Linear(2, 2), compose())))
    assert plan.memory == {"weights": 24, "gradients": 24, "state": 56}
    del plan._storage, plan._memory
    assert set(plan.memory.values()) == {None} and "memory" not in str(plan)
