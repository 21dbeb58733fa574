"""One run over its steps: curves.png, and the schedule of a dry run."""

import math
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from hydra_optim.training.reports.metrics import Row, read_metrics
from hydra_optim.tuning.figures import figure, label, label_log_axis

Curve = tuple[Sequence[float], Sequence[float]]
Styles = dict[str, dict[str, Any]]

_GROUP_PANELS = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "update_ratio": "update-to-weight ratio",
}
_TRAINING = {"color": "0.6", "linewidth": 1}
_VALIDATION = {"color": "black", "marker": "o", "markersize": 3}
_DASHES = ("-", "--", ":", "-.")
_LEGEND_ENTRIES = 60
_LEGEND_COLUMNS = 3


def plot_curves(folder: Path) -> None:
    """Draw metrics.csv as curves.png: the whole model above, each group below."""
    rows = read_metrics(folder)
    columns = dict.fromkeys(key for row in rows for key in row)
    styles = _group_styles(key.partition("/")[2] for key in columns if "/" in key)
    with figure(folder / "curves.png", 12, 6.6 + _legend_height(styles)) as drawing:
        (loss, accuracy, norm), below = drawing.subplots(2, 3, sharex=True)
        losses = {"training": _curve(rows, "train_loss"), "validation": _curve(rows, "val_loss")}
        _panel(loss, "loss", losses, {"training": _TRAINING, "validation": _VALIDATION})
        if loss.lines:
            loss.legend()
        _panel(
            accuracy, "validation accuracy", {"": _curve(rows, "val_accuracy")}, {"": _VALIDATION}
        )
        _panel(norm, "gradient norm, whole model", {"": _curve(rows, "grad_norm")}, {"": _TRAINING})
        for axes, (key, title) in zip(below, _GROUP_PANELS.items(), strict=True):
            _panel(axes, title, {name: _curve(rows, f"{key}/{name}") for name in styles}, styles)
            axes.set_xlabel("step")
        for axes in (loss, norm, *below):
            _use_log_scale_if_wide(axes)
        _legend(drawing, styles)


def plot_schedule(lrs: dict[str, list[float]], steps: list[int], path: Path) -> None:
    """Each group's lr, twice: a linear axis shows the shape and a log axis the ratios."""
    styles = _group_styles(lrs)
    curves: dict[str, Curve] = {name: (steps, values) for name, values in lrs.items()}
    with figure(path, 12, 4 + _legend_height(styles)) as drawing:
        shape, ratios = drawing.subplots(1, 2)
        _panel(shape, "learning rate", curves, styles)
        _panel(ratios, "learning rate, log scale", curves, styles)
        shape.set_ylim(bottom=0)
        _use_log_scale_if_wide(ratios, factor=0)
        shape.set_xlabel("step")
        ratios.set_xlabel("step")
        _legend(drawing, styles)


def _curve(rows: list[Row], key: str) -> Curve:
    logged = [row for row in rows if key in row]
    return [row["step"] for row in logged], [row[key] for row in logged]


def _panel(axes: Axes, title: str, curves: dict[str, Curve], styles: Styles) -> None:
    axes.set_title(title)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    for name, (steps, values) in curves.items():
        if steps:
            lone_point: dict[str, Any] = {"marker": "o"} if len(steps) == 1 else {}
            axes.plot(steps, values, label=name, **(styles[name] | lone_point))
    if not axes.lines:
        axes.text(0.5, 0.5, "not logged", ha="center", color="0.5", transform=axes.transAxes)
        axes.set_yticks([])


def _use_log_scale_if_wide(axes: Axes, factor: float = 8) -> None:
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


def _group_styles(groups: Iterable[str]) -> Styles:
    """Distinct colours for a few groups; for many, as with layer decay, a gradient in order.

    Dashes keep both lines visible where two groups have the same lr.
    """
    names = list(dict.fromkeys(groups))
    if len(names) <= 10:
        colours = [colormaps["tab10"](index) for index in range(len(names))]
    else:
        colours = [colormaps["turbo"](index / (len(names) - 1)) for index in range(len(names))]
    return {
        name: {"color": colour, "linestyle": dashes, "linewidth": 1.3}
        for name, colour, dashes in zip(names, colours, cycle(_DASHES))
    }


def _legend_height(styles: Styles) -> float:
    return 0.19 * math.ceil(min(len(styles), _LEGEND_ENTRIES) / _LEGEND_COLUMNS)


def _legend(drawing: Figure, styles: Styles) -> None:
    if not styles:
        return
    stride = math.ceil(len(styles) / _LEGEND_ENTRIES)
    names = list(styles)[::stride]
    drawing.legend(
        [Line2D([], [], **styles[name]) for name in names],
        [label(name, 38) for name in names],
        title=f"{len(names)} of {len(styles)} groups" if stride > 1 else None,
        loc="outside lower center",
        ncols=_LEGEND_COLUMNS,
        handlelength=3,
    )
