"""The scheduler goes on from its step when the optimizer gets a new plan."""

import pytest

from hydra_optim import ConfigError, build_optimizer
from hydra_optim.config.validation import read_config
from hydra_optim.optimizers.attachment import loop_of
from tests.helpers import unit_step
from tests.schedules.helpers import TORCH, UNIT, built, rule_for_b

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def regroup(model, optimizer, **cfg):
    cfg = {"optimizer": UNIT, "group": rule_for_b(lr_mult=0.1), **cfg}
    optimizer.param_groups[:] = build_optimizer(model, cfg).param_groups
    loop_of(optimizer).take_up(model, read_config(cfg), len(optimizer.param_groups))


@pytest.mark.parametrize(
    ("schedule", "now", "then"),
    [
        (None, 0.5, 0.25),
        ({"kind": "poly", "power": 2}, 1 / 4, 1 / 16),
        ({"_target_": TORCH + "ExponentialLR", "gamma": 0.1}, 0.01, 0.001),
    ],
)
def test_new_groups_follow_the_new_schedule_or_else_the_old(schedule, now, then):
    model, optimizer, scheduler = built(4, schedule={"kind": "linear"})
    for _ in range(2):
        unit_step(model, optimizer)
        scheduler.step()
    regroup(model, optimizer, schedule=schedule)
    assert scheduler.get_last_lr() == pytest.approx([now, now / 10])
    unit_step(model, optimizer)
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([then, then / 10])


def test_plateau_keeps_its_drops_and_its_best():
    plateau = {"kind": "plateau", "patience": 0, "gamma": 0.5}
    model, optimizer, scheduler = built(None, schedule=plateau)
    scheduler.step(1.0)
    scheduler.step(3.0)
    regroup(model, optimizer, schedule=plateau)
    scheduler.step(2.0)
    assert scheduler.get_last_lr() == [0.25, 0.025]


def test_a_config_that_cannot_be_scheduled_changes_nothing():
    model, optimizer, scheduler = built(None, schedule={"kind": "constant", "warmup": 4})
    groups = list(optimizer.param_groups)
    with pytest.raises(ConfigError, match="total_steps"):
        regroup(model, optimizer, schedule={"kind": "cosine"})
    optimizer.param_groups[:] = groups
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]


def test_a_new_timed_freeze_needs_a_scheduler_in_mid_run_too():
    model, _, _ = built(1)
    optimizer = build_optimizer(model, {"optimizer": UNIT})
    unit_step(model, optimizer)
    regroup(model, optimizer, group=rule_for_b(freeze_from=5))
    with pytest.raises(ConfigError, match="needs a scheduler"):
        unit_step(model, optimizer)
