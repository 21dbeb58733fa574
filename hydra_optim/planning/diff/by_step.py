"""Compares the lr, the weight decay and each numeric option of two runs, step by step."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hydra_optim.config.errors import ConfigError, first_line, some
from hydra_optim.config.schema import CURVE_KEYS
from hydra_optim.planning.diff.intervals import Timing
from hydra_optim.planning.diff.replay import Replay
from hydra_optim.planning.diff.settings import (
    Settings,
    changed_settings,
    has_plateau,
    setting_differences,
)
from hydra_optim.planning.planned import is_number

_IF_PER_EPOCH = " If your loop steps the scheduler once an epoch, give scheduler_interval='epoch'."
_IF_FULL_BATCH = " If an epoch really is one step, give scheduler_interval='step'."


class Side(NamedTuple):
    settings: dict[str, Settings]
    replay: Callable[[Timing], Replay]


@dataclass
class _Pair:
    """One group value on both sides, for the parameters that share a group on both."""

    names: list[str]
    key: str
    index: int | None
    """Its place in a tuple, such as `betas`."""
    groups: tuple[dict[str, Any], dict[str, Any]]
    at_start: tuple[float, float] | None = None
    moves: bool = False
    first: tuple[int, float, float] | None = None
    """The first step at which the two differ, and their values then."""
    count: int = 0
    """In how many steps they differ, or epochs if the caller counts those."""
    last: int = -1

    @property
    def label(self) -> str:
        if self.index is None:
            return self.key
        return f"beta{self.index + 1}" if self.key == "betas" else f"{self.key}[{self.index}]"

    def observe(self, step: int, unit: int) -> None:
        here, there = self.groups[0].get(self.key), self.groups[1].get(self.key)
        if self.index is not None and here and there:
            here, there = here[self.index], there[self.index]
        values = float(here or 0), float(there or 0)
        self.at_start = self.at_start or values
        self.moves = self.moves or values != self.at_start
        if not math.isclose(*values, rel_tol=1e-6, abs_tol=1e-15):
            self.count += step // unit != self.last
            self.last = step // unit
            self.first = self.first or (step, *values)


class _Result(NamedTuple):
    timing: Timing
    pairs: list[_Pair]
    steps: range

    @property
    def distance(self) -> int:
        return sum(pair.count for pair in self.pairs)


def step_differences(mine: Side, theirs: Side, timings: Sequence[Timing]) -> list[str]:
    """A line for each setting that differs, and then for each value that differs in some step."""
    results: list[_Result] = []
    errors = []
    for timing in timings:
        try:
            results.append(_compare(mine, theirs, timing))
        except ConfigError as error:  # another timing may fit the scheduler's length
            errors.append(error)
        if results and not results[-1].distance:
            break
    answers = [result for result in results if not result.timing.is_guess]
    if not answers:
        raise ConfigError(f"{errors[0]}{_IF_PER_EPOCH}") if results else errors[0]
    best = min(answers, key=lambda result: result.distance)
    hint = _IF_FULL_BATCH if best.timing.in_epochs else ""
    if any(result.distance < best.distance for result in results):
        hint = _IF_PER_EPOCH
    settings = {name: copy.copy(values) for name, values in mine.settings.items()}
    others = {name: copy.copy(values) for name, values in theirs.settings.items()}
    # A fixed value that differs is reported once, as a setting. Others are reported by step.
    moving = {(pair.names[0], pair.key) for pair in best.pairs if pair.moves}
    parting = {(pair.names[0], pair.key) for pair in best.pairs if pair.first}
    lines = []
    for pair in best.pairs:
        name, key = which = pair.names[0], pair.key
        is_changed = key in changed_settings(mine.settings[name], theirs.settings[name])
        if key != "lr" and is_changed and which in parting - moving:
            continue
        for name in pair.names:
            settings[name].pop(key, None)
            others[name].pop(key, None)
        lines += [_line(pair, best)] if pair.first else []
    for name in settings.keys() & others.keys():
        for key in ("schedule", *CURVE_KEYS):
            if not has_plateau(settings[name][key], others[name].get(key)):
                del settings[name][key]
    if lines and hint:
        lines[-1] += f".{hint}"
    return setting_differences(settings, others) + lines


def _compare(mine: Side, theirs: Side, timing: Timing) -> _Result:
    here, there = mine.replay(timing), theirs.replay(timing)
    steps = range(there.start, timing.length.total_steps)
    unit = int(timing.length.steps_per_epoch or 1) if timing.in_epochs else 1
    if not steps:
        raise ConfigError(
            f"total_steps={steps.stop // unit}, but the scheduler is at step {steps.start // unit} "
            "and cannot be wound back. Compare with a new optimizer and scheduler."
        )
    members: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, index in here.group_of.items():
        if name in there.group_of:
            members[index, there.group_of[name]].append(name)
    pairs = [
        _Pair(names, key, index, (here.groups[ours], there.groups[old]))
        for (ours, old), names in members.items()
        for key, index in _numbers(mine.settings[names[0]], theirs.settings[names[0]])
        if key in ("lr", "weight_decay") or (key in here.groups[ours] and key in there.groups[old])
    ]
    step = steps.start
    with warnings.catch_warnings(action="ignore"):  # of schedulers that step with no optimizer
        try:
            for step, _ in zip(here.run(steps.start), there.run(steps.start), strict=True):
                for pair in pairs:
                    pair.observe(step, unit)
        except ConfigError:
            raise
        except (ValueError, ArithmeticError, LookupError) as error:
            raise ConfigError(
                f"The scheduler fails after step {step} of {steps.stop} ({first_line(error)}). "
                "Give the total_steps that it was built for."
            ) from error
    return _Result(timing, pairs, steps)


def _numbers(
    mine: Mapping[str, Any], theirs: Mapping[str, Any]
) -> Iterator[tuple[str, int | None]]:
    """The settings that a scheduler could move."""
    yield "lr", None
    for key in (key for key in mine if key in theirs and key != "lr"):
        here, there = mine[key], theirs[key]
        if is_number(here) and is_number(there):
            yield key, None
        elif _are_numbers(here) and _are_numbers(there) and len(here) == len(there):
            yield from ((key, index) for index in range(len(here)))


def _are_numbers(value: object) -> bool:
    return isinstance(value, tuple | list) and all(map(is_number, value))


def _line(pair: _Pair, result: _Result) -> str:
    assert pair.first is not None
    step, here, there = pair.first
    start = f"{some(pair.names, 2)}: {pair.label} {here:.7g} here, {there:.7g} there"
    if not result.timing.in_epochs:
        return f"{start} at step {step}; {pair.count} of {len(result.steps)} steps differ"
    epoch = int(result.timing.length.steps_per_epoch or 1)
    when = "within" if step % epoch else "at the start of"
    advice = " (schedule.every='1 epoch' holds our lr for an epoch)" if step % epoch else ""
    epochs = f"{pair.count} of {len(result.steps) // epoch} epochs differ"
    return f"{start} {when} epoch {step // epoch}; {epochs}{advice}"
