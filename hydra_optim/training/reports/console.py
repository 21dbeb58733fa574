"""The terminal: literal text, and a run's progress."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_LINES = 10


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def show(text: str) -> None:
    """Print `text` as it is: no markup, no highlighting, no wrapping."""
    print(printable(text), flush=True)


class Progress:
    """The step that a run has reached, and the latest value of each number that it reported."""

    def __init__(self, draw: Callable[[int, str], None]) -> None:
        self._draw = draw
        self._numbers: dict[str, float] = {}

    def update(self, step: int, **numbers: float) -> None:
        self._numbers |= numbers
        self._draw(step, "  ".join(f"{key} {value:.4g}" for key, value in self._numbers.items()))

    def note(self, text: str) -> None:
        """Print a line that stays, above the bar."""
        show(text)


@contextmanager
def progress(total: int, start: int = 0) -> Iterator[Progress]:
    """A bar on a terminal; elsewhere a plain line for each tenth of the run."""
    console = Console(soft_wrap=True)
    if not (sys.stdout.isatty() and console.is_interactive):
        yield Progress(_plain_lines(total, start))
        return
    with bars.Progress(
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        bars.TimeRemainingColumn(True, True, table_column=Column(no_wrap=True)),
        bars.TextColumn("{task.description}", markup=False, table_column=Column()),
        console=console,
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=total, completed=start)
        yield Progress(lambda step, text: bar.update(task, completed=step, description=text))


def _plain_lines(total: int, start: int) -> Callable[[int, str], None]:
    shown = start

    def draw(step: int, text: str) -> None:
        nonlocal shown
        if step * _PLAIN_LINES // total > shown * _PLAIN_LINES // total:
            show(f"step {step:>{len(str(total))}}/{total}  {text}".rstrip())
            shown = step

    return draw
