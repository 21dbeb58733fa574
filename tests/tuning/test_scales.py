"""Each kind of value moves on its own scale, and keeps its unit."""

import functools
import math
import shlex
from dataclasses import dataclass

import pytest
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from omegaconf import OmegaConf

from hydra_optim import ConfigError, compose, tune
from hydra_optim.config.validation import read_config
from tests.tuning.landscapes import Counted, write_record

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("no_plot")]


@pytest.mark.parametrize(
    ("key", "start", "second"),  # the first step is a factor of 3.16
    [
        ("optimizer.betas.1", 0.999, 0.9968),
        ("optimizer.momentum", 0.9, 0.68),
        ("optimizer.momentum", 0, 0.68),
        ("optimizer.alpha", 0.99, 0.968),
        ("adam_beta1", 0.8, 0.37),
        ("weight_average.decay", 0.9999, 0.99968),
        ("option_schedules.momentum.points.0.1", 0.85, 0.53),
        ("discount", 0.99, 0.968),
        ("lr_decay", 0.95, 0.84),
        ("lr_step_size", 30, 95),
        ("loss_scale", 1, 3.2),
        ("optimizer.rho", 0.05, 0.16),
        ("bn_momentum", 0.1, 0.32),
        ("model.dropout", 0.5, 0.99),
        ("optimizer.lr", 0.9, 2.8),
        ("optimizer.weight_decay", 1, 3.2),
        ("grad_clip.norm", 1, 3.2),
        ("head_lr", 1, 3.2),
        ("beta", 4.0, 13.0),
        ("lookahead.k", 6, 19),
        ("batch_size", 128, 400),
        ("schedule.warmup", 100, 320),
        ("schedule.warmup", "1e3", 3200),
        ("schedule.warmup", 0.5, 0.99),
        ("schedule.warmup", "5%", "16%"),
        ("schedule.cooldown", "50%", "100%"),
        ("group.a.freeze_until", "1 epoch", "3.2 epochs"),
    ],
)
def test_the_first_step(key, start, second):
    cfg = functools.reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), start)
    value = tune(lambda cfg: 0, cfg, 2, keys=key).trials[1].values[key]
    assert (value, type(value)) == (second, type(second))


def test_a_beta_is_found_by_its_distance_from_one():
    objective = Counted(lambda cfg: math.log10((1 - cfg.optimizer.betas[1]) / 0.05) ** 2)
    found = tune(objective, compose(), 8, keys="optimizer.betas.1")
    assert found.cfg.optimizer.betas == [0.9, pytest.approx(0.95, abs=0.01)]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("key", "start", "ends"),
    [
        ("beta2", 0.99, (0, 0.999999)),
        ("warmup", 100, (1, None)),
        ("warmup", 0.1, (None, 0.99)),
        ("warmup", "10%", (None, 100)),
    ],
)
def test_however_far_it_walks_a_value_keeps_its_meaning(key, start, ends, sign):
    def amount(cfg):
        assert type(cfg[key]) is type(start)
        return float(str(cfg[key]).removesuffix("%"))

    def objective(cfg):
        return sign * (-math.log(1 - amount(cfg)) if key == "beta2" else math.log(amount(cfg)))

    assert ends[sign < 0] in (None, amount(tune(objective, {key: start}, 7, keys=key).cfg))


def test_it_ends_when_every_whole_number_has_been_tried():
    found = tune(lambda cfg: abs(cfg["k"] - 3), {"k": 2}, keys="k", bounds={"k": (1, 4)})
    assert sorted(trial.values["k"] for trial in found.trials) == [1, 2, 3, 4]
    assert found.overrides == ["k=3"] and "Only whole numbers" in str(found)


def test_it_backs_away_from_a_start_that_diverges_with_no_lr_to_lower():
    found = tune(
        lambda cfg: 0 if cfg["warmup"] > 50 else math.nan, {"warmup": 10}, 3, keys="warmup"
    )
    assert found.cfg == {"warmup": 100}


def test_tuples_and_declared_floats(tmp_path):
    @dataclass
    class Settings:
        betas: tuple = (0.9, 0.99)
        gain: float = 1

    keys = ["betas.1", "gain"]
    found = tune(lambda c: c.betas[1] - c.gain, Settings(), 3, keys=keys, folder=tmp_path)
    assert found.cfg == Settings((0.9, 0.968), 3.2)
    assert OmegaConf.load(tmp_path / "tuned/lr_ratios.yaml") == {"betas": [0.9, 0.968], "gain": 3.2}


@pytest.mark.parametrize("start", [1, 1.5, -0.1])
def test_a_beta_must_start_below_one(start):
    with pytest.raises(ConfigError, match="from 0 to below 1"):
        tune(lambda cfg: 0, {"betas": [start]}, keys="betas.0")


def test_the_overrides_and_the_preset_keep_the_units(tmp_path):
    fixed = ["schedule=wsd", "schedule.warmup=5%", "schedule.cooldown=2 epochs", "lookahead.k=6"]
    keys = ["schedule.warmup", "schedule.cooldown", "lookahead.k", "optimizer.betas.1"]
    cfg, scores = compose(*fixed), iter(range(0, -9, -1))
    found = tune(lambda cfg: next(scores), cfg, 5, keys=keys, folder=tmp_path)
    tuned = read_config(compose(*fixed, *shlex.split(str(found).splitlines()[-1])))
    assert (tuned.schedule.warmup, tuned.schedule.cooldown) == (0.16, "6.3 epochs")
    assert (tuned.lookahead.k, tuned.optimizer["betas"]) == (19, [0.9, 0.9968])
    OmegaConf.save(cfg, tmp_path / "app.yaml")
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert read_config(hydra_compose("app", ["+tuned=lr_ratios"])) == tuned


@pytest.mark.parametrize(
    ("key", "start", "runs", "best", "kind"),
    [
        ("beta2", 0.9, [(0.9, 2), (2.8, 0), (0.28, 1), (4200.0, None)], "beta2=0.28", float),
        ("warmup", 100, [(100.0, 2), (320.0, 1), (0.19, 0), (3.2, None)], "warmup=320", int),
        ("gain", 1, [(1.0, 2), (3.2, 1)], "gain=3.2", float),
    ],
)
def test_an_older_search_goes_on_without_its_senseless_runs(tmp_path, key, start, runs, best, kind):
    write_record(tmp_path, {key: start}, key, runs)
    objective = Counted(lambda cfg: 9)
    found = tune(objective, {key: start}, 5, keys=key, folder=tmp_path)
    assert found.overrides == [best] and len(found.trials) == 5
    assert {type(cfg[key]) for cfg in objective.calls} == {kind}
    assert not {cfg[key] for cfg in objective.calls} & {value for value, _ in runs}
