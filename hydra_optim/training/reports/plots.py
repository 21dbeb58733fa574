"""One run: its curves.png, and the schedule of a dry run."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hydra_optim.training.reports.metrics import by_depth, by_rule, read_metrics, without_depth
from hydra_optim.training.reports.panels import Curve, curve, depth_axis, draw, log_scale_if_wide
from hydra_optim.training.reports.subject import Subject, title
from hydra_optim.tuning.figures import figure, label

Styles = dict[str, dict[str, Any]]

_GROUP_PANELS = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "update_ratio": "update-to-weight ratio",
}
_TRAINING = {"color": "0.6", "linewidth": 1, "label": "training"}
_VALIDATION = {"color": "black", "marker": "o", "markersize": 3, "label": "validation"}
_DASHES = ("-", "--", ":", "-.")
_LEGEND_ENTRIES = 60
_LEGEND_COLUMNS = 3
_BANDS = "against depth, lines: the median over the steps; bands: the middle 80% of the steps"


def plot_curves(
    folder: Path, val_examples: int | None = None, best_step: int | None = None
) -> None:
    """Draw metrics.csv as curves.png: the whole model above, each part below."""
    rows = by_rule(read_metrics(folder))
    columns = dict.fromkeys(key for row in rows for key in row)
    names = list(dict.fromkeys(key.partition("/")[2] for key in columns if "/" in key))
    layered, styles = bool(by_depth(names)), _group_styles(names)
    with figure(folder / "curves.png", 12, 7 + _legend_height(styles)) as drawing:
        subject = Subject.of_run(folder, val_examples)
        drawing.suptitle(title([subject], _BANDS * layered), fontsize=10)
        (loss, accuracy, norm), below = drawing.subplots(2, 3, sharex="row")
        losses = [(curve(rows, "train_loss"), _TRAINING), (curve(rows, "val_loss"), _VALIDATION)]
        draw(loss, "loss", losses)
        if loss.lines:
            loss.legend()
        draw(accuracy, "validation accuracy", [(curve(rows, "val_accuracy"), _VALIDATION)])
        if best_step is not None:
            accuracy.axvline(best_step, color="tab:red", lw=1, label=f"best: step {best_step}")
            accuracy.legend(handles=accuracy.lines[-1:])
        draw(norm, "gradient norm, whole model", [(curve(rows, "grad_norm"), _TRAINING)])
        for axes, (key, heading) in zip(below, _GROUP_PANELS.items(), strict=True):
            curves = {name: curve(rows, f"{key}/{name}") for name in names}
            if layered:
                values = {name: each[1] for name, each in curves.items()}
                _against_depth(axes, heading, values, styles, np.median)
                _bands(axes, values, styles)
            else:
                draw(axes, heading, [(curves[name], styles[name]) for name in names])
        for axes in (loss, norm, *below):
            log_scale_if_wide(axes)
        _legend(drawing, styles)


def plot_schedule(
    lrs: dict[str, list[float]],
    steps: list[int],
    path: Path,
    subject: Subject | None = None,
    others: dict[str, dict[str, list[float]]] | None = None,
) -> None:
    """Each group's lr, twice: a linear axis shows the shape and a log axis the ratios.

    Each of the `others`, such as the momentum, gets a panel below them.
    """
    others = others or {}
    groups = dict.fromkeys(name for each in (lrs, *others.values()) for name in each)
    styles, layers, rows = _group_styles(groups), by_depth(groups), 1 + math.ceil(len(others) / 2)
    tops = {name: each[min(each)] for name, each in layers.items()}

    def lines_of(values: dict[str, list[float]]) -> list[tuple[Curve, dict[str, Any]]]:
        drawn = (name for name in styles if tops.get(name, name) in values)
        return [((steps, values[tops.get(name, name)]), styles[name]) for name in drawn]

    lines = lines_of(lrs)
    with figure(path, 12, 1.3 + 3 * rows + _legend_height(styles)) as drawing:
        drawing.suptitle(title([subject or Subject()]), fontsize=10)
        shape, ratios, *below = (
            drawing.add_subplot(rows, 2, n + 1) for n in range(2 + len(others))
        )
        for axes, (key, values) in zip(below, others.items(), strict=True):
            draw(axes, label(key.replace("_", " "), 40), lines_of(values))
        draw(shape, "learning rate" + ", top layer" * bool(layers), lines)
        if layers:
            _against_depth(ratios, "peak learning rate", dict(lrs), styles, max)
        else:
            draw(ratios, "learning rate, log scale", lines)
        shape.set_ylim(bottom=0)
        log_scale_if_wide(ratios, factor=0)
        _legend(drawing, styles)


def _against_depth(
    axes: Axes,
    heading: str,
    values: dict[str, Sequence[float]],
    styles: Styles,
    typical: Callable[[Sequence[float]], Any],
) -> None:
    """A line for each name that comes in layers. Any other is level across the panel."""
    logged = {name: typical(each) for name, each in values.items() if each}
    layers = by_depth(logged)
    ends = [0, max((max(each) for each in layers.values()), default=0)]
    lines: list[tuple[Curve, dict[str, Any]]] = [
        ((list(each), [logged[layer] for layer in each.values()]), styles[name] | {"marker": "."})
        for name, each in layers.items()
    ]
    lines += [((ends, [logged[name]] * 2), styles[name]) for name in without_depth(logged)]
    draw(axes, heading, lines)
    depth_axis(axes)


def _bands(axes: Axes, values: dict[str, Sequence[float]], styles: Styles) -> None:
    for name, layers in by_depth(name for name in values if values[name]).items():
        with np.errstate(invalid="ignore"):  # a run that diverged has infinite norms
            low, high = np.array([np.quantile(values[n], (0.1, 0.9)) for n in layers.values()]).T
        axes.fill_between(list(layers), low, high, color=styles[name]["color"], alpha=0.12, lw=0)


def _group_styles(groups: Collection[str]) -> Styles:
    """Distinct colours for a few groups, and a gradient for many. All layers of a name share one.

    Dashes keep both lines visible where two groups have the same lr.
    """
    names = list(dict.fromkeys([*by_depth(groups), *without_depth(groups)]))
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
