"""lr_ratios.png: how much each lr matters."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from hydra_optim.tuning.figures import figure, label, label_log_axis, legend_below, panel_grid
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
            axes.set_ylim(_score_range(search))
            axes.set_ylabel("" if index % columns else metric)
            _estimate(axes, search, surface, best, index)
            _runs(axes, search, best, index)
        legend_below(drawing)


def _score_range(search: Search) -> tuple[float, float]:
    """All panels share it, so that they can be compared. It leaves out runs that are far off."""
    losses = np.array([search.loss(trial) for trial in search.scored])
    low = losses.min()
    high = losses[losses <= low + 4 * (np.quantile(losses, 0.6) - low or np.inf)].max()
    margin = 0.2 * (high - low) or 0.1 * abs(low) or 1
    ends = search.sign * (low - margin), search.sign * (high + margin)
    return min(ends), max(ends)


def _estimate(axes: Axes, search: Search, surface: Surface, best: Trial, index: int) -> None:
    axis, here = search.space.axes[index], search.space.point(best.values)
    tried = search.points(search.scored)[:, index]
    line = np.tile(here, (60, 1))
    line[:, index] = np.linspace(tried.min() - 0.1, tried.max() + 0.1, len(line))
    own = axis.own(search.space.start) * 10 ** (line[:, index] / axis.stretch)
    height, uncertainty = surface.height(line), surface.uncertainty(line)
    middle, low, high = (search.sign * surface.loss(height + k * uncertainty) for k in (0, -1, 1))
    axes.plot(own, middle, color="tab:blue", label="estimate, the other lrs at their best")
    axes.fill_between(own, low, high, color="tab:blue", alpha=0.15, label="± 1 standard deviation")
    axes.set_title(label(f"{axis.key} = {best.values[axis.key]:g}"))
    axes.set_xlabel(
        label(f"its own lr: lr_mult × {axis.base}" if axis.base else str(axis.address[-1]))
    )
    if not axis.is_decay:
        axes.set_xscale("log")
        label_log_axis(axes.xaxis, math.log10(own[-1] / own[0]))


def _runs(axes: Axes, search: Search, best: Trial, index: int) -> None:
    axis, (bottom, top) = search.space.axes[index], axes.get_ylim()
    worst = top if search.mode == "min" else bottom
    for trial in search.ended:
        others = np.delete(
            search.space.point(trial.values) - search.space.point(best.values), index
        )
        near = np.abs(others).max(initial=0) <= _NEAR
        y, marker, colour = trial.score, "o", "0.15" if near else "0.75"
        name = "run, other lrs near their best" if near else "run, other lrs elsewhere"
        if y is None:
            y, marker, colour, name = worst, "x", "black", "diverged or failed"
        elif trial is best:
            marker, colour, name = "*", "tab:red", "best"
        elif not bottom <= y <= top:
            y, marker, name = worst, "^" if search.mode == "min" else "v", "off the scale"
        size, layer = (12, 4) if trial is best else (5, 3)
        style = {"color": colour, "markersize": size, "zorder": layer, "clip_on": False}
        axes.plot(axis.own(trial.values), y, marker, label=name, **style)  # type: ignore[arg-type]
