"""The look that all plots share, the search's and the trainer's."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

_STYLE = {
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "grid.color": "0.92",
    "legend.frameon": False,
}


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches, saved as a PNG on leaving. It needs no display."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A script that the font lacks is drawn as boxes; that is no reason to disturb a run.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        drawing = Figure(figsize=(width, height), dpi=120, layout="constrained")
        yield drawing
        drawing.savefig(path, format="png")


def panel_grid(panels: int) -> tuple[int, int]:
    """Rows and columns, with at most three panels in a row."""
    rows = math.ceil(panels / 3)
    return rows, math.ceil(panels / rows)


def legend_below(drawing: Figure, columns: int = 3) -> None:
    """One legend for what the panels have labelled, with each name once."""
    pairs = (axes.get_legend_handles_labels() for axes in drawing.axes)
    entries = {name: mark for pair in pairs for mark, name in zip(*pair, strict=True)}
    if entries:
        drawing.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


def label(text: str, limit: int = 44) -> str:
    """`text` on one line, without its middle if it is too long: names differ at their ends."""
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[: limit // 2]}…{line[1 - limit // 2 :]}"


def label_log_axis(axis: Axis, decades: float) -> None:
    """Plain numbers, since matplotlib's own labels for a log axis are maths."""
    if decades < 2:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
