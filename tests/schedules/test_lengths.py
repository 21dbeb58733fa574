"""Durations in epochs, and runs with no set length."""

import math
import re

import pytest

from hydra_optim import ConfigError, compose, resolve
from tests.helpers import model_of
from tests.schedules.helpers import TORCH, UNIT, built, curves, rule_for_b

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

LINEAR = {"kind": "linear"}
PLACES = {
    "schedule.warmup": lambda d: {"schedule": {"kind": "constant", "warmup": d}},
    "schedule.cooldown": lambda d: {"schedule": {"kind": "wsd", "cooldown": d}},
    "schedule.extend": lambda d: {"schedule": {"kind": "cosine", "extend": d}},
    "schedule.timescale": lambda d: {"schedule": {"kind": "inverse_sqrt", "timescale": d}},
    "schedule.milestones": lambda d: {"schedule": {"kind": "multistep", "milestones": [1, d]}},
    "schedule.stages.0.steps": lambda d: {
        "schedule": {"kind": "stages", "stages": [{"steps": d, "schedule": LINEAR}] * 4}
    },
    "group.b.freeze_until": lambda d: {"group": rule_for_b(freeze_until=d)},
    "group.b.freeze_from": lambda d: {"group": rule_for_b(freeze_from=d)},
    "group.b.schedule.warmup": lambda d: {
        "group": rule_for_b(schedule={"kind": "constant", "warmup": d})
    },
}


@pytest.mark.parametrize("key", PLACES)
def test_epochs_equal_their_steps_wherever_a_duration_goes(key):
    assert curves(24, epoch=4, **PLACES[key]("1.5 epochs")) == curves(24, **PLACES[key](6))
    with pytest.raises(ConfigError, match=rf"{key}='1.5 epochs'.*steps_per_epoch"):
        built(24, **PLACES[key]("1.5 epochs"))


@pytest.mark.parametrize(
    "text", ["1 epoch", "1 epochs", "1.0 Epochs", " 1epoch ", "1\xa0epoch", "1ep"]
)
def test_epochs_as_people_type_them(text):
    schedule = {"kind": "constant", "warmup": text}
    assert curves(None, 4, epoch=2, schedule=schedule) == [[0, 0.5, 1, 1]]


@pytest.mark.parametrize("text", ["epochs", "-1 epochs", "0,5 epochs", "5% epochs", "1e999 epochs"])
def test_epochs_that_are_no_number_are_refused(text):
    with pytest.raises(ConfigError, match=re.escape(f"schedule.warmup={text!r}")):
        built(9, epoch=2, schedule={"kind": "constant", "warmup": text})


def test_epochs_on_the_command_line_and_in_the_plan():
    cfg = compose("schedule.warmup=0.5 epochs")
    assert curves(3, epoch=3, schedule=cfg.schedule) == [pytest.approx([0, 2 / 3, 1])]
    cfg = {"optimizer": UNIT, "group": rule_for_b(freeze_until="2 epochs")}
    assert "frozen until 2 epochs" in str(resolve(model_of({"a": [1], "b": [1]}), cfg))


@pytest.mark.parametrize("total", [None, -1, math.inf])
def test_a_run_with_no_set_length(total):
    schedule = {"kind": "multistep", "warmup": 2, "milestones": [3], "gamma": 0.5}
    rules = rule_for_b(schedule=LINEAR, freeze_until=1, freeze_from=3)
    found = curves(total, 5, schedule=schedule, group=rules)
    assert found == [[0, 0.5, 1, 0.5, 0.5], [0, 1, 0.5, 0, 0]]
    stages = {"kind": "stages", "stages": [{"steps": 2, "schedule": LINEAR}] * 2}
    assert curves(total, 5, schedule=stages) == [[1, 0.5, 1, 0.5, 0]]
    halving = {"_target_": TORCH + "ExponentialLR", "gamma": 0.5}
    assert curves(total, 3, schedule=halving) == [[1, 0.5, 0.25]]


@pytest.mark.parametrize(
    ("key", "cfg"),
    [
        *((key, PLACES[key]("25%")) for key in PLACES if not key.endswith(("down", "extend"))),
        ("schedule.kind", {"schedule": {"kind": "cosine"}}),
        ("schedule.cycles", {"schedule": {"kind": "constant", "cycles": 2}}),
        ("group.b.schedule.kind", {"group": rule_for_b(schedule=LINEAR)}),
        ("weight_decay_schedule.kind", {"weight_decay_schedule": LINEAR | {"end_ratio": 2}}),
        ("schedule._target_", {"schedule": {"_target_": TORCH + "OneCycleLR", "max_lr": 1}}),
    ],
)
def test_the_key_that_needs_a_length_is_named(key, cfg):
    with pytest.raises(ConfigError, match=rf"^{key}=.*total_steps"):
        built(None, **cfg)


@pytest.mark.parametrize(("warmup", "timescale"), [(4, None), (4, 10), (0, 3), (0, None)])
@pytest.mark.parametrize("total", [None, 10])
def test_inverse_sqrt_equals_that_of_transformers(warmup, timescale, total):
    optimization = pytest.importorskip("transformers.optimization")
    theirs = optimization.get_inverse_sqrt_schedule(built(1)[1], warmup, timescale)
    schedule = {"kind": "inverse_sqrt", "warmup": warmup, "timescale": timescale}
    expected = [theirs.lr_lambdas[0](step) for step in range(40)]
    assert curves(total, 40, schedule=schedule) == [pytest.approx(expected)]
