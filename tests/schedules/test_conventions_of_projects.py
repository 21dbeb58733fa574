"""Keys that public projects turned out to need. Expected values are worked out by hand."""

import math

import pytest
import torch

from hydra_optim import ConfigError, build_optimizer, build_scheduler, compose
from tests.helpers import model_of
from tests.schedules.helpers import built, curves, rule_for_b


@pytest.mark.parametrize(
    ("extend", "expected"),
    [
        (-1, [1, 0.8, 0.6, 0.4, 0.2, 0]),
        ("-1 epoch", [1, 0.75, 0.5, 0.25, 0, 0]),
        ("-50%", [1, 2 / 3, 1 / 3, 0, 0, 0]),
    ],
)
def test_a_negative_extend_reaches_the_floor_sooner(extend, expected):
    schedule = {"kind": "linear", "extend": extend}
    for lrs in curves(6, epoch=2, schedule=schedule, group=rule_for_b(schedule=schedule)):
        assert lrs == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"kind": "linear", "warmup": 2, "extend": -4}, "extend=-4: after a warm-up of 2"),
        ({"kind": "wsd", "cooldown": 4, "extend": -3}, "cooldown=4: .* does not fit in 3 steps"),
        ({"kind": "linear", "extend": -1.5}, "extend=-1.5"),
        ({"kind": "linear", "warmup": -1}, "warmup=-1: must be at least 0"),
    ],
)
def test_a_negative_duration_that_makes_no_sense_is_refused(schedule, message):
    with pytest.raises(ConfigError, match=message):
        built(6, schedule=schedule)


def test_an_inverse_sqrt_from_the_start_holds_the_peak_until_its_timescale():
    schedule = {"kind": "inverse_sqrt", "warmup": 2, "timescale": 4, "decay_from_start": True}
    [lrs] = curves(17, schedule=schedule)
    assert lrs[:6] + lrs[16:] == pytest.approx([0, 0.5, 1, 1, 1, math.sqrt(0.8), 0.5])


@pytest.mark.parametrize("interval", [2, "1 epoch", "40%"])
def test_drop_every_drops_at_each_multiple(interval):
    schedule = {"kind": "multistep", "drop_every": interval, "gamma": 0.5}
    assert curves(5, epoch=2, schedule=schedule) == [[1, 1, 0.5, 0.5, 0.25]]


def test_drop_every_needs_no_length():
    schedule = {"kind": "multistep", "drop_every": 1, "gamma": 0.5}
    assert curves(None, steps=4, schedule=schedule) == [[1, 0.5, 0.25, 0.125]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs schedule.milestones or schedule.drop_every"),
        ({"drop_every": 2, "milestones": [3]}, "both milestones and drop_every"),
        ({"drop_every": "1 epoch"}, "drop_every='1 epoch': give build_scheduler the steps_per"),
    ],
)
def test_a_multistep_must_say_in_one_way_when_it_drops(keys, message):
    with pytest.raises(ConfigError, match=message):
        built(6, schedule={"kind": "multistep", **keys})


def slope(step, total_steps, rise):
    return rise * step / total_steps


def test_a_functions_node_gives_it_arguments():
    def curve(rise):
        return {"kind": "curve", "function": {"_target_": f"{__name__}.slope", "rise": rise}}

    cfg = {"schedule": curve(1), "group": rule_for_b(schedule=curve(2))}
    assert curves(4, **cfg) == [[0, 0.25, 0.5, 0.75], [0, 0.5, 1, 1.5]]


def test_an_argument_that_the_function_lacks_is_named():
    function = {"_target_": f"{__name__}.slope", "_partial_": True, "raise": 1}
    with pytest.raises(ConfigError, match=r"schedule\.function at step 0 .*'raise'"):
        built(4, schedule={"kind": "curve", "function": function})


def test_one_cycles_momentum_follows_an_override_of_the_peaks_time():
    cfg = compose("schedule=one_cycle", "schedule.points.1.0=2", "group=none")
    optimizer = build_optimizer(model_of({"a": [1]}), cfg)
    scheduler = build_scheduler(optimizer, cfg, total_steps=40)
    scheduler.step()
    scheduler.step()
    [group] = optimizer.param_groups
    assert (group["lr"], group["betas"][0]) == pytest.approx((1e-3, 0.85))


def test_a_curve_finds_the_momentum_of_a_class_that_has_no_defaults():
    weight, bias = torch.nn.Linear(1, 1).parameters()
    groups = [{"params": weight, "momentum": 0.9}, {"params": bias, "betas": (0.9, 0.99)}]
    optimizer = torch.optim.Optimizer([group | {"lr": 1} for group in groups], defaults={})
    build_scheduler(optimizer, {"option_schedules": {"momentum": {"points": [[0, 0.5]]}}})
    first, second = optimizer.param_groups
    assert (first["momentum"], second["betas"]) == (0.5, (0.5, 0.99))
