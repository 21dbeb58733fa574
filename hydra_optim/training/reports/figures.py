"""The look that all plots share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hydra_optim.training.reports.console import printable
from hydra_optim.training.runs.atomic_files import replacing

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
        with replacing(path) as file:
            drawing.savefig(file, format="png")


def label(text: str, limit: int = 44) -> str:
    """`text` on one line, without its middle if it is too long: names differ at their ends."""
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else f"{line[: limit // 2]}…{line[1 - limit // 2 :]}"


def label_log_axis(axis: Axis, decades: float) -> None:
    """Plain numbers, since matplotlib's own labels for a log axis are maths."""
    if decades < 2:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
