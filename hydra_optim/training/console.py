"""The terminal: literal text, and a run's progress."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.table import Column

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_LINES = 10
_LONGEST_SILENCE = 60  # seconds


def escape_controls(text: str) -> str:
    """Spell out the characters that could steer a terminal. Lines, tabs and all scripts stay."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def show(text: str) -> None:
    """Print `text` as it is: no markup, no highlighting, no wrapping."""
    print(escape_controls(text), flush=True)


class ProgressDisplay:
    """How far a run is and how fast it goes. Each evaluation gets a line that stays."""

    def __init__(self, total: int, start: int, draw: Callable[[int, str], None]) -> None:
        self._total, self._start, self._draw = total, start, draw
        self.start_clock()

    def start_clock(self) -> None:
        self._began = time.monotonic()

    def update(self, step: int, loss: float) -> None:
        pace = (time.monotonic() - self._began) / (step - self._start)
        left = timedelta(seconds=round(pace * (self._total - step)))
        self._draw(step, f"loss {loss:.4g}  {pace:.3g} s/step  {left} left")

    def scored(self, step: int, scores: dict[str, float]) -> None:
        numbers = "  ".join(f"{key} {value:.4g}" for key, value in scores.items())
        show(_line(step, self._total, numbers))


@contextmanager
def progress(total: int, start: int = 0) -> Iterator[ProgressDisplay]:
    """A bar on a terminal; elsewhere a plain line for each tenth of the run, and each minute."""
    console = Console(soft_wrap=True)
    if not (total and sys.stdout.isatty() and console.is_interactive):
        yield ProgressDisplay(total, start, _plain_lines(total, start))
        return
    with bars.Progress(
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        bars.TextColumn("{task.description}", markup=False, table_column=Column()),
        console=console,
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=total, completed=start)
        yield ProgressDisplay(
            total, start, lambda step, text: bar.update(task, completed=step, description=text)
        )


def _line(step: int, total: int, text: str) -> str:
    return f"step {step:>{len(str(total))}}/{total}  {text}"


def _plain_lines(total: int, start: int) -> Callable[[int, str], None]:
    shown, shown_at = start, time.monotonic()

    def draw(step: int, text: str) -> None:
        nonlocal shown, shown_at
        new_tenth = step * _PLAIN_LINES // total > shown * _PLAIN_LINES // total
        if new_tenth or time.monotonic() - shown_at >= _LONGEST_SILENCE:
            show(_line(step, total, text))
            shown, shown_at = step, time.monotonic()

    return draw
