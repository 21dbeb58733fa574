"""pin_rules. A role that the config defines stands in for a built-in one that was corrected."""

import json
import warnings

import pytest
import torch
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim import ConfigError, OptimWarning, build_optimizer, compose, pin_rules, resolve
from hydra_optim.config.validation import read_config
from tests.helpers import ADAMW, ROOT, SGD, model_of, through_a_file
from tests.released import corrected_role
from tests.training import helpers as app

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


@pytest.mark.parametrize("source", ["optimizer", "plan"])
def test_the_first_releases_muon_checkpoint_goes_on_whole(source):
    saved = torch.load(ROOT / "tests/released/format_1_corrected_role.pt", weights_only=True)
    cfg = compose("group=muon")
    with pytest.warns(OptimWarning, match=r"starts again: 0.weight.*hydra_optim.pin_rules\(cfg"):
        corrected_role.start(cfg)[1].load_state_dict(saved["optimizer"])

    model, optimizer = corrected_role.start(pin_rules(cfg, saved[source]))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    corrected_role.train(model, optimizer, range(3, 6))
    torch.testing.assert_close(model.state_dict(), saved["final"], atol=2e-5, rtol=0)
    assert cfg == compose("group=muon")


def on(role, **effect):
    return {"select": {"role": role}, **effect}


RULES = {
    "a ratio": {"x": on("x", lr_mult=0.1)},
    "stacked": {"x": on("x", lr_mult=0.1), "y": on("y", weight_decay_mult=0)},
    "an exclude": {"x": {"select": "all", "exclude": {"role": "x"}, "lr": 0.5}},
    "an optimizer": {"x": on("x", optimizer=SGD), "y": on("y", lr_mult=2)},
    "a freeze": {"x": {"select": "all", "exclude": {"role": "x"}, "freeze": True}},
    "a timed freeze": {"x": on("x", freeze_until=5)},
    "equal ratios": {"y": on("y", lr_mult=0.1), "z": {"select": {"name": "d"}, "lr_mult": 0.1}},
    "nothing then": {"x": on("x", lr_mult=2), "none": on("none", lr_mult=3, optional=True)},
}
THEN = {"x": {"name": ["a", "b?0?"]}, "y": {"name": ["b?0?", "c"]}, "none": {"name": "zzz"}}
NOW = {"x": {"name": ["a", "c"]}, "y": THEN["y"], "none": {"name": "d"}}


@pytest.mark.parametrize("form", [dict, OmegaConf.create, read_config])
@pytest.mark.parametrize("source", ["optimizer", "plan"])
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_each_rule_gets_the_parameters_that_it_had(rules, source, form):
    def model():
        return model_of({"a": [2], "b[0]": [2], "c": [2], "d": [2]})

    then = {"optimizer": ADAMW, "group": rules, "roles": THEN}
    plan = resolve(model(), then)
    state = through_a_file(build_optimizer(model(), then).state_dict())
    now = form(then | {"roles": NOW})
    pinned = pin_rules(now, state if source == "optimizer" else plan.to_dict())
    assert type(pinned) is type(now)
    assert resolve(model(), pinned).diff(plan) == []
    build_optimizer(model(), pinned).load_state_dict(state)


def test_a_rule_that_is_new_stays_as_it_is():
    model, cfg = model_of({"a": [2], "b": [2]}), {"optimizer": ADAMW}
    newer = cfg | {"group": {"b": {"select": {"name": "b"}, "lr": 0.5}}}
    for saved in (resolve(model, cfg).to_dict(), build_optimizer(model, cfg).state_dict()):
        assert pin_rules(newer, saved) == newer


def test_other_data_is_refused():
    stock = torch.optim.SGD([torch.ones(1)]).state_dict()
    for saved, got in ((stock, "state, param_groups"), ({"model": 1}, "model"), ("x.json", "str")):
        with pytest.raises(ConfigError, match=f"expected the state_dict.* but got {got}"):
            pin_rules(compose(), saved)


@pytest.mark.slow
def test_resume_pins_by_itself_but_follows_an_edited_selector(tmp_path, monkeypatch, capsys):
    def members(folder):
        plan = json.loads((folder / "plan.json").read_text())
        return [name for name, entry in plan["parameters"].items() if "muon" in entry["rules"]]

    app.skip_slow_parts(monkeypatch)
    app.train(tmp_path / "run", "group=muon", "schedule=constant")
    roles = hydra_optim.selection.roles.builtin.BuiltInRoles
    monkeypatch.setattr(
        roles,
        "hidden_matrix",
        lambda self, key, old=roles.hidden_matrix: set(sorted(old(self, key))[1:]),
    )
    again = [f"resume={tmp_path / 'run'}", "trainer.max_steps=5"]
    app.train(tmp_path / "branch", *again)
    assert members(tmp_path / "branch") == members(tmp_path / "run")
    assert "they had in this run: muon" in capsys.readouterr().out
    with warnings.catch_warnings(action="default"):
        app.train(tmp_path / "edited", *again, "+group.muon.exclude.name=vision")
    assert "another plan" in capsys.readouterr().err
    assert not any(name.startswith("vision") for name in members(tmp_path / "edited"))
