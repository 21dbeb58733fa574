"""The model's trainable parameters change after the optimizer was built."""

import pytest
import torch
from torch import nn

from hydra_optim import build_optimizer, build_scheduler
from tests.helpers import SGD, Net, loss_at, train
from tests.schedules.helpers import one_warning

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

FROZEN_STEM = {"optimizer": SGD, "group": {"stem": {"select": {"name": "*stem"}, "freeze": True}}}


def add_adapter(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["hidden"]), model)


CHANGES = {
    "head.weight": lambda model: setattr(model, "head", nn.Linear(16, 3)),
    "head.1.weight": lambda m: setattr(m, "head", nn.Sequential(m.head, nn.Linear(3, 3))),
    "stem.weight": lambda model: model.stem.requires_grad_(),
    "norm.weight": lambda model: model.norm.load_state_dict(model.norm.state_dict(), assign=True),
    "lora_B": add_adapter,
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("extra", [{}, {"grad_clip": {"norm": 1}}])
def test_a_change_warns_once_within_100_steps(name, extra):
    model = Net()
    optimizer = build_optimizer({"net": model} if extra else model, FROZEN_STEM | extra)
    train(model, optimizer, range(1))  # just after a look, so the wait is the longest
    CHANGES[name](model)
    with one_warning(f"{name}.*replan"):
        train(model, optimizer, range(100))
    train(model, optimizer, range(100))


def test_a_change_before_the_first_step_is_an_error():
    model = Net()
    optimizer = build_optimizer(model, {"optimizer": SGD})
    model.head = nn.Linear(16, 3)
    with pytest.raises(RuntimeError, match=r"replaced head\.weight"):
        train(model, optimizer, range(1))


@pytest.mark.parametrize("through_data", [False, True])
def test_what_the_user_trains_in_another_way_is_left_alone(through_data):
    model = Net()
    optimizer = build_optimizer(model, FROZEN_STEM)
    model.stem.requires_grad_()
    model.unused = nn.Linear(1, 1)
    second = torch.optim.SGD(model.stem.parameters(), lr=0.1)
    for step in range(100):
        loss_at(model, step).backward()
        optimizer.step()
        if step % 20 == 5 and through_data:
            for weight in model.stem.parameters():
                weight.data -= weight.grad
        elif step % 20 == 5:
            second.step()
        model.zero_grad()


def test_timed_freezes_added_groups_and_swapped_parameters_are_no_change():
    cfg = {"optimizer": SGD, "group": {"late": {"select": {"name": "stem"}, "freeze_until": 99}}}
    model = Net()
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg)
    model.load_state_dict(model.state_dict(), assign=True)
    for group in optimizer.param_groups:  # as accelerate does after sharding
        group["params"] = [model.get_parameter(name) for name in group["param_names"]]
    train(model, optimizer, range(2), scheduler)
    model.head = nn.Linear(16, 3)
    optimizer.add_param_group({"params": model.head.parameters()})
    train(model, optimizer, range(100), scheduler)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_engine_may_step_flat_tensors_one_at_a_time(stage):
    cfg = {"optimizer": SGD, "schedule": {"kind": "linear"}}
    cfg["group"] = {"slow": {"select": {"name": "stem"}, "lr_mult": 0.1}}
    model = Net()
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, 100)
    groups = optimizer.param_groups
    flats = [nn.Parameter(torch.zeros(4)) for _ in groups]
    loss_at(model, 0).backward()
    for _ in range(100):
        for group, flat in zip(groups, flats, strict=True):
            for other in groups:
                other["params"] = [flat] if other is group else []
            flat.grad = torch.ones(4)
            optimizer.param_groups = [group] if stage == 2 else groups
            optimizer.step()
        optimizer.param_groups = groups
        scheduler.step()
    assert sorted(flat[0].item() for flat in flats) == pytest.approx([-5.05, -0.505], rel=1e-5)
