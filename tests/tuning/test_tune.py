import copy
import json
import math
import random
import re
import subprocess
import sys

import pytest

from hydra_optim import ConfigError, OptimWarning, tune
from tests.helpers import ROOT
from tests.tuning.landscapes import Counted, bowl, config, own_lrs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_it_finds_each_parts_lr_within_its_budget(mode, sign):
    cfg, objective = config(), Counted(lambda cfg: sign * bowl(cfg))
    found = tune(objective, cfg, mode=mode)
    assert bowl(found.cfg) < 0.02 < 2 < bowl(cfg)
    assert objective.calls[0] == cfg == config()
    assert len({str(call) for call in objective.calls}) == len(found.trials) == 16
    assert [t.score for t in found.trials] == [sign * bowl(call) for call in objective.calls]
    assert "edge" not in str(found)


def test_moving_the_base_lr_leaves_the_other_parts_lrs_in_place():
    objective = Counted(bowl)
    tune(objective, config(), budget=2)
    expected = {"base": 10**-2.5, "vision": 1e-4, "text": 1e-4}
    assert own_lrs(objective.calls[1]) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("start", [1e-8, 1e3])
def test_it_walks_as_far_as_it_needs(start):
    assert bowl(tune(bowl, config(start), budget=24).cfg) < 0.1


def test_it_crosses_a_plain_where_nothing_learns():
    def objective(cfg):
        return min(1, math.log10(cfg["lr"] / 1e-2) ** 2 / 4)

    assert tune(objective, {"lr": 1e-7}, keys="lr").cfg["lr"] == pytest.approx(1e-2, rel=0.3)


def blow_up():
    raise FloatingPointError("the loss is NaN")


@pytest.mark.filterwarnings("ignore:.*counted as diverged")
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("end", [lambda: math.nan, lambda: math.inf, lambda: -math.inf, blow_up])
def test_it_backs_away_from_divergence_even_at_the_start(end, mode):
    def objective(cfg):
        loss = math.log10(cfg["lr"] / 0.02) ** 2
        return end() if cfg["lr"] > 0.04 else loss if mode == "min" else -loss

    found = tune(objective, {"lr": 0.5}, budget=10, keys=["lr"], mode=mode)
    assert found.trials[0].score is None
    assert found.cfg["lr"] == pytest.approx(0.02, rel=0.3)


def test_one_huge_loss_does_not_hide_the_rest():
    found = tune(lambda cfg: 1e30 if cfg["optimizer"]["lr"] > 0.04 else bowl(cfg), config(), 20)
    assert bowl(found.cfg) < 0.2


def test_a_run_that_raised_is_a_warning():
    with pytest.warns(OptimWarning, match="FloatingPointError: the loss is NaN"):
        found = tune(lambda cfg: blow_up() if cfg["lr"] > 1 else 0, {"lr": 1}, 2, keys="lr")
    assert [trial.status for trial in found.trials] == ["finished", "failed"]


def test_an_error_that_is_not_about_lrs_is_raised_and_leaves_the_folder_free(tmp_path, no_plot):
    objective = Counted(lambda cfg: cfg["typo"])
    with pytest.raises(KeyError, match="typo"):
        tune(objective, config(), folder=tmp_path)
    assert [cfg["optimizer"]["lr"] for cfg in objective.calls] == [1e-3, 1e-4, 1e-5]
    assert len(tune(bowl, config(0.1), budget=2, folder=tmp_path).trials) == 2


@pytest.mark.parametrize("answer", [None, {"loss": 1}, (1, 2), "good"])
def test_an_objective_without_a_number_is_refused_after_one_run(answer):
    objective = Counted(lambda cfg: answer)
    with pytest.raises(ConfigError, match="return one number"):
        tune(objective, config())
    assert len(objective.calls) == 1


def test_a_config_that_never_trains_is_an_error():
    with pytest.raises(ConfigError, match=r"None of 6 runs .* optimizer.lr=1e-11 "):
        tune(lambda cfg: math.nan, config())


def test_noise_is_not_chased():
    """The lowest of 12 draws is the first in only one search of 12."""
    draw = random.Random(0)
    found = [tune(lambda cfg: draw.gauss(1, 0.1), config(), budget=12) for _ in range(8)]
    stayed = [each for each in found if each.cfg == config()]
    assert len(stayed) >= 6
    assert any("within noise" in str(each) for each in stayed)
    assert tune(lambda cfg: 1, config(), budget=8).cfg == config()


def test_a_real_gain_is_found_under_noise():
    draw = random.Random(0)
    assert bowl(tune(lambda cfg: bowl(cfg) + draw.gauss(0, 0.1), config()).cfg) < 0.3


def test_the_report_says_when_the_best_lies_at_the_edge():
    found = tune(lambda cfg: -cfg["lr"], {"lr": 1.0}, budget=3, keys="lr")
    assert "edge of what was tried for lr." in str(found)
    assert "too few runs" in str(found)


def test_a_killed_search_goes_on_as_if_it_had_not_stopped(tmp_path, no_plot):
    whole, before, after = Counted(bowl), Counted(bowl, killed_at=5), Counted(bowl)
    expected = tune(whole, config(), budget=8)
    with pytest.raises(KeyboardInterrupt):
        tune(before, config(), budget=8, folder=tmp_path)
    assert tune(after, config(), budget=8, folder=tmp_path) == expected
    assert before.calls + after.calls == whole.calls
    for budget, runs in [(8, 3), (2, 3), (10, 5)]:
        tune(after, config(), budget=budget, folder=tmp_path)
        assert len(after.calls) == runs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cfg": config() | {"seed": 1}}, "seed: None -> 1"),
        ({"cfg": config(0.1)}, "optimizer.lr: 0.001 -> 0.1"),
        ({"mode": "max"}, "the mode: min -> max"),
        ({"keys": ["optimizer.lr"]}, "the keys"),
    ],
)
def test_another_searchs_folder_is_refused(tmp_path, no_plot, change, message):
    arguments = {"objective": bowl, "cfg": config(), "budget": 2, "folder": tmp_path}
    tune(**arguments)
    stored = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ConfigError, match=f"another search .*{message}"):
        tune(**arguments | change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == stored


def test_a_record_that_cannot_be_read_is_named(tmp_path, no_plot):
    tune(bowl, config(), budget=2, folder=tmp_path)
    (tmp_path / "trials/1.json").write_text("{")
    with pytest.raises(ConfigError, match=r"1\.json is damaged"):
        tune(bowl, config(), folder=tmp_path)
    (tmp_path / "search.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ConfigError, match="format 2"):
        tune(bowl, config(), folder=tmp_path)


def test_a_record_of_format_1_goes_on(tmp_path, no_plot):
    axes = [{"address": ["lr"], "start": 1.0, "base": None}]
    header = {"format": 1, "mode": "min", "axes": axes, "config": {"lr": "1"}}
    trial = {"number": 0, "values": {"lr": 1.0}, "status": "finished", "score": 7, "error": None}
    (tmp_path / "trials").mkdir()
    (tmp_path / "search.json").write_text(json.dumps(header))
    (tmp_path / "trials/0.json").write_text(json.dumps(trial))
    found = tune(lambda cfg: 9, {"lr": 1}, budget=2, keys="lr", folder=tmp_path)
    assert [trial.score for trial in found.trials] == [7, 9]


def test_two_searches_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("hydra_optim.tuning.files.LOCK_WAIT", 0)
    with pytest.raises(ConfigError, match="Another process"):
        tune(lambda cfg: tune(bowl, config(), folder=tmp_path), config(), folder=tmp_path)


def test_an_objective_cannot_change_later_runs():
    def objective(cfg):
        seen.append(copy.deepcopy(cfg))
        return bowl(cfg) + len(cfg.pop("group"))

    seen = []
    tune(objective, config(), budget=2)
    assert "group" in seen[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "budget=0: expected a whole number"),
        ({"budget": 2.5}, "budget=2.5"),
        ({"mode": "maximize"}, "mode='maximize'"),
        ({"keys": []}, "at least one"),
        ({"keys": ["optimiser.lr"]}, "Similar keys are optimizer.lr"),
        ({"keys": ["optimizer._target_"]}, "expected a number"),
        ({"objective": config()}, "expected a function"),
        ({"cfg": "config.yaml"}, "no lr to search"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ConfigError, match=message):
        tune(**{"objective": bowl, "cfg": config()} | arguments)


def test_the_example_in_the_manual_runs():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sweeps.md").read_text("utf-8"), re.S)
    exec(code, names := {})
    assert len(names["found"].trials) == 16


def test_it_needs_no_torch():
    code = "import sys, hydra_optim as h; h.tune(lambda cfg: 1, h.compose(), 3)"
    code += "; sys.exit(bool({'torch', 'matplotlib'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
