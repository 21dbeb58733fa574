import copy

import pytest
import timm.scheduler
import torch
from torch.optim import lr_scheduler

from hydra_optim import ConfigError, build_scheduler, resolve
from tests.helpers import SGD, Net, build, composed, train

HEAD = {"head": {"select": {"name": "head"}, "lr_mult": 10}}


def pair(**schedule):
    model = Net()
    rest = [p for name, p in model.named_parameters() if not name.startswith("head")]
    old = torch.optim.SGD([{"params": rest}, {"params": model.head.parameters(), "lr": 1.0}], 0.1)
    return model, old, resolve(model, {"optimizer": SGD, "group": HEAD, "schedule": schedule})


def warm_cosine(old):
    warmup = lr_scheduler.LinearLR(old, 0.1, total_iters=10)
    return lr_scheduler.SequentialLR(old, [warmup, lr_scheduler.CosineAnnealingLR(old, 90)], [10])


@pytest.mark.parametrize(
    ("make", "schedule"),
    [
        (warm_cosine, {"kind": "cosine", "warmup": 10, "start_ratio": 0.1}),
        (lambda old: lr_scheduler.LambdaLR(old, lambda n: 1 - n / 100), {"kind": "linear"}),
        (
            lambda old: timm.scheduler.CosineLRScheduler(old, 100, 1e-3, t_in_epochs=False),
            {"kind": "cosine", "min_lr": 1e-3},
        ),
        (
            lambda old: timm.scheduler.StepLRScheduler(old, decay_t=3, decay_rate=0.1),
            {"kind": "multistep", "milestones": ["3 epochs"]},
        ),
    ],
)
def test_equal_curves_give_nothing_and_the_originals_stay(make, schedule):
    _, old, plan = pair(**schedule)
    scheduler = make(old)
    before = copy.deepcopy((old.state_dict(), scheduler.state_dict()))
    assert plan.diff(old, scheduler=scheduler, total_steps=100, steps_per_epoch=20) == []
    assert (old.state_dict(), scheduler.state_dict()) == before
    assert len(pair(kind="constant")[2].diff(plan, total_steps=100, steps_per_epoch=20)) == 2


def test_one_step_of_many_is_found():
    _, old, plan = pair(kind="multistep", milestones=[2001])
    scheduler = lr_scheduler.MultiStepLR(old, [2002])
    assert plan.diff(old, scheduler=scheduler, total_steps=3000)[1] == (
        "head.weight, head.bias: lr 0.1 here, 1 there at step 2001; 1 of 3000 steps differ"
    )


def test_a_scheduler_in_mid_run_is_compared_from_there():
    model, old, plan = pair(kind="cosine", warmup=10, start_ratio=0.1)
    scheduler = warm_cosine(old)
    train(model, old, range(15), scheduler)
    assert plan.diff(old, scheduler=scheduler, total_steps=100) == []
    assert "of 86 steps differ" in plan.diff(old, scheduler=scheduler, total_steps=101)[0]
    with pytest.raises(ConfigError, match="at step 15"):
        plan.diff(old, scheduler=scheduler, total_steps=15)


def test_our_own_scheduler_can_be_the_old_one():
    overrides = ("schedule=cosine", "grad_clip.norm=1")
    model, old = build(*overrides)
    scheduler = build_scheduler(old, composed(*overrides), 50)
    assert resolve(model, composed(*overrides)).diff(old, scheduler, 50) == []
    assert resolve(model, composed("schedule=linear")).diff(old, scheduler, 50)
    assert scheduler.last_epoch == 0


def test_what_cannot_be_compared_is_refused():
    _, old, plan = pair(kind="cosine")
    for scheduler, steps, message in [
        (lr_scheduler.StepLR(old, 1), None, "needs the length"),
        (lr_scheduler.StepLR(pair(kind="cosine")[1], 1), 10, "of the optimizer to compare"),
        (lr_scheduler.ReduceLROnPlateau(old), 10, "follow a metric"),
    ]:
        with pytest.raises(ConfigError, match=message):
            plan.diff(old, scheduler=scheduler, total_steps=steps)
