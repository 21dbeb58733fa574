"""A model and data small enough to train hundreds of times, and ways to compare their runs."""

import random
import re
import signal

import numpy as np
import pytest
import torch
from torch import nn

from hydra_optim.training.reports.metrics import read_metrics
from hydra_optim.training.runs.results import read_result
from hydra_optim.training.trainer import Trainer
from tests.training.helpers import train

TOY = (
    "model=custom",
    "model._target_=tests.training.toys.Net",
    "data=custom",
    "data._target_=tests.training.toys.blobs",
    "optimizer.lr=0.02",
    "trainer.max_steps=12",
    "trainer.log_every=3",
    "trainer.eval_every=4",
    "trainer.checkpoint_every=4",
)
NOISY = ("+model.dropout=0.2", "+model.batch_norm=true", "+data.noise=0.1")
BODY = ("+group.body.select.name=body", "+group.body.lr_mult=0.5")
STATEFUL = (*BODY, "+group.body.freeze_until=3", "lookahead.k=3", "grad_clip.norm=0.5")


class Net(nn.Module):
    def __init__(self, num_classes, width=15, dropout=0.0, batch_norm=False, spare=False):
        super().__init__()
        norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
        self.body = nn.Sequential(nn.Linear(5, width), norm, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(width, num_classes)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, inputs):
        return self.head(self.body(inputs))


class Blobs(torch.utils.data.Dataset):
    """Three clouds of points. Noise comes from every generator that augmentation might use."""

    classes = ("a", "b", "c")

    def __init__(self, count, noise):
        self.labels = torch.arange(count) % 3
        scatter = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
        self.points = scatter + 2 * torch.eye(5)[self.labels]
        self.noise = noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        point = self.points[index]
        if self.noise:
            point = point + self.noise * (torch.randn(5) + random.random() - np.random.rand())
        return point, int(self.labels[index])


def blobs(noise=0.0):
    return Blobs(50, noise), Blobs(37, 0.0)


def train_toy(folder, *overrides):
    return train(folder, *TOY, *overrides)


def after_step(monkeypatch, step, action):
    """Call `action(trainer)` once, when the next run has taken that many steps."""
    original, taken = Trainer.step, []

    def counted(trainer, *arguments, **named):
        outcome = original(trainer, *arguments, **named)
        taken.append(None)
        if len(taken) == step:
            action(trainer)
        return outcome

    monkeypatch.setattr(Trainer, "step", counted)


def interrupt(folder, step, *overrides, by=signal.SIGTERM):
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, step, lambda trainer: signal.raise_signal(by))
        with pytest.raises(SystemExit) as stop:
            train_toy(folder, *overrides)
    assert stop.value.code == 128 + by
    result = read_result(folder)
    assert (result["status"], result["steps"]) == ("interrupted", step)


def last_checkpoint(folder):
    return torch.load(max((folder / "checkpoints").glob("step-*.pt")), "cpu", weights_only=True)


def final_weights(folder):
    return torch.load(folder / "weights.pt", weights_only=True)


def assert_same_run(folder, expected, tolerance=0.0, but=None):
    """The last checkpoint's weights and optimizer state, the final weights, and every metric."""

    def numbers(run):
        saved = last_checkpoint(run)
        rows = [
            {k: row[k] for k in row if not (but and re.search(but, k))} for row in read_metrics(run)
        ]
        return saved["model"], saved["optimizer"]["state"], final_weights(run), rows

    torch.testing.assert_close(
        numbers(folder), numbers(expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
