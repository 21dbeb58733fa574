"""lr_ratios.png: how much each lr matters."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hydra_optim.tuning.addresses import dotted
from hydra_optim.tuning.axis import Axis
from hydra_optim.tuning.figures import figure, label, label_log_axis, legend_below, panel_grid
from hydra_optim.tuning.scales import shown
from hydra_optim.tuning.search import Search
from hydra_optim.tuning.surface import Surface
from hydra_optim.tuning.trial import Trial

_NEAR = 0.35  # decades: a run whose other lrs are this close to the best's belongs on the line


def plot_sensitivity(search: Search, path: Path, subject: str = "", metric: str = "score") -> None:
    """A panel for each key: the estimated score along that axis, through the best run."""
    best, surface = search.verdict().best, search.surface(search.scored)
    rows, columns = panel_grid(len(search.space.axes))
    with figure(path, max(8, 1 + 3.7 * columns), 1.5 + 3.2 * rows) as drawing:
        better = "lower" if search.mode == "min" else "higher"
        result = f"best {metric} of {len(search.ended)} runs: {best.score:.4g} ({better} is better)"
        drawing.suptitle(f"{subject}\n{result}".strip(), fontsize=10, wrap=True)
        for index in range(len(search.space.axes)):
            axes = drawing.add_subplot(rows, columns, index + 1)
            axes.set_ylim(_score_range(search, best))
            axes.set_ylabel("" if index % columns else metric)
            _estimate(axes, search, surface, best, index)
            _runs(axes, search, best, index)
            _label_axis(axes, search.space.axes[index])
        legend_below(drawing)


def _score_range(search: Search, best: Trial) -> tuple[float, float]:
    """All panels share it, so that they can be compared. It leaves out runs that are far off."""
    losses = np.array([search.loss(trial) for trial in search.scored])
    low = losses.min()
    high = losses[losses <= low + 4 * (np.quantile(losses, 0.6) - low or np.inf)].max()
    high = max(high, search.loss(best))  # newer bounds may rule out the better runs
    margin = 0.2 * (high - low) or 0.1 * abs(low) or 1
    ends = search.sign * (low - margin), search.sign * (high + margin)
    return min(ends), max(ends)


def _estimate(axes: Axes, search: Search, surface: Surface, best: Trial, index: int) -> None:
    axis, here = search.space.axes[index], search.space.point(best.values)
    tried = search.points(search.scored)[:, index]
    line = np.tile(here, (60, 1))
    first, last = tried.min() - 0.1, tried.max() + 0.1
    if axis.scale.kind == "near_one":
        last = min(last, axis.scale.decades(0, axis.start))
    line[:, index] = np.linspace(first, last, len(line))
    start = axis.own(search.space.start)
    own = np.array([_position(axis, axis.scale.amount(x, start)) for x in line[:, index]])
    height, uncertainty = surface.height(line), surface.uncertainty(line)
    middle, low, high = (search.sign * surface.loss(height + k * uncertainty) for k in (0, -1, 1))
    axes.plot(own, middle, color="tab:blue", label="estimate, the other keys at their best")
    axes.fill_between(own, low, high, color="tab:blue", alpha=0.15, label="± 1 standard deviation")
    axes.set_title(label(f"{axis.key} = {shown(best.values[axis.key])}"))
    for bound in filter(None, (axis.low, axis.high)):
        x = _position(axis, axis.own(best.values | {axis.key: bound}))
        if own.min() <= x <= own.max():
            axes.axvline(x, color="0.4", linestyle=":", label="bound")


def _position(axis: Axis, amount: float) -> float:
    return 1 - amount if axis.scale.kind == "near_one" else amount


def _label_axis(axes: Axes, axis: Axis) -> None:
    kind = axis.scale.kind
    name = dotted(axis.address[-2:] if isinstance(axis.address[-1], int) else axis.address[-1:])
    unit = {"percent": ", in %", "epochs": ", in epochs"}.get(kind, "")
    axes.set_xlabel(label(f"its own lr: lr_mult × {axis.base}" if axis.base else name + unit))
    if kind == "layer_decay":
        return
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    label_log_axis(axes.xaxis, decades := math.log10(high / low))
    if decades < 0.8:  # too narrow for two of 1, 2 and 5
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=kind == "whole"))
    if kind == "near_one":
        axes.invert_xaxis()
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: shown(float(1 - x))))


def _runs(axes: Axes, search: Search, best: Trial, index: int) -> None:
    axis, (bottom, top) = search.space.axes[index], axes.get_ylim()
    worst = top if search.mode == "min" else bottom
    for trial in search.placed:
        others = np.delete(
            search.space.point(trial.values) - search.space.point(best.values), index
        )
        near = np.abs(others).max(initial=0) <= _NEAR
        y, marker, colour = trial.score, "o", "0.15" if near else "0.75"
        name = "run, other keys near their best" if near else "run, other keys elsewhere"
        if y is None:
            y, marker, colour, name = worst, "x", "black", "diverged or failed"
        elif trial is best:
            marker, colour, name = "*", "tab:red", "best"
        elif not bottom <= y <= top:
            y, marker, name = worst, "^" if search.mode == "min" else "v", "off the scale"
        size, layer = (12, 4) if trial is best else (5, 3)
        style = {"color": colour, "markersize": size, "zorder": layer, "clip_on": False}
        x = _position(axis, axis.own(trial.values))
        axes.plot(x, y, marker, label=name, **style)  # type: ignore[arg-type]
