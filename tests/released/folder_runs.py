"""Runs and searches whose folders `record.py` stores. A recorded run must never be edited."""

import contextlib
import itertools
import math
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import hydra_optim
from tests.released.models import Net
from tests.released.optimizer_runs import AVERAGE, CLIPPED, FROZEN, LOOKAHEAD

STOP = 5
_TOY = (
    "model=custom",
    "model._target_=tests.released.models.Net",
    "data=custom",
    "data._target_=tests.released.models.points",
    "optimizer.lr=0.02",
    "trainer.batch_size=8",
    "trainer.device=cpu",
)
_RUN = (
    *_TOY,
    *AVERAGE,
    *LOOKAHEAD,
    *CLIPPED,
    *FROZEN,
    "trainer.max_steps=12",
    "trainer.log_every=3",
    "trainer.eval_every=2",
)
RUNS = {
    "last": _RUN,
    # Its best step comes before the interruption, and its patience runs out after it.
    "best": (*_RUN, "+data.contrary=true", "trainer.select=best", "trainer.patience=4"),
}


def train_py(*arguments):
    """Run the train.py that is beside the imported package."""
    script = str(Path(hydra_optim.__file__).parents[1] / "train.py")
    with mock.patch.object(sys, "argv", [script, *arguments]):
        runpy.run_path(script, run_name="__main__")


def sweep(folder, budget):
    search = ("hydra/sweeper=lr_ratios", f"hydra.sweeper.budget={budget}")
    train_py("-m", *search, f"hydra.sweep.dir='{folder}'", *_TOY, "trainer.max_steps=3")


def search(folder, budget, before_each):
    """Its second run diverges, and its third raises."""

    def objective(cfg):
        lr, ratio = cfg.optimizer.lr, cfg.group.head.lr_mult
        before_each({"optimizer.lr": lr, "group.head.lr_mult": ratio})
        if lr > 0.05:
            return math.nan
        if ratio > 5:
            raise FloatingPointError("the loss is NaN")
        return math.log10(lr / 0.003) ** 2 + math.log10(ratio / 0.5) ** 2

    cfg = hydra_optim.compose("optimizer.lr=0.02", "+group.head={select:{name:head},lr_mult:2}")
    return hydra_optim.tune(objective, cfg, budget, folder=folder)


def record_folders():
    for name, overrides in RUNS.items():
        train_py(f"hydra.run.dir={name}/finished", *overrides)
        with _signal_in_step(STOP), contextlib.suppress(SystemExit):
            train_py(f"hydra.run.dir={name}/interrupted", *overrides)

    sweep("sweep", budget=2)

    search("search", 6, lambda values: None)
    with contextlib.suppress(KeyboardInterrupt):  # this leaves the seventh run waiting
        search("search", 7, mock.Mock(side_effect=KeyboardInterrupt))


def _signal_in_step(step):
    steps = itertools.count(1)

    def count(module, inputs):
        if isinstance(module, Net) and module.training and next(steps) == step:
            signal.raise_signal(signal.SIGTERM)

    return torch.nn.modules.module.register_module_forward_pre_hook(count)
