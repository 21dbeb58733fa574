"""Hydra's real launchers and sweepers, on an app that needs no torch."""

import csv
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from omegaconf import OmegaConf

from hydra_optim.config.hydra_versions import HYDRA_1_3
from hydra_optim.training.sweep import summarised
from tests.training import toy_sweep_app


def read_summary(folder):
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Run a sweep in this process and return its exit status."""

    def run(*overrides):
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        arguments = ["toy", "-m", f"hydra.sweep.dir={tmp_path}", *quiet, *overrides]
        monkeypatch.setattr(sys, "argv", arguments)
        try:
            with summarised():
                toy_sweep_app.job()
        except SystemExit as stop:
            return stop.code
        return 0

    return run


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_failed_jobs_are_rows_and_the_others_run(tmp_path, launcher):
    if launcher != "basic":
        pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    overrides = ["x=-2,-1,0.5", f"hydra/launcher={launcher}", "hydra.job.chdir=true"]
    run = subprocess.run(
        [sys.executable, toy_sweep_app.__file__, "-m", *overrides],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert "job 0: ArithmeticError: -2 is negative" in run.stdout
    (folder,) = tmp_path.glob("multirun/*/*")
    assert [(r["x"], r["status"], r["val_accuracy"], r["error"]) for r in read_summary(folder)] == [
        ("-2", "failed", "", "ArithmeticError: -2 is negative"),
        ("-1", "failed", "", "ArithmeticError: -1 is negative"),
        ("0.5", "finished", "0.5", ""),
    ]
    assert (folder / "summary.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_does_not_stop_later_batches(sweep, tmp_path):
    assert sweep("x=-1,0.5", "hydra.sweeper.max_batch_size=1") == 1
    assert [row["status"] for row in read_summary(tmp_path)] == ["failed", "finished"]


def test_optuna_seeks_the_highest_accuracy_and_outlives_failed_trials(sweep, tmp_path):
    # The plugin of 1.3 installs beside Hydra 1.4, and cannot build its sampler there.
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper", None if HYDRA_1_3 else "1.4.0.dev0")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_jobs=1"]
    search += ["hydra.sweeper.n_trials=4", "x=interval(-0.75,0.6)"]
    results = tmp_path / "optimization_results.yaml"

    assert sweep(*search) == 1
    rows = read_summary(tmp_path)
    assert rows[0]["status"] == "failed"
    scores = [float(row["val_accuracy"]) for row in rows if row["status"] == "finished"]
    assert OmegaConf.load(results).best_value == max(scores) > min(scores)

    sweep(*search, "hydra.sweeper.direction=minimize")
    assert OmegaConf.load(results).best_value == min(scores)


def test_a_stopped_lr_search_keeps_its_jobs_and_its_folder(sweep, tmp_path, capsys):
    search = ["hydra/sweeper=lr_ratios", "hydra.sweeper.keys=x", "x=0.01", "stop_at=0.032"]
    assert sweep(*search, "hydra.sweeper.budget=1") == 0
    assert sweep(*search, "hydra.sweeper.budget=2") == 130
    assert [row["x"] for row in read_summary(tmp_path)] == ["0.01"]

    assert sweep(*search, "seed=1") == 1
    assert "holds another search (seed: 0 -> 1)" in capsys.readouterr().err
    assert len(list(tmp_path.glob(".jobs/*"))) == 2


@pytest.mark.slow
def test_an_lr_search_stops_on_a_full_disk_and_then_goes_on(sweep, tmp_path, capsys, monkeypatch):
    search = ["hydra/sweeper=lr_ratios", "hydra.sweeper.keys=x", "x=0.01"]
    assert sweep(*search, "hydra.sweeper.budget=1") == 0
    with monkeypatch.context() as patch:
        patch.setattr(toy_sweep_app, "write_result", mock.Mock(side_effect=OSError("disk full")))
        assert sweep(*search, "hydra.sweeper.budget=5") == 1
    assert "OSError: disk full\nThe search stopped, because run 1 " in capsys.readouterr().err
    assert sweep(*search, "hydra.sweeper.budget=2") == 0
    assert [row["val_accuracy"] for row in read_summary(tmp_path)] == ["0.01", "0.032"]


def test_a_stopped_sweep_summarises_what_it_has(sweep, tmp_path):
    assert sweep("x=0.1,0.2,0.3", "stop_at=0.2") == 130
    assert [row["status"] for row in read_summary(tmp_path)] == ["finished", "interrupted"]


def test_an_earlier_sweep_in_the_folder_does_not_leak_into_the_summary(sweep, tmp_path):
    assert sweep("x=0.1,0.2,0.3") == 0
    assert sweep("x=0.1,-1") == 1
    assert [row["val_accuracy"] for row in read_summary(tmp_path)] == ["0.1", ""]


def test_a_config_that_cannot_be_composed_stops_the_sweep_before_any_job(sweep, tmp_path, capsys):
    assert sweep("+optimizer=adamw,adamx") == 1
    assert "optimizer/adamx" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["multirun.yaml"]


def test_a_dry_sweep_writes_no_summary(sweep, tmp_path):
    assert sweep("x=0.1,0.2", "dry_run=true") == 0
    assert not list(tmp_path.glob("summary.*"))


def test_overrides_are_reported_as_they_were_meant(sweep, tmp_path, capsys):
    subfolder = "hydra.sweep.subdir=deep/er/${hydra.job.num}"
    assert sweep("+note='=A1','[red]a b',[p,q]", "+ref=${x}", subfolder) == 0
    rows = read_summary(tmp_path)
    assert [row["note"] for row in rows] == ["'=A1", "[red]a b", "[p,q]"]
    assert (rows[2]["ref"], rows[2]["folder"]) == ("${x}", str(tmp_path / "deep/er/2"))
    assert "2     [red]a b  0.5000" in capsys.readouterr().out


def test_the_sweep_machinery_loads_neither_torch_nor_matplotlib():
    code = "import sys, hydra_optim.training.sweep; print({'torch', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
