"""Curves by points or by a function."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.errors import InstantiationException
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config.errors import ConfigError, first_line
from hydra_optim.config.hydra_versions import instantiate
from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.schedule_validation import Limits, check_curve, out_of_order
from hydra_optim.config.schema import GivenFunction, Schedule, Stage
from hydra_optim.schedules.span import Span

Functions = Mapping[str, GivenFunction]

_LOWEST_LIKELY_PEAK = 0.01


@dataclass(frozen=True)
class _CheckedFunction:
    call: Callable[..., Any]
    limits: Limits
    key: str = field(repr=False)

    def __call__(self, step: float, span: Span) -> float:
        try:
            return self._at(step, span)
        except ConfigError:
            # A loop also steps the scheduler after the last step, for which a table has no entry.
            if step < span.length:
                raise
            return self._at(math.ceil(span.length) - 1, span)

    def _at(self, step: float, span: Span) -> float:
        key = f"{self.key} at step {_whole(step)}"
        try:
            value = self.call(_whole(step), None if span.endless else _whole(span.length))
        except Exception as error:
            raise ConfigError(
                f"{key} raised {type(error).__name__}: {first_line(error)}. It is called as "
                "function(step, total_steps), where total_steps is None if the run has no length."
            ) from error
        is_array = getattr(value, "ndim", None) == 0
        return number(value.item() if is_array else value, key, self.limits)


def value_at(curve: Schedule, step: float, span: Span) -> float:
    """The value at `step` of a curve that `with_functions` has prepared."""
    if curve.points is None:
        return float(curve.function(step, span))
    after = bisect.bisect_right(curve.points, step, key=lambda point: span.steps(point[0]))
    if after in (0, len(curve.points)) or curve.between == "step":
        return float(curve.points[max(0, after - 1)][1])
    (left, first), (right, second) = curve.points[after - 1 : after + 1]
    done = (step - span.steps(left)) / (span.steps(right) - span.steps(left))
    if curve.between == "exponential":
        return float(first * (second / first) ** done)
    if curve.between == "cosine":
        done = (1 - math.cos(math.pi * done)) / 2
    return float(first + (second - first) * done)


def check_points_fit(curve: Schedule, span: Span, key: str) -> None:
    """Check the order of the points, which for different units is known only with the run."""
    times = [when for when, _ in curve.points or ()]
    steps = [span.measure(when, f"{key}.points.{index}") for index, when in enumerate(times)]
    for index in range(1, len(steps)):
        if steps[index] < steps[index - 1]:
            run = f": in this run they are steps {steps[index]:g} and {steps[index - 1]:g}"
            raise out_of_order(key, times[index - 1], times[index], run)


def lr_curve_warnings(curve: Schedule, span: Span, key: str) -> Iterator[str]:
    """Points that look as if they were meant in another unit."""
    if not curve.points:
        return
    if (highest := max(share for _, share in curve.points)) <= _LOWEST_LIKELY_PEAK:
        yield (
            f"{key}.points reach only {highest:g}. They are shares of each group's lr, not lrs. "
            "Give the highest lr as optimizer.lr, and write 1 for it in the points."
        )
    elif curve.points[-1] == [1, 0] and span.length > 2:
        yield f"{key}.points bring the lr to 0 after one step. For the whole run, write '100%'."


def with_functions(schedule: Schedule, key: str, limits: Limits, given: Functions) -> Schedule:
    """The schedule with each curve held to `limits`, and each function imported."""
    if schedule.stages:
        stages = [
            Stage(
                stage.steps,
                with_functions(stage.schedule, f"{key}.stages.{i}.schedule", limits, given),
            )
            for i, stage in enumerate(schedule.stages)
        ]
        return dataclasses.replace(schedule, stages=stages)
    if schedule.kind == "curve":
        check_curve(schedule, key, limits)
    if schedule.function is None:
        return schedule
    call = _find(schedule.function, key := f"{key}.function", given)
    return dataclasses.replace(schedule, function=_CheckedFunction(call, limits, key))


def _find(
    function: str | dict[str, Any] | GivenFunction, key: str, given: Functions
) -> Callable[..., Any]:
    if isinstance(function, dict):
        arguments = {name: item for name, item in function.items() if not name.startswith("_")}
        return functools.partial(_find(function["_target_"], key, given), **arguments)
    if not isinstance(function, str):
        return function
    if function.startswith("<"):
        if function not in given:
            fix = (
                "this config does not have the function. Give build_scheduler the same config as "
                "build_optimizer."
            )
            raise mistake(key, function, fix)
        return given[function]
    try:
        found: Callable[..., Any] = instantiate({"_target_": function}, _partial_=True).func
    except (InstantiationException, OmegaConfBaseException) as error:
        cause = first_line(error.__cause__ or error)
        fix = f"cannot be imported ({cause}). Give its dotted path, such as my_module.ramp."
        raise mistake(key, function, fix) from None
    return found


def _whole(steps: float) -> float:
    return int(steps) if steps == int(steps) else steps
