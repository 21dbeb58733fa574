"""Schedules as pure functions of the step."""

import math
from typing import NamedTuple

from hydra_optim.config.schema import Schedule
from hydra_optim.schedules.span import Span


class Moment(NamedTuple):
    """Where a step falls, once cycles and stages are unrolled. The same for all groups."""

    schedule: Schedule
    """The schedule in force; never of kind `stages`."""
    period: tuple[int, ...]
    """Which cycle and stage this is."""
    warmth: float | None
    """How much of the rise from start to peak is done; None after warm-up."""
    height: float
    """After warm-up: 1 at the peak, 0 at the floor."""
    drop: float
    """The product of the milestones' factors so far."""


def locate(schedule: Schedule, step: float, span: Span) -> Moment:
    """The moment after `step` steps of `span`."""
    warmup = span.steps(schedule.warmup) / schedule.cycles
    ended, cycle = step >= span.length and schedule.kind != "inverse_sqrt", 0
    if schedule.cycles > 1:
        span = span.cycle(schedule.cycles)
        cycle = schedule.cycles - 1 if ended else int(step // span.length)
        step = span.length if ended else step % span.length
    if schedule.stages:
        moment = _locate_in_stages(schedule, step, span)
        return moment._replace(period=(cycle, *moment.period))

    milestones = (round(span.steps(milestone)) for milestone in schedule.milestones or ())
    reached = sum(min(step, span.length) >= milestone for milestone in milestones)
    drop = (schedule.gamma or 0.1) ** reached
    if step < warmup and not ended:
        warmth = step / warmup if schedule.warmup_method == "linear" else 0.0
        return Moment(schedule, (cycle,), warmth, 1.0, drop)
    done = math.inf if ended else step - warmup
    return Moment(schedule, (cycle,), None, _height(schedule, done, warmup, span), drop)


def _locate_in_stages(schedule: Schedule, step: float, span: Span) -> Moment:
    assert schedule.stages
    for index, stage in enumerate(schedule.stages):
        steps = span.steps(stage.steps)
        if step < steps or index == len(schedule.stages) - 1:
            break
        step = round(step - steps, 9)
    moment = locate(stage.schedule, step, span.part(steps))
    return moment._replace(period=(index, *moment.period))


def _height(schedule: Schedule, done: float, warmup: float, span: Span) -> float:
    """`done` counts the steps since warm-up."""
    decay = span.length - warmup + span.steps(schedule.extend)
    progress = done / decay if done < decay else 1.0
    match schedule.kind:
        case "linear":
            return 1 - progress
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "poly":
            return float((1 - progress) ** (schedule.power or 1.0))
        case "wsd":
            cooldown = span.steps(schedule.cooldown or 0)
            return min(1.0, (1 - progress) * decay / cooldown) if cooldown > 0 else 1 - progress
        case "inverse_sqrt":  # Vaswani et al. 2017, eq. 3; the last default is transformers'
            timescale = span.steps(schedule.timescale or 0) or warmup or 10_000
            return math.sqrt(timescale / (timescale + done))
    return 1.0


def value(moment: Moment, peak: float, multiplier: float = 1.0, drop: float = 1.0) -> float:
    """A group's value. `peak` includes the rules' `multiplier`; `drop` is a plateau's so far."""
    schedule = moment.schedule
    if schedule.min_lr is None:
        floor = (schedule.end_ratio or 0.0) * peak
    else:
        if schedule.mult_above_min:
            base = peak / multiplier if multiplier else math.inf
            peak += min(schedule.min_lr, base) * (1 - multiplier)
        floor = min(schedule.min_lr, peak)
    drop *= moment.drop
    if moment.warmth is not None:
        start = floor if schedule.start_ratio is None else schedule.start_ratio * peak
        return (start + (peak - start) * moment.warmth) * drop
    if moment.height == 1:
        # A floor above the peak, as a rising weight decay has, is a ceiling.
        return min(peak * drop, floor) if floor > peak else max(peak * drop, floor)
    return floor + (peak - floor) * moment.height
