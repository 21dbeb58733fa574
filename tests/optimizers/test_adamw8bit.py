"""`optimizer=adamw8bit`, on layers that are large enough to get 8-bit state."""

import sys

import pytest
import torch
from torch import nn

from hydra_optim import (
    ConfigError,
    OptimWarning,
    build_optimizer,
    build_scheduler,
    compose,
    resolve,
)
from tests.helpers import assert_identical, distributed_round_trip, through_a_file

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

RULES = (
    "+group.slow={select:{name:'0'},lr_mult:0.1,options:{betas:[0.8,0.9]}}",
    *("schedule=linear", "schedule.warmup=0", "grad_clip.norm=0.01"),
)


@pytest.fixture
def bitsandbytes(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or its import would ask the Hub for one
    return pytest.importorskip("bitsandbytes")


def new_model(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(8, 64, 3), nn.Flatten(), nn.Linear(64, 64)
    return nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)


def backward(model, step):
    model.zero_grad()
    inputs = torch.randn(4, 8, 3, 3, generator=torch.Generator().manual_seed(step))
    # bitsandbytes makes a weight contiguous when it first steps it, and on some CPUs a convolution
    # rounds by the layout. A run that has not yet stepped must get the same gradients.
    conv, inputs = model[0], inputs.to(model[0].weight.dtype)
    features = nn.functional.conv2d(inputs, conv.weight.contiguous(), conv.bias)
    model[1:](features).float().square().mean().backward()


def start(model, *overrides):
    cfg = compose("optimizer=adamw8bit", *overrides)
    optimizer = build_optimizer(model, cfg)
    return model, optimizer, build_scheduler(optimizer, cfg, total_steps=8)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        scheduler.step()


def test_without_the_extra_the_error_names_it(monkeypatch):
    for name in {"bitsandbytes", *(n for n in sys.modules if n.startswith("bitsandbytes."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigError, match=r"pip install 'hydra-optim\[bitsandbytes\]'"):
        resolve(new_model(), compose("optimizer=adamw8bit"))


@pytest.mark.slow
def test_rules_a_schedule_and_clipping_equal_a_loop_by_hand(bitsandbytes):
    model, optimizer, scheduler = start(new_model(), *RULES)
    train(model, optimizer, scheduler, range(5))

    twin, slow = new_model(), {"lr": 1e-4, "betas": (0.8, 0.9)}
    groups = [
        {"params": [twin[0].weight], **slow},
        {"params": [twin[0].bias], "weight_decay": 0, **slow},
        {"params": [twin[2].weight]},
        {"params": [twin[2].bias], "weight_decay": 0},
    ]
    by_hand = bitsandbytes.optim.AdamW8bit(groups, lr=1e-3, weight_decay=0.05)
    linear = torch.optim.lr_scheduler.LambdaLR(by_hand, lambda step: 1 - step / 8)
    for step in range(5):
        backward(twin, step)
        nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
        by_hand.step()
        linear.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
    assert optimizer.state[model[0].weight]["state1"].dtype == torch.uint8


@pytest.mark.slow
def test_bf16_weights_need_masters_to_keep_small_updates(bitsandbytes):
    def final_weight(*overrides):
        model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
        nn.init.ones_(model.weight)
        cfg = compose("optimizer=adamw8bit", "optimizer.weight_decay=0", *overrides)
        optimizer = build_optimizer(model, cfg)
        for _ in range(50):
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step()
        return model.weight.float().mean().item()

    assert final_weight("weight_rounding=master") == pytest.approx(1 - 50 * 1e-3, abs=0.004)
    with pytest.warns(OptimWarning, match="weight_rounding=master"):
        assert final_weight() == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("how", ["file", "distributed"])
@pytest.mark.parametrize(
    ("dtype", "more"),
    [
        (torch.float32, []),
        (torch.bfloat16, ["weight_rounding=nearest"]),
        (torch.bfloat16, [*RULES, "weight_rounding=master", "lookahead.k=2"]),
        (torch.float32, [*RULES, "weight_average.decay=0.5"]),
    ],
    ids=["plain", "bf16", "masters", "average"],
)
def test_a_resume_is_exact(bitsandbytes, dtype, more, how, tmp_path):
    first, second = (start(new_model(dtype, seed), *more) for seed in (0, 1))
    train(*first, range(3))
    if how == "distributed":
        distributed_round_trip(tmp_path, first[:2], second[:2])
    for old, new in list(zip(first, second, strict=True))[2 if how == "distributed" else 0 :]:
        new.load_state_dict(through_a_file(old.state_dict()))
    train(*first, range(3, 6))
    train(*second, range(3, 6))
    assert_identical(first[0], second[0])
    assert_identical(first[1].state_dict()["state"], second[1].state_dict()["state"])
