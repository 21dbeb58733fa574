"""Keeps torch's step hooks away from a step that is none of training."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

_GLOBAL_TABLES = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")


def without_global_hooks() -> contextlib.AbstractContextManager[None]:
    """It also holds for a class that calls its base's step."""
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
