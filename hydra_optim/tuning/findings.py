"""What a search found: the config, its overrides, a report in words, and a preset."""

import shlex
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, Generic

import numpy as np
from omegaconf import OmegaConf

from hydra_optim.config.errors import some
from hydra_optim.tuning.addresses import Address, Config, excerpt
from hydra_optim.tuning.scales import Scale, amount_of, shown
from hydra_optim.tuning.search import Search
from hydra_optim.tuning.trial import Trial

PRESET = "tuned/lr_ratios.yaml"
PLOT = "lr_ratios.png"


@dataclass(frozen=True)
class Found(Generic[Config]):
    """The result of `tune`. Print it for a report of all runs."""

    cfg: Config = field(repr=False)
    """A copy of the config that the search was given, with the best values."""
    overrides: list[str]
    """The same values for Hydra's command line, or for `compose`."""
    best: Trial
    """The run with those values. It is the first run, unless another did clearly better."""
    trials: list[Trial] = field(repr=False)
    """Every run, in order."""
    _report: str = field(repr=False)

    @classmethod
    def of(cls, search: Search, cfg: Config, fixed: list[str] | None = None) -> "Found[Config]":
        """`fixed` are the overrides that made `cfg`, but for those that the best values replace."""
        best = search.verdict().best
        overrides = search.space.overrides(best.values)
        lines = [*_table(search, best), "", *_remarks(search), ""]
        lines += ["Overrides:", f"  {shlex.join([*(fixed or ()), *overrides])}"]
        tuned = search.space.applied(cfg, best.values)
        return cls(tuned, overrides, best, search.ended, "\n".join(lines))

    def __str__(self) -> str:
        return self._report


def write_preset(folder: Path, cfg: Any, addresses: list[Address], fixed: list[str]) -> str:
    """Store these parts of `cfg`, and return the arguments that load them."""
    arguments = shlex.join(["--config-dir", str(folder), *fixed, "+tuned=lr_ratios"])
    usage = "".join(f"# {line}\n" for line in arguments.splitlines())
    path = folder / PRESET
    path.parent.mkdir(exist_ok=True)
    values = OmegaConf.to_yaml(excerpt(cfg, addresses))
    path.write_text(f"# @package _global_\n\n{usage}{values}", encoding="utf-8")
    return arguments


def _table(search: Search, best: Trial) -> list[str]:
    rows = [["run", *search.space.start, "score", ""]]
    for trial in search.ended:
        score = trial.status if trial.score is None else f"{trial.score:.5g}"
        values = (shown(trial.values[key]) for key in search.space.start)
        rows.append([str(trial.number), *values, score, "best" if trial is best else ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _remarks(search: Search) -> list[str]:
    (best, noise), first = search.verdict(), search.ended[0]
    luckiest = min(search.eligible, key=search.loss)
    before = first.status if first.score is None else f"scored {first.score:.5g}"
    origin = "the config" if first.values == search.space.start else f"run {first.number}"
    if best is not first:
        lines = [f"Run {best.number} scored {best.score:.5g}, where {origin} {before}."]
    elif first.values == search.space.start:
        lines = [f"The config {before} and stays as it is."]
    else:
        lines = [f"Run {first.number} {before}, and no other did clearly better."]
    lines[0] += f" {'Lower' if search.mode == 'min' else 'Higher'} is better."
    if noise is None:
        lines.append("These are too few runs to tell a gain from noise.")
    elif search.loss(luckiest) < search.loss(best):
        lines.append(
            f"The lead of run {luckiest.number} is within noise: runs with similar values did not "
            f"do as well, and scores scatter by about {noise:.2g}."
        )
    if best is not first and (edges := _at_an_edge(search, best)):
        lines.append(
            f"The best lies at the edge of what was tried for {some(edges, 8)}. "
            "With a larger budget, the search goes on from here."
        )
    lines += _about_the_axes(search, best)
    if failed := [trial for trial in search.ended if trial.error]:
        numbers = ", ".join(str(trial.number) for trial in failed)
        lines.append(
            f"These runs raised an error, and so counted as diverged: {numbers}. The first was: "
            f"{failed[0].error!r}."
        )
    return lines


def _about_the_axes(search: Search, best: Trial) -> list[str]:
    axes, start = search.space.axes, search.space.start
    remarks = {
        "The config lies outside the bounds of {}.": [
            axis.key for axis in axes if not axis.allows(start[axis.key])
        ],
        "The best lies on a bound of {}. Wider bounds may give a better one.": [
            axis.key for axis in axes if amount_of(best.values[axis.key]) in (axis.low, axis.high)
        ],
        "Only whole numbers were tried for {}. To try fractions, write a decimal point.": [
            axis.key for axis in axes if axis.scale == Scale("whole", is_guess=True)
        ],
    }
    return [text.format(some(keys, 8)) for text, keys in remarks.items() if keys]


def _at_an_edge(search: Search, best: Trial) -> list[str]:
    """The keys whose best value is the lowest or highest that was tried, and is not a limit."""
    points, here = search.points(search.placed), search.space.point(best.values)
    at_edge = np.isclose(here, points.min(0)) | np.isclose(here, points.max(0))
    axes = compress(search.space.axes, at_edge)
    return [axis.key for axis in axes if amount_of(best.values[axis.key]) not in axis.limits]
