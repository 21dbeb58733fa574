"""Epochs, the best evaluation, early stopping, and what a run keeps."""

import pytest
import torch

from hydra_optim.training.app import main
from hydra_optim.training.reports.metrics import read_metrics
from hydra_optim.training.runs.results import read_result
from hydra_optim.training.trainer import Trainer
from tests.training.helpers import refusal
from tests.training.test_loop import PLAIN_SGD, validation_loss
from tests.training.test_sweep import read_summary
from tests.training.toys import (
    TOY,
    assert_same_run,
    final_weights,
    interrupt,
    last_checkpoint,
    train_toy,
)

pytestmark = pytest.mark.usefixtures("no_curves")

EARLY = ("schedule=constant", "trainer.eval_every=1", "trainer.select=best", "trainer.patience=3")
ACCURACIES = [0.1, 0.5, 0.4, 0.7, 0.7, 0.6, 0.65, 0.9, 0.1, 0.1, 0.1, 0.1, 0.1]


@pytest.fixture
def scripted(monkeypatch):
    """Step n scores ACCURACIES[n], with its true loss."""
    evaluate = Trainer.evaluate

    def score(trainer, batches):
        accuracy = ACCURACIES[trainer.scheduler.last_epoch]
        return evaluate(trainer, batches) | {"val_accuracy": accuracy}

    monkeypatch.setattr(Trainer, "evaluate", score)


def test_epochs_decide_the_steps_the_intervals_and_the_schedule(tmp_path, capsys):
    # 50 examples, 20 a step: an epoch is 2.5 steps.
    sizes = ("trainer.batch_size=10", "trainer.accumulate=2", "trainer.epochs=3")
    epochs = ("trainer.eval_every=1 epoch", "schedule=constant", "schedule.warmup=2 epochs")
    assert train_toy(tmp_path, *sizes, *epochs, "trainer.log_every=1")["steps"] == 8
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows if "val_loss" in row] == [0, 3, 5, 8]
    lrs = [0, 0.004, 0.008, 0.012, 0.016, 0.02, 0.02, 0.02]
    assert [row["lr/default"] for row in rows[1:]] == pytest.approx(lrs)

    for more in ([], ["trainer.epochs=null"]):
        main([*TOY, *sizes, *epochs, *more, "dry_run=true", f"hydra.run.dir={tmp_path}/dry"])
        assert f"{12 if more else 8} steps, of which an epoch takes 2.5" in capsys.readouterr().out
    assert "trainer.epochs=3.0: the run is already at step 8" in refusal(
        capsys, f"resume={tmp_path}", "optimizer.lr=0.1"
    )


def test_the_best_evaluation_is_the_result(tmp_path, scripted):
    result = train_toy(tmp_path / "early", *PLAIN_SGD, *EARLY)
    # Steps 4 to 6 bring no gain, but step 4 ties with step 3 at a lower loss.
    assert (result["steps"], result["best_step"], result["stopped_early"]) == (6, 4, True)
    four = train_toy(tmp_path / "four", *PLAIN_SGD, "trainer.max_steps=4")
    assert (result["val_accuracy"], result["val_loss"]) == (0.7, four["val_loss"])
    weights = [final_weights(tmp_path / name) for name in ("early", "four")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    last = train_toy(tmp_path / "last", *PLAIN_SGD, *EARLY, "trainer.select=last")
    assert (last["steps"], last["val_accuracy"]) == (6, 0.65)


@pytest.mark.parametrize("step", [2, 5, 6])
def test_the_best_and_the_patience_outlive_a_resume(tmp_path, scripted, step):
    unbroken = train_toy(tmp_path / "unbroken", *EARLY)
    interrupt(tmp_path / "run", step, *EARLY)
    main([f"resume={tmp_path / 'run'}", f"hydra.run.dir={tmp_path / 'moved'}"])
    assert read_result(tmp_path / "moved") == unbroken
    torch.testing.assert_close(*map(final_weights, (tmp_path / "moved", tmp_path / "unbroken")))


def test_more_patience_takes_a_stopped_run_further(tmp_path, scripted, capsys):
    train_toy(tmp_path / "patient", *EARLY, "trainer.patience=4")  # it sees the gain at step 7
    train_toy(tmp_path / "run", *EARLY)
    resume = f"resume={tmp_path / 'run'}"
    assert "trainer.patience=3: the run has already had 3" in refusal(capsys, resume, "seed=1")
    main([resume, "trainer.patience=4"])
    assert read_result(tmp_path / "run")["steps"] == 11
    assert_same_run(tmp_path / "run", tmp_path / "patient")


def test_scores_on_other_data_are_not_compared(tmp_path, scripted):
    interrupt(tmp_path, 8, *EARLY, "trainer.patience=null")
    main([f"resume={tmp_path}", "+data.noise=0.1"])
    assert read_result(tmp_path)["best_step"] > 8


def test_patience_that_cannot_run_out_is_pointed_out(tmp_path, capsys):
    train_toy(tmp_path, "trainer.patience=4")
    assert (
        "can never stop this run, because its number of evaluations is 3" in capsys.readouterr().err
    )


def test_the_result_is_the_weight_average(tmp_path):
    result = train_toy(tmp_path, *PLAIN_SGD, "weight_average.decay=0.9")
    saved = last_checkpoint(tmp_path)
    [group] = saved["optimizer"]["param_groups"]
    averages = [saved["optimizer"]["state"][index]["weight_average"] for index in group["params"]]
    averages = dict(zip(group["param_names"], averages, strict=True))
    torch.testing.assert_close(final_weights(tmp_path), averages)
    assert result["val_loss"] == pytest.approx(validation_loss(averages))
    assert result["val_loss"] != pytest.approx(validation_loss(saved["model"]), rel=0.01)


def test_a_sweep_ranks_by_the_selected_scores_and_keeps_little(tmp_path, scripted, capsys):
    grid = ("trainer.select=last,best", "trainer.keep=scores", f"hydra.sweep.dir={tmp_path}")
    sweep = ["-m", *TOY, *(key for key in EARLY if "select" not in key), *grid]
    main(sweep)
    rows = [(row["rank"], row["val_accuracy"], row["best_step"]) for row in read_summary(tmp_path)]
    assert rows == [("2", "0.65", ""), ("1", "0.7", "4")]
    assert "best_step  steps" in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.pt"))

    job = tmp_path / "0"
    assert "trainer.keep=scores" in refusal(capsys, f"resume={job}", "trainer.patience=9")
    assert "has no weights" in refusal(capsys, *TOY, f"trainer.init={job}", f"hydra.run.dir={job}x")
    main([f"resume={job}"])
    assert "Already finished" in capsys.readouterr().out


def test_steps_that_epochs_overrule_are_pointed_out(tmp_path, capsys):
    train_toy(tmp_path, "trainer.epochs=1")
    assert "is not used" not in capsys.readouterr().err
    train_toy(tmp_path / "other", "trainer.epochs=1", "trainer.max_steps=2")
    assert "trainer.max_steps=2 is not used, because trainer.epochs=1" in capsys.readouterr().err
