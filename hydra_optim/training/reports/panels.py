"""One panel of curves, for a run's figure and for a sweep's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from hydra_optim.training.reports.metrics import Row
from hydra_optim.tuning.figures import label_log_axis

Curve = tuple[Sequence[float], Sequence[float]]


def curve(rows: list[Row], key: str) -> Curve:
    logged = [row for row in rows if key in row]
    return [row["step"] for row in logged], [row[key] for row in logged]


def draw(axes: Axes, title: str, lines: Iterable[tuple[Curve, dict[str, Any]]]) -> None:
    """Each curve in its style, over the steps."""
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    for (steps, values), style in lines:
        if steps:
            lone_point: dict[str, Any] = {"marker": "o"} if len(steps) == 1 else {}
            axes.plot(steps, values, **(style | lone_point))
    if not axes.lines:
        axes.text(0.5, 0.5, "not logged", ha="center", color="0.5", transform=axes.transAxes)
        axes.set_yticks([])


def depth_axis(axes: Axes) -> None:
    """The input on the left and the head on the right, as models are drawn."""
    axes.set_xlabel("layers below the top")
    axes.xaxis.set_inverted(True)


def log_scale_if_wide(axes: Axes, factor: float = 8) -> None:
    """Switch to a log scale if the values span `factor`. A frozen group's zeros become a gap."""
    curves: list[Any] = [line.get_ydata() for line in axes.lines]
    if any(value < 0 for curve in curves for value in curve):
        return
    positive = [kept for curve in curves if (kept := [v for v in curve if 0 < v < math.inf])]
    if not positive:
        return
    low, high = min(map(min, positive)), max(map(max, positive))
    if high < factor * low:
        return
    # A schedule that falls towards zero would squeeze all the groups into the top of the panel.
    low = max(low, min(sorted(curve)[len(curve) // 10] for curve in positive) / 10)
    axes.set_yscale("log", nonpositive="mask")
    axes.set_ylim(low / 1.5, min(high, 1e100) * 1.5)
    label_log_axis(axes.yaxis, math.log10(high) - math.log10(low))
