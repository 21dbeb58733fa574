"""Frees what a run leaves behind, so that the next one in this process has the same memory.

Models and optimizers are full of reference cycles. Python collects those by its count of objects,
which knows nothing of a GPU's bytes.
"""

import gc
import traceback


class Leftovers:
    """Make one before a run, and call `collect` after it."""

    def __init__(self) -> None:
        self._before = _promotions()

    def collect(self) -> None:
        # A full collection outlasts a cheap objective, and is needless if nothing has grown old.
        gc.collect(1 if _promotions() == self._before else 2)


def _promotions() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()[1:]]


def add_note(error: BaseException, note: str) -> None:
    """An error that is a frozen dataclass refuses its own method for this."""
    vars(error).setdefault("__notes__", []).append(note)


def drop_frames(error: BaseException, spare: BaseException | None = None) -> None:
    """Turn the tracebacks of an error and its causes into notes, since frames hold the model.

    Clearing the frames would leave their closures. `spare` is an error from before the run.
    """
    waiting: list[BaseException | None] = [error]
    seen = {id(spare)}
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        if each.__traceback__:
            lines = "".join(traceback.format_tb(each.__traceback__))
            add_note(each, f"It was raised at:\n{lines.rstrip()}")
            BaseException.with_traceback(each, None)
        if isinstance(each, AttributeError):
            object.__setattr__(each, "obj", None)  # often the model itself
        waiting += [each.__cause__, each.__context__]
        waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
