"""summary.png: validation accuracy against what was swept."""

import math
from itertools import pairwise
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from hydra_optim.training.reports import subject
from hydra_optim.training.reports.caveats import caveats
from hydra_optim.training.reports.spreadsheet_csv import as_number
from hydra_optim.training.reports.summary import Setting, Summary, shorten
from hydra_optim.tuning.figures import figure, label, label_log_axis, legend_below, panel_grid

_METRIC = "validation accuracy"
_COLOURS = colormaps["viridis"]
_BEST = "tab:red"
_MOST_TICKS = 12
_MOST_HEAT_MAPS = 9


def plot_summary(summary: Summary, path: Path) -> None:
    """Heat maps for a grid over two or three keys; otherwise a panel for each key."""
    settings, best = summary.settings, summary.ranked[0]
    if not summary.swept:
        settings = [
            Setting({"seed": job.overrides.get("seed", "default")}, [job]) for job in summary.jobs
        ]
    levels = {key: _levels(settings, key) for key in settings[0].values}
    title = subject.title(summary.subjects(), _result(best), *caveats(summary))
    if len(levels) in (2, 3) and _is_small_grid(levels, len(settings)):
        _heat_maps(settings, levels, best, title, path)
    else:
        _panels(settings, levels, best, title, path)


def _levels(settings: list[Setting], key: str) -> list[str]:
    """A key's values: in order of size if all are numbers, else as they were given."""
    values = list(dict.fromkeys(setting.values[key] for setting in settings))
    return sorted(values, key=float) if _are_numbers(values) else values


def _are_numbers(values: list[str]) -> bool:
    return all(as_number(value) is not None for value in values)


def _is_small_grid(levels: dict[str, list[str]], settings: int) -> bool:
    sizes = sorted(map(len, levels.values()))
    readable = sizes[-1] <= _MOST_TICKS and (len(sizes) == 2 or sizes[0] <= _MOST_HEAT_MAPS)
    return readable and math.prod(sizes) < 2 * settings


def _result(best: Setting) -> str:
    if best.mean is None:
        return "no job finished"
    spread = "" if best.spread is None else f" ± {best.spread:.4f} over {len(best.scores())} seeds"
    where = "  ".join(label(f"{key}={shorten(value)}") for key, value in best.values.items())
    return f"best: {best.mean:.4f}{spread}\n{where}" if where else f"mean: {best.mean:.4f}{spread}"


def _height(title: str) -> float:
    return 0.5 + 0.18 * len(title.splitlines())


def _panels(
    settings: list[Setting], levels: dict[str, list[str]], best: Setting, title: str, path: Path
) -> None:
    rows, columns = panel_grid(len(levels))
    with figure(path, 4 + 3.6 * columns, _height(title) + 3.6 * rows) as drawing:
        drawing.suptitle(title, fontsize=10, wrap=True)
        for index, (key, values) in enumerate(levels.items()):
            axes = drawing.add_subplot(rows, columns, index + 1)
            places = _lay_out_axis(axes, values)
            axes.set_xlabel(label(key, 60))
            axes.set_ylabel("" if index % columns else _METRIC)
            ordered = sorted(settings, key=lambda setting: places[setting.values[key]])
            xs = [places[setting.values[key]] for setting in ordered]
            # With several keys, or none that is a quantity, a line would suggest a trend.
            if len(levels) == 1 and _are_numbers(values) and key != "seed":
                means = [math.nan if each.mean is None else each.mean for each in ordered]
                axes.plot(xs, means, color="tab:blue", linewidth=1.2)
            for x, setting in zip(xs, ordered, strict=True):
                _mark(axes, x, setting, _BEST if setting is best else "tab:blue")
        legend_below(drawing, columns=2)


def _mark(axes: Axes, x: float, setting: Setting, colour: str) -> None:
    bar, meaning = setting.spread, "mean ± standard deviation over seeds"
    if bar is None:
        bar, meaning = setting.sampling_error, "± standard error from the validation set's size"
    if setting.mean is not None:
        named = None if bar is None else meaning
        axes.errorbar(x, setting.mean, bar, fmt="o", color=colour, capsize=4, label=named)
    if len(scores := setting.scores()) > 1:
        axes.plot([x] * len(scores), scores, ".", color="0.45", zorder=3, label="one seed")
    if not setting.complete:
        foot = axes.get_xaxis_transform()
        axes.plot(x, 0, "kx", transform=foot, clip_on=False, zorder=4, label="did not finish")


def _lay_out_axis(axes: Axes, values: list[str]) -> dict[str, float]:
    """Scale and label the x axis for `values`, and return the place of each."""
    places = {value: float(index) for index, value in enumerate(values)}
    if numeric := _are_numbers(values):
        places = {value: float(value) for value in values}
        _scale(axes, sorted(set(places.values())))
    else:
        axes.set_xlim(-0.5, len(values) - 0.5)
    if not numeric or (len(values) <= _MOST_TICKS and all(shorten(v) == v for v in values)):
        _tick(axes, list(places.values()), values)
    axes.margins(y=0.08)
    return places


def _scale(axes: Axes, numbers: list[float]) -> None:
    """A log axis where that spreads the values more evenly; zero then keeps a place at its left."""
    positive = [number for number in numbers if number > 0]
    if numbers[0] < 0 or len(positive) < 2 or positive[-1] < 8 * positive[0]:
        return
    logs = [math.log10(number) for number in positive]
    if _unevenness(logs) > _unevenness(positive):
        return
    if numbers[0] == 0:
        axes.set_xscale("symlog", linthresh=positive[0], linscale=0.7)
    else:
        axes.set_xscale("log")
    label_log_axis(axes.xaxis, logs[-1] - logs[0])
    axes.tick_params(axis="x", which="minor", bottom=False)


def _unevenness(ordered: list[float]) -> float:
    return sum(((b - a) / (ordered[-1] - ordered[0])) ** 2 for a, b in pairwise(ordered))


def _tick(axes: Axes, places: list[float], values: list[str]) -> None:
    names = [label(shorten(value), 30) for value in values]
    crowded = len(names) * max(map(len, names)) > 45
    slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(places, names, minor=False, **slant)


def _heat_maps(
    settings: list[Setting], levels: dict[str, list[str]], best: Setting, title: str, path: Path
) -> None:
    """The key with most values goes across, the next upwards, and a third splits the maps."""
    across, up, *split = sorted(levels, key=lambda key: -len(levels[key]))
    maps = {"": settings}
    for key in split:
        maps = {
            f"{key}={shorten(value)}": [each for each in settings if each.values[key] == value]
            for value in levels[key]
        }
    means = [each.mean for each in settings if each.mean is not None] or [0, 1]
    scale = Normalize(min(means) - 1e-4, max(means) + 1e-4)
    rows, columns = panel_grid(len(maps))
    width = max(7.6, 3 + columns * max(3, 0.75 * len(levels[across])))
    height = _height(title) + 0.4 + rows * (0.8 + max(2, 0.5 * len(levels[up])))
    with figure(path, width, height) as drawing:
        drawing.suptitle(title, fontsize=10, wrap=True)
        for index, (name, members) in enumerate(maps.items()):
            axes = drawing.add_subplot(rows, columns, index + 1)
            axes.set(
                title=label(name), xlabel=label(across), xlim=(-0.5, len(levels[across]) - 0.5)
            )
            axes.set(yticks=[], ylim=(-0.5, len(levels[up]) - 0.5), frame_on=False)
            _tick(axes, list(range(len(levels[across]))), levels[across])
            if index % columns == 0:
                names = [label(shorten(value), 30) for value in levels[up]]
                axes.set_yticks(range(len(names)), names)
                axes.set_ylabel(label(up))
            axes.grid(False)
            for each in members:
                x, y = (levels[key].index(each.values[key]) for key in (across, up))
                _cell(axes, x, y, each, scale, each is best)
        drawing.colorbar(ScalarMappable(scale, _COLOURS), ax=drawing.axes, label=_METRIC)
        if any(each.spread is not None for each in settings):
            drawing.supxlabel("each cell: mean ± standard deviation over seeds", fontsize=9)


def _cell(axes: Axes, x: int, y: int, setting: Setting, scale: Normalize, is_best: bool) -> None:
    box = Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor="0.92", edgecolor="white", clip_on=False)
    lines, ink = [setting.jobs[0].status], "black"
    if setting.mean is not None:
        shade = float(scale(setting.mean))
        box.set_facecolor(_COLOURS(shade))
        lines, ink = [f"{setting.mean:.3f}"], "white" if shade < 0.6 else "black"
        if not setting.complete:
            lines.append(f"{len(setting.scores())} of {len(setting.jobs)}")
        elif setting.spread is not None:
            lines.append(f"± {setting.spread:.3f}")
        if is_best:
            box.set(edgecolor=_BEST, linewidth=2, zorder=2)
    axes.add_patch(box)
    axes.text(x, y, "\n".join(lines), ha="center", va="center", color=ink, fontsize=8)
