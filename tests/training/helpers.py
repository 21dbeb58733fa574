"""Runs train.py's command lines in this process, which saves the seconds that imports take."""

import json

from hydra_optim.training.app import main
from hydra_optim.training.command_line import quoted


def train(folder, *overrides):
    """A run of three small steps in `folder`, unless overridden. Returns its result.json."""
    brief = ["trainer.max_steps=3", "trainer.batch_size=16", "trainer.device=cpu"]
    main([f"hydra.run.dir={quoted(str(folder))}", *brief, *overrides])
    return json.loads((folder / "result.json").read_text(encoding="utf-8"))
