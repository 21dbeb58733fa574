import dataclasses
import inspect
import re

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from hydra_optim import ConfigError, OptimConfig, Rule, Selector, build_optimizer, compose, resolve
from hydra_optim.config import schema
from hydra_optim.config.validation import read_config
from tests.helpers import ADAMW, Net, presets

KEYS = [
    "lr_transfer",
    "option_schedules",
    "weight_average",
    "weight_rounding",
    "optimizer",
    "group",
    "roles",
    "lookahead",
    "grad_clip",
    "schedule",
    "weight_decay_schedule",
]


def rules(*overrides):
    return read_config(compose(*overrides)).group


def app(folder, files, *overrides):
    """Compose as another Hydra app would, with its own `config.yaml`."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        searchpath = "\nhydra: {searchpath: [pkg://hydra_optim.conf]}" * (name == "config.yaml")
        (folder / name).write_text(text + searchpath)
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        assert compose("optimizer=sgd").optimizer.momentum == 0.9  # and the app is unharmed
        return hydra.compose("config", list(overrides))


def test_the_keys():
    assert sorted(compose()) == sorted(KEYS)


@pytest.mark.parametrize("name", presets("group"))
def test_no_decay_comes_first_with_every_preset_but_none(name):
    assert list(rules(f"group={name}"))[:1] == ([] if name == "none" else ["no_decay"])


def test_presets_and_command_line_rules_compose_by_name():
    two = ("group=[vision_lowlr,text_lowlr]",)
    added = ("+group.proj.select.name=connector", "+group.proj.lr_mult=10")
    found = rules(*two, *added, "group.text.lr_mult=0.5")
    assert {name: rule.lr_mult for name, rule in found.items()} == {
        "no_decay": None,
        "vision": 0.1,
        "text": 0.5,
        "proj": 10,
    }
    assert list(rules(*two, "group.vision=null")) == ["no_decay", "text"]


def test_adding_a_preset_keeps_an_edit_to_no_decay(tmp_path):
    files = {
        "config.yaml": "defaults: [optim, _self_]",
        "group/mine.yaml": "no_decay: {weight_decay_mult: 0.5}",
    }
    cfg = app(tmp_path, files, "group=[mine,vision_lowlr]")
    assert read_config(cfg).group["no_decay"].weight_decay_mult == 0.5


def test_presets_work_under_a_key(tmp_path):
    files = {"config.yaml": "defaults: [optim@train, _self_]"}
    choices = ("optimizer@train.optimizer=lookahead_sgd", "group@train.group=muon")
    config = read_config(app(tmp_path, files, *choices).train)
    assert (config.lookahead.k, config.group["muon"].optimizer["lr"]) == (6, 0.1)
    config = read_config(app(tmp_path, files, "+recipe@train=grounded_detection").train)
    assert (config.optimizer["lr"], config.schedule.kind) == (1e-4, "multistep")
    assert next(iter(config.group)) == "language"


def test_a_recipe_that_would_leave_the_nest_is_an_error(tmp_path):
    files = {"config.yaml": "defaults: [optim@train, _self_]"}
    with pytest.raises(hydra.errors.ConfigCompositionException):
        app(tmp_path, files, "recipe@train.recipe=grounded_detection")


def test_lookahead_presets_are_a_shorthand():
    short, long = compose("optimizer=lookahead_lamb"), compose("optimizer=lamb", "lookahead.k=6")
    assert read_config(short) == read_config(long) == read_config({**short, "lookahead": None})
    assert compose("optimizer=lookahead_lamb", "lookahead.k=3").lookahead.k == 3


def test_numbers_as_pyyaml_leaves_them():
    text = "optimizer: {_target_: torch.optim.AdamW, lr: 1e-3, eps: 1e-6, betas: [0, 0.99]}"
    group = build_optimizer(Net(), yaml.safe_load(text)).param_groups[0]
    assert repr((group["lr"], group["eps"], group["betas"])) == "(0.001, 1e-06, (0.0, 0.99))"
    with pytest.raises(ConfigError, match=r"optimizer\.lr='abc'"):
        resolve(Net(), yaml.safe_load(text.replace("1e-3", "abc")))


def test_dataclasses_dicts_and_configs_are_one_language():
    typed = OptimConfig(ADAMW, group={"all": Rule(Selector(), Selector(name=["0"]), lr_mult=2)})
    written = {
        "optimizer": ADAMW,
        "group": {"all": {"select": "all", "exclude": {"name": 0}, "lr_mult": 2}},
    }
    assert read_config(typed) == read_config(written) == read_config(OmegaConf.create(written))
    typed.group["all"].select = Selector(role=["bias"])
    assert read_config(OmegaConf.structured(typed)) == read_config(typed)


def test_the_apps_own_keys_are_not_resolved():
    cfg = OmegaConf.create({"optimizer": ADAMW, "data": "???", "logger": "${nowhere}"})
    assert read_config(cfg).optimizer == ADAMW


def test_the_dataclasses_are_registered_and_documented():
    assert "rule.yaml" in ConfigStore.instance().list("hydra_optim")
    for cls in filter(dataclasses.is_dataclass, vars(schema).values()):
        for field in dataclasses.fields(cls):
            assert re.search(rf'\n    {field.name}: .*\n    """', inspect.getsource(cls)), (
                field.name
            )
