"""Sweeps of real training jobs, through the command line."""

import json
import shlex
import statistics

import pytest

from hydra_optim.training.app import main
from hydra_optim.training.trainer import Trainer
from tests.training.helpers import train
from tests.training.test_sweep import read_summary

SHORT = ["trainer.max_steps=4", "trainer.batch_size=8", "trainer.checkpoint_every=2"]


def sweep(folder, *overrides):
    main(["-m", f"hydra.sweep.dir={folder}", *SHORT, *overrides])


def test_two_jobs_raise_and_the_third_still_runs(tmp_path):
    with pytest.raises(SystemExit) as stop:
        sweep(tmp_path, "group=vision_lowlr", "group.vision.lr_mult=-1,abc,0.1")
    assert stop.value.code == 1
    rows = read_summary(tmp_path)
    assert [row["status"] for row in rows] == ["failed", "failed", "finished"]
    assert [row["group.vision.lr_mult"] for row in rows] == ["-1", "abc", "0.1"]
    for number, error in enumerate(["lr_mult=-1: must be at least 0", "'abc': expected a number"]):
        assert error in rows[number]["error"]
        assert error in (tmp_path / str(number) / "train.log").read_text()


class Killed(BaseException):
    """Like a kill, this gives the job no chance to save."""


@pytest.mark.slow
def test_a_sweep_killed_in_job_3_goes_on_in_the_same_folder(tmp_path, monkeypatch):
    steps = []
    take_step = Trainer.step

    def counted(trainer, *args, **kwargs):
        steps.append((trainer.plan["logit_scale"].lr, trainer.scheduler.last_epoch))
        if len(steps) == 12:
            raise Killed
        return take_step(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "step", counted)
    grid = ["optimizer.lr=0.01,0.001", "seed=0,1"]
    with pytest.raises(Killed):
        sweep(tmp_path, *grid)
    sweep(tmp_path, *grid)

    # The third job goes on from its checkpoint at step 2; then the fourth runs whole.
    assert steps[12:] == [(0.001, step) for step in (2, 3, 0, 1, 2, 3)]
    rows = read_summary(tmp_path)
    assert [(row["optimizer.lr"], row["seed"], row["status"]) for row in rows] == [
        (lr, seed, "finished") for lr in ("0.01", "0.001") for seed in "01"
    ]
    results = [json.loads((tmp_path / f"{job}/result.json").read_text()) for job in range(4)]
    accuracies = [result["val_accuracy"] for result in results]
    means = [statistics.mean(accuracies[:2])] * 2 + [statistics.mean(accuracies[2:])] * 2
    assert [float(row["val_accuracy_mean"]) for row in rows] == pytest.approx(means)


def test_a_diverged_job_is_a_row_and_no_failure(tmp_path):
    sweep(tmp_path, "optimizer=sgd", "optimizer.lr=1e30,0.01")
    rows = read_summary(tmp_path)
    assert [(row["status"], row["rank"]) for row in rows] == [("diverged", ""), ("finished", "1")]


@pytest.mark.slow
def test_lr_ratios_seeks_the_highest_accuracy_and_leaves_a_preset(tmp_path, capsys, no_curves):
    for budget in (1, 2):
        search = ["hydra/sweeper=lr_ratios", f"hydra.sweeper.budget={budget}"]
        sweep(tmp_path, *search, "group=vision_lowlr", "optimizer.lr=1e-4")
    rows = read_summary(tmp_path)
    assert [row["optimizer.lr"] for row in rows] == ["0.0001", "0.00032"]
    low, high = sorted(float(row["val_accuracy"]) for row in rows)
    loading = capsys.readouterr().out.rpartition("preset:\n")[2].splitlines()[0]
    assert train(tmp_path / "again", *shlex.split(loading))["val_accuracy"] == high > low
    assert [row["val_examples"] for row in rows] == ["359"] * 2  # a fifth of the 1,797 digits


@pytest.mark.slow
def test_lr_ratios_backs_away_from_a_job_that_diverges(tmp_path, no_curves):
    search = ["hydra/sweeper=lr_ratios", "hydra.sweeper.budget=2"]
    with pytest.raises(SystemExit):
        sweep(tmp_path, *search, "optimizer=sgd", "optimizer.lr=1e30")
    trials = [json.loads((tmp_path / f"trials/{job}.json").read_text()) for job in (0, 1)]
    assert [(trial["status"], trial["values"]["optimizer.lr"]) for trial in trials] == [
        ("diverged", 1e30),
        ("diverged", 1e29),
    ]
