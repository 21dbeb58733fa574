"""`hydra/sweeper=lr_ratios`, on an app that is not ours."""

import json
import os
import runpy
import shlex
import signal
import subprocess
import sys

import pytest

from hydra_optim import ConfigError
from tests.helpers import ROOT

SCRIPT = str(ROOT / "tests/tuning/foreign_app.py")
KEYS = "hydra.sweeper.keys=[lr,head_lr]"


class App:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder / "my sweep", monkeypatch
        self._calls = folder / "calls"

    def search(self, budget, *more):
        where = [f"hydra.sweep.dir='{self.folder}'", f"calls='{self._calls}'"]
        return ["-m", "hydra/sweeper=lr_ratios", f"hydra.sweeper.budget={budget}", *where, *more]

    def run(self, arguments):
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        self.monkeypatch.setattr(sys, "argv", ["app", *arguments, *quiet])
        runpy.run_path(SCRIPT, run_name="__main__")

    def spawn(self, arguments, **env):
        command = [sys.executable, SCRIPT, *arguments]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    @property
    def calls(self):
        return self._calls.read_text().splitlines()


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("hydra_optim.tuning.sensitivity_plot.plot_sensitivity", lambda *_, **__: 0)
    return App(tmp_path, monkeypatch)


def after(heading, output):
    return shlex.split(output.partition(f"{heading}:\n")[2].splitlines()[0])


def test_what_it_prints_can_be_pasted(app, capsys):
    app.run(app.search(12, KEYS, "lr=1", "note='a b, $c'", "hydra.job.chdir=true"))
    output = capsys.readouterr().out
    assert len(set(app.calls)) == len(app.calls) == 12
    assert "FloatingPointError" in output
    app.run(after("Overrides", output))
    app.run(after("Or as a preset", output))
    lr, head_lr, note = app.calls[-1].split(maxsplit=2)
    assert app.calls[-1] == app.calls[-2] in app.calls[:12]
    assert (float(lr), float(head_lr)) == pytest.approx((0.03, 1e-4), rel=0.6)
    assert note == "a b, $c {}"


def test_our_keys_are_found_under_a_key_and_may_come_from_the_command_line(app, capsys):
    added = ["+optim.optimizer={lr:0.5,eps:1}", "+optim.group.a.lr_mult=2", "+optim.group.a.x=y"]
    app.run(app.search(2, *added))
    output = capsys.readouterr().out
    assert "{'lr': 1.6, 'eps': 1}, 'group': {'a': {'lr_mult': 0.62, 'x': 'y'}}" in app.calls[1]
    app.run(after("Overrides", output))
    app.run(after("Or as a preset", output))
    assert app.calls[2] == app.calls[3] == app.calls[0].replace("2,", "2.0,")


def test_a_kill_in_mid_batch_loses_only_the_run_in_progress(app):
    arguments = app.search(5, KEYS, "hydra.sweeper.batch=3")
    assert app.spawn(arguments, KILL_JOB="2").returncode == -signal.SIGKILL
    assert len(app.calls) == 2
    app.run(arguments)
    assert len(set(app.calls)) == len(app.calls) == 5


@pytest.mark.slow
def test_an_outage_stops_it_after_its_batch_and_a_resume_runs_that_job(app):
    arguments = app.search(4, KEYS, "hydra.sweeper.batch=3")
    app.monkeypatch.setenv("FULL_DISK", "1")
    with pytest.raises(OSError, match="the disk is full"):
        app.run(arguments)
    assert len(app.calls) == 3
    app.monkeypatch.delenv("FULL_DISK")
    app.run(arguments)
    assert app.calls[3] == app.calls[1] and len(app.calls) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "bounds",
    [
        "hydra.sweeper.bounds={optim.warmup.0:[1%,4%]}",
        "+hydra.sweeper.bounds.optim.warmup.0=[1%,4%]",
    ],
)
def test_bounds_and_units_on_the_command_line(app, capsys, bounds):
    app.run(app.search(1, "hydra.sweeper.keys=optim.warmup.0", bounds, "+optim.warmup=[5%,9%]"))
    output = capsys.readouterr().out
    app.run(after("Overrides", output))
    app.run(after("Or as a preset", output))
    assert app.calls == ["0.001 0.001  {'warmup': ['4%', '9%']}"] * 3


def test_jobs_keep_their_numbers_when_only_some_of_a_batch_are_left(app):
    arguments = app.search(3, KEYS, "hydra.sweeper.batch=3")
    app.run(arguments)
    for number in (0, 2):
        path = app.folder / f"trials/{number}.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"status": "waiting", "score": None})
        )
    app.run(arguments)
    assert app.calls[3:] == [app.calls[0], app.calls[2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "batches"),
    [("joblib hydra.launcher.n_jobs=2", "launching 2 jobs"), ("submitit_local", "#1 :")],
)
def test_launchers_run_trials_side_by_side(app, launcher, batches):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.split()[0].partition('_')[0]}_launcher")
    done = app.spawn(app.search(6, KEYS, "lr=0.05", *f"hydra/launcher={launcher}".split()))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sweep output dir") == 3 and batches in done.stdout
    assert len(set(app.calls)) == len(app.calls) == 6
    assert "FloatingPointError" in done.stdout
    assert (app.folder / "lr_ratios.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_stop_it_before_any_job(app):
    with pytest.raises(ConfigError, match=r"hydra\.sweeper\.keys="):
        app.run(app.search(2))
    with pytest.raises(ConfigError, match="lr=1,2: lr_ratios chooses its own values"):
        app.run(app.search(2, KEYS, "lr=1,2"))
    app.run([each for each in app.search(2) if "sweeper" not in each])
    with pytest.raises(ConfigError, match="holds another sweep"):
        app.run(app.search(2, KEYS))
    app.monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="without torchrun"):
        app.run(app.search(2, KEYS))
    assert len(app.calls) == 1


def test_other_apps_get_the_sweepers_name_and_nothing_else():
    code = """
import sys, hydra
from hydra.core.config_store import ConfigStore
with hydra.initialize(version_base="1.3"):
    hydra.compose()
sweepers = ConfigStore.instance().list("hydra/sweeper")
print({"hydra_optim", "torch"} & {*sys.modules}, "lr_ratios.yaml" in sweepers)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "set() True\n", done.stderr
