"""A sweep's curves.png: its jobs' learning curves and update ratios, laid over each other."""

import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.reports.metrics import Row, by_depth, by_rule, read_metrics, without_depth
from hydra_optim.training.reports.panels import Curve, curve, depth_axis, draw, log_scale_if_wide
from hydra_optim.training.reports.subject import title
from hydra_optim.training.reports.summary import Setting, Summary, shorten
from hydra_optim.tuning.figures import figure, label, panel_grid

_WHOLE_MODEL = {
    "train_loss": "training loss",
    "val_loss": "validation loss",
    "val_accuracy": "validation accuracy",
}
_RATIO = "update_ratio/"
_MOST_RATIO_PANELS = 9
_COLOURS = [colormaps["tab10"](index) for index in (3, 0, 2, 1, 4, 5, 6, 9)]  # red is the best's
_THE_REST = {"color": "0.8", "linewidth": 0.8, "zorder": 2}

Run = tuple[list[Row], dict[str, Any]]
"""A job's metrics, and the style of its lines."""


def plot_sweep_curves(summary: Summary, path: Path) -> None:
    runs: list[Run] = []
    for rank, setting in enumerate(summary.ranked):
        # A job that was refused its folder would show the curves of the run that is there.
        for job in (job for job in setting.jobs if job.status != "failed"):
            with suppress(ConfigError):  # one damaged file must not cost the others their plot
                runs.append((by_rule(read_metrics(Path(job.folder))), _style(rank)))
    columns = dict.fromkeys(key for rows, _ in runs for row in rows for key in row)
    names = [key.removeprefix(_RATIO) for key in columns if key.startswith(_RATIO)]
    parts: list[tuple[str, dict[int, str]]] = [*by_depth(names).items()]
    parts += [(name, {}) for name in without_depth(names)]
    shown, entries = parts[:_MOST_RATIO_PANELS], _legend_entries(summary)
    height = 1 + panel_grid(len(shown))[0] if shown else 1
    with figure(path, 12, 0.8 + 2.9 * height + 0.2 * len(entries)) as drawing:
        cut = f"; update ratios of {len(shown)} of {len(parts)} parts" * (len(parts) > len(shown))
        drawing.suptitle(title(summary.subjects(), f"a line for each job{cut}"), fontsize=10)
        for index, (key, name) in enumerate(_WHOLE_MODEL.items(), start=1):
            axes = drawing.add_subplot(height, 3, index)
            draw(axes, name, [(curve(rows, key), style) for rows, style in runs])
            if key != "val_accuracy":
                log_scale_if_wide(axes)
        for index, (name, layers) in enumerate(shown, start=4):
            _update_ratios(drawing.add_subplot(height, 3, index), name, layers, runs)
        lines = [Line2D([], [], **style) for style in entries.values()]
        drawing.legend(lines, entries, loc="outside lower center")


def _update_ratios(axes: Axes, name: str, layers: dict[int, str], runs: list[Run]) -> None:
    def medians(rows: list[Row]) -> Curve:
        logged = {d: v for d, layer in layers.items() if (v := curve(rows, _RATIO + layer)[1])}
        return list(logged), [statistics.median(values) for values in logged.values()]

    if layers:
        lines = [(medians(rows), style) for rows, style in runs]
        draw(axes, f"median update ratio: {label(name, 26)}", lines)
        depth_axis(axes)
    else:
        lines = [(curve(rows, _RATIO + name), style) for rows, style in runs]
        draw(axes, f"update ratio: {label(name, 32)}", lines)
    log_scale_if_wide(axes)


def _style(rank: int) -> dict[str, Any]:
    if rank >= len(_COLOURS):
        return _THE_REST
    return {"color": _COLOURS[rank], "linewidth": 1.2 if rank else 2, "zorder": 3 - rank / 10}


def _legend_entries(summary: Summary) -> dict[str, dict[str, Any]]:
    def name(rank: int, setting: Setting) -> str:
        values = ", ".join(f"{key}={shorten(value)}" for key, value in setting.values.items())
        standing = setting.jobs[0].status if setting.mean is None else f"{setting.mean:.4f}"
        return f"{rank + 1}. {label(values, 130)} ({standing})"

    named = summary.ranked[: len(_COLOURS)]
    entries = {name(rank, setting): _style(rank) for rank, setting in enumerate(named)}
    rest = len(summary.ranked) - len(named)
    return entries | ({f"{rest} more": _THE_REST} if rest else {})
