"""Which keys a search moves, and how they are written back."""

import functools
import math
import shlex

import pytest
import torch
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from omegaconf import OmegaConf

from hydra_optim import ConfigError, OptimConfig, OptimWarning, Rule, Selector, compose, tune
from tests.tuning.landscapes import Counted, config

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def searched(cfg, **options):
    return list(tune(lambda cfg: 0, cfg, budget=1, **options).best.values)


def improving():
    """Each run beats the last, so that a short search moves every key."""
    scores = iter(range(0, -99, -1))
    return lambda cfg: next(scores)


def test_the_default_keys_are_the_optimizers_lr_and_what_the_rules_set():
    own = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}}
    rules = {"a": {"lr": "1e-4"}, "b": {"lr_mult": 2, "lr": None}, "c": {"layer_decay": 0.7}}
    assert searched(config(**rules, d={"weight_decay": 1}, e=own)) == [
        "optimizer.lr",
        "group.a.lr",
        "group.b.lr_mult",
        "group.c.layer_decay",
        "group.e.optimizer.lr",
    ]


def test_our_keys_may_be_nested_among_an_apps_own():
    app = {
        "run": {"optim": config(a={"lr": 1})},
        "log": {"optimizer": True},
        "todo": "???",
        "where": "${hydra:job.name}",
    }
    assert searched(OmegaConf.create(app)) == ["run.optim.optimizer.lr", "run.optim.group.a.lr"]


@pytest.mark.parametrize("preset", ["group=muon", "recipe=tower_optimizers"])
def test_an_lr_that_follows_another_stays_tied(preset):
    found = tune(improving(), compose(preset), budget=2)
    rule = next(rule for rule in found.cfg.group.values() if rule and "optimizer" in rule)
    assert rule.optimizer.lr == found.cfg.optimizer.lr != compose(preset).optimizer.lr
    assert not any("muon" in override for override in found.overrides)


def test_an_lr_that_comes_from_a_variable_is_searched():
    assert searched(OmegaConf.create(config("${lr}", a={}) | {"lr": 0.1})) == ["optimizer.lr"]


@pytest.mark.parametrize(
    ("cfg", "key", "left"),
    [
        (config(a={"lr_mult": 0}), "group.a.lr_mult", ["optimizer.lr"]),
        (config(None, a={"lr": 1}), "optimizer.lr", ["group.a.lr"]),
    ],
)
def test_zero_and_null_are_left_alone_unless_asked_for(cfg, key, left):
    with pytest.warns(OptimWarning, match=f"{key} is (0|unset)"):
        assert searched(cfg) == left
    with pytest.raises(ConfigError, match=f"{key}=.*above 0"):
        searched(cfg, keys=[key])


@pytest.mark.parametrize("cfg", [config(None, a={}), {"optimizer": torch.optim.AdamW}, {"lr": 1}])
def test_a_config_without_an_lr_is_refused(cfg):
    with pytest.raises(ConfigError, match="no lr to search"):
        searched(cfg)


@pytest.mark.parametrize(("start", "best"), [(0.75, 0.5), (1, 0.8), (0.75, 3)])
def test_layer_decay_is_searched_up_to_one(start, best):
    objective = Counted(lambda cfg: math.log(cfg["layer_decay"] / best) ** 2)
    found = tune(objective, {"layer_decay": start}, budget=8, keys="layer_decay")
    assert found.cfg["layer_decay"] == pytest.approx(min(best, 1), abs=0.03)
    assert max(cfg["layer_decay"] for cfg in objective.calls) <= 1


def test_dataclasses_and_read_only_configs_keep_their_type():
    cfg = OptimConfig({"_target_": torch.optim.SGD, "lr": 1}, {"a": Rule(Selector(), lr=1)})
    tuned = tune(improving(), cfg, budget=3).cfg
    assert (tuned.optimizer["lr"], tuned.group["a"].lr, cfg.group["a"].lr) == (3.2, 3.2, 1)
    frozen = OmegaConf.create(config(1), flags={"readonly": True})
    assert tune(lambda cfg: -torch.tensor(cfg.optimizer.lr), frozen, 2).cfg.optimizer.lr == 3.2


def test_an_optimizer_may_be_a_partial():
    cfg = {"optimizer": functools.partial(torch.optim.SGD, lr=1)}
    assert tune(improving(), cfg, budget=2).cfg["optimizer"].keywords == {"lr": 3.2}
    assert cfg["optimizer"].keywords == {"lr": 1}


def test_the_overrides_and_the_preset_give_the_config_back(tmp_path):
    app = config(**{name: {"lr_mult": 1e-6} for name in ("blocks.0", "my rule", "a:b,c")})
    app["stages"] = [{"lr": 1, "name": "x"}]
    OmegaConf.save(app, tmp_path / "app.yaml")
    keys = [*(f"group.{name}.lr_mult" for name in app["group"]), "stages.0.lr"]
    found = tune(improving(), OmegaConf.create(app), budget=5, keys=keys, folder=tmp_path)
    assert list(found.best.values.values()) == [3.2e-6] * 3 + [3.2]
    pasted = shlex.split(str(found).splitlines()[-1])
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert hydra_compose("app", pasted) == found.cfg
        assert hydra_compose("app", ["+tuned=lr_ratios"]) == found.cfg
