"""Hides an optimizer's steps on scratch tensors from the training run."""

import contextlib
import importlib
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_GLOBAL_TABLES = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")


@contextlib.contextmanager
def unnoticed(device: str) -> Iterator[None]:
    """Run without global hooks and warnings, and restore the random generators afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.device(device),
            torch.inference_mode(False),
            torch.random.fork_rng(devices=[torch.cuda.current_device()] if device != "cpu" else []),
            without_global_hooks(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def without_global_hooks() -> contextlib.AbstractContextManager[None]:
    """Inside the block torch's global step hooks do not run, even for a base class's step."""
    module = importlib.import_module("torch.optim.optimizer")
    return emptied([getattr(module, name) for name in _GLOBAL_TABLES])


@contextlib.contextmanager
def emptied(tables: list[dict[int, Any]]) -> Iterator[None]:
    held = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, held, strict=True):
            table.update(hooks)
