"""What a run does with skipped steps, and with the averaged statistics of norm layers."""

import math

import pytest
import torch

from hydra_optim.training.reports.metrics import read_metrics
from hydra_optim.training.runs.results import read_result
from hydra_optim.training.tasks.task import Classification
from hydra_optim.training.trainer import Trainer
from tests.training.toys import (
    NOISY,
    after_step,
    assert_same_run,
    final_weights,
    interrupt,
    last_checkpoint,
    train_toy,
)

pytestmark = pytest.mark.filterwarnings("ignore:The gradient norm is not finite")


def spoil(monkeypatch, steps):
    """In these steps, the inputs are NaN."""
    loss, step, now = Classification.loss, Trainer.step, [0]

    def noted(trainer, *arguments, **named):
        now[:] = [trainer.scheduler.last_epoch + 1]
        return step(trainer, *arguments, **named)

    def spoilt(task, model, batch):
        factor = math.nan if now[0] in steps else 1
        return loss(task, model, batch | {"images": factor * batch["images"]})

    monkeypatch.setattr(Trainer, "step", noted)
    monkeypatch.setattr(Classification, "loss", spoilt)


def test_skips_are_logged_and_counted_across_a_resume(tmp_path, monkeypatch):
    spoil(monkeypatch, {2, 7, 8, 9})
    interrupt(tmp_path, 8, "grad_clip.max_skips=4")
    assert train_toy(tmp_path, "grad_clip.max_skips=4")["status"] == "finished"
    rows = [row for row in read_metrics(tmp_path) if row["step"] in (3, 6, 9, 12)]
    assert [row["skipped_steps"] for row in rows] == [1, 1, 4, 4]
    assert [math.isfinite(row.get("train_loss", math.nan)) for row in rows] == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("overrides", "steps", "message"),
    [
        (["grad_clip.max_skips=3"], 6, "3 optimizer steps in a row were skipped, up to step 7"),
        (["grad_clip.norm=1"], 4, "The loss is not finite"),
        (["grad_clip.max_skips=3", "+model.batch_norm=true"], 4, "The loss is not finite"),
    ],
)
def test_a_run_that_only_skips_has_diverged(
    tmp_path, monkeypatch, capsys, overrides, steps, message
):
    spoil(monkeypatch, range(5, 13))
    with pytest.raises(SystemExit, match="1"):
        train_toy(tmp_path, *overrides)
    result = read_result(tmp_path)
    assert (result["status"], result["steps"]) == ("diverged", steps)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_result_has_the_averaged_statistics_and_a_resume_is_exact(tmp_path, monkeypatch):
    overrides, means = (*NOISY, "weight_average.decay=0.5", "weight_average.every=6"), []
    with monkeypatch.context() as patch:
        for step in (1, 6, 12):
            after_step(patch, step, lambda t: means.append(t.model.body[1].running_mean.clone()))
        train_toy(tmp_path / "whole", *overrides)
    name = "body.1.running_mean"
    expected = means[0] / 4 + means[1] / 4 + means[2] / 2
    torch.testing.assert_close(final_weights(tmp_path / "whole")[name], expected)
    assert torch.equal(last_checkpoint(tmp_path / "whole")["model"][name], means[2])
    interrupt(tmp_path / "parts", 7, *overrides)
    train_toy(tmp_path / "parts", *overrides)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
