"""Schedules as pure functions of the step."""

import math
from typing import NamedTuple

from hydra_optim.config.schema import WARMUP_RAMPS, Schedule
from hydra_optim.schedules import curves
from hydra_optim.schedules.span import Span


class Position(NamedTuple):
    """Where a step falls, once cycles and stages are unrolled. The same for all groups."""

    schedule: Schedule
    """The schedule in force; never of kind `stages`."""
    period: tuple[int, ...]
    """Which cycle and stage this is."""
    warmup_done: float | None
    """How much of the rise from start to peak is done; None after warm-up."""
    height: float
    """1 at the peak, 0 at the floor. A warm-up rises to it."""
    drop: float
    """The product of the milestones' factors so far."""


def locate(schedule: Schedule, step: float, span: Span) -> Position:
    """The position after `step` steps of `span`."""
    step += schedule.count_from
    warmup = span.steps(schedule.warmup) / schedule.cycles
    ended, cycle = step >= span.length and schedule.kind != "inverse_sqrt", 0
    exact = step
    if schedule.every is not None and not ended:
        step = span.round_down(step, schedule.every)
    if schedule.cycles > 1:
        span = span.cycle(schedule.cycles)
        cycle = schedule.cycles - 1 if ended else int(step // span.length)
        exact -= cycle * span.length
        step = span.length if ended else step % span.length
    if schedule.stages:
        position = _locate_in_stages(schedule, step, span)
        return position._replace(period=(cycle, *position.period))

    milestones = (round(span.steps(milestone)) for milestone in schedule.milestones or ())
    reached = sum(min(step, span.length) >= milestone for milestone in milestones)
    if schedule.drop_every:
        reached = span.times_passed(min(step, span.length), schedule.drop_every)
    drop = (schedule.gamma or 0.1) ** reached
    follows = schedule.warmup_method == "follow"
    warmup_done = None if ended else _warmup_done(schedule, exact if follows else step, warmup)
    if schedule.kind == "curve":
        height = curves.value_at(schedule, step, span)
    elif warmup_done is None or follows:
        height = _height(schedule, math.inf if ended else step, warmup, span)
    else:
        height = 1.0
    return Position(schedule, (cycle,), warmup_done, height, drop)


def _locate_in_stages(schedule: Schedule, step: float, span: Span) -> Position:
    begun = [stage for stage in span.stages(schedule.stages or ()) if stage[1] <= step]
    inner, start, part = begun[-1]
    position = locate(inner, round(step - start, 9), part)
    return position._replace(period=(len(begun) - 1, *position.period))


def _warmup_done(schedule: Schedule, step: float, warmup: float) -> float | None:
    if step >= warmup:
        return None
    if schedule.warmup_method == "constant":
        return 0.0
    ahead, longer = WARMUP_RAMPS[schedule.warmup_ramp]
    return (step + ahead) / (warmup + longer) if step + ahead < warmup + longer else 1.0


def _height(schedule: Schedule, step: float, warmup: float, span: Span) -> float:
    start = 0 if schedule.decay_from_start else warmup
    done, decay = max(0, step - start), span.length - start + span.last_steps(schedule.extend)
    progress = done / decay if done < decay else 1.0
    match schedule.kind:
        case "linear":
            return 1 - progress
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "poly":
            return float((1 - progress) ** (schedule.power or 1.0))
        case "wsd":
            cooldown = span.last_steps(schedule.cooldown or 0)
            left = min(1.0, (1 - progress) * decay / cooldown) if cooldown > 0 else 1 - progress
            return _cooling(schedule.cooldown_shape, left)
        case "inverse_sqrt":  # Vaswani et al. 2017, eq. 3; the last default is transformers'
            timescale = span.steps(schedule.timescale or 0) or warmup or 10_000
            if schedule.decay_from_start:
                return math.sqrt(timescale / max(timescale, done))
            return math.sqrt(timescale / (timescale + done))
    return 1.0


def _cooling(shape: str, left: float) -> float:
    """`left` is the share of the cooldown that is still to come."""
    if shape == "cosine":
        return (1 - math.cos(math.pi * left)) / 2
    return 1 - math.sqrt(1 - left) if shape == "one_minus_sqrt" else left


def value(position: Position, peak: float, multiplier: float = 1.0, drop: float = 1.0) -> float:
    """A group's value. `peak` includes the rules' `multiplier`; `drop` is a plateau's so far."""
    schedule = position.schedule
    if schedule.min_lr is None:
        floor = (schedule.end_ratio or 0.0) * peak
    else:
        if schedule.mult_above_min:
            base = peak / multiplier if multiplier else math.inf
            peak += min(schedule.min_lr, base) * (1 - multiplier)
        floor = min(schedule.min_lr, peak)
    drop *= position.drop
    if position.warmup_done is not None:
        start = floor if schedule.start_ratio is None else schedule.start_ratio * peak
        goal = peak if position.height == 1 else floor + (peak - floor) * position.height
        return (start + (goal - start) * position.warmup_done) * drop
    if position.height == 1:
        # A floor above the peak, as a rising weight decay has, is a ceiling.
        return min(peak * drop, floor) if floor > peak else max(peak * drop, floor)
    return floor + (peak - floor) * position.height


def peak_for(position: Position, lr: float, drop: float) -> float | None:
    """The peak at which a group has this lr now. None if the schedule has no such peak."""
    if math.isclose(value(position, lr, drop=drop), lr):
        return lr
    # Far above any floor, the value is a straight line in the peak.
    far = 1e9 * lr
    slope = (value(position, 2 * far, drop=drop) - value(position, far, drop=drop)) / far
    if slope < 1e-9:
        return None
    peak = lr / slope
    return peak - (value(position, peak, drop=drop) - lr) / slope
