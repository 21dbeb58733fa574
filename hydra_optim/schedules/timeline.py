"""A schedule laid over the steps in which a group trains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import DECAYING_KINDS, Schedule
from hydra_optim.schedules import curves, shapes
from hydra_optim.schedules.plateau import Plateau, wait_for_metric
from hydra_optim.schedules.span import Span


@dataclass(eq=False)
class Timeline:
    """One schedule over one span. All groups that follow it share it, so it is evaluated once."""

    key: str = field(repr=False)
    schedule: Schedule
    start: int
    span: Span
    plateaus: dict[str, Plateau] = field(default_factory=dict)
    """A plateau's state for each cycle and stage, since each starts from the peak again."""

    def at(self, step: int) -> tuple[shapes.Position, float]:
        """The position, and the factor by which plateaus have lowered it."""
        position = shapes.locate(self.schedule, max(0, step - self.start), self.span)
        plateau = self.plateaus.get(str(position.period))
        return position, 1.0 if plateau is None else plateau.drop

    def observe(self, metric: float, step: int) -> None:
        position, _ = self.at(step)
        schedule = position.schedule
        if schedule.kind == "plateau" and position.warmup_done is None and step >= self.start:
            self.plateaus.setdefault(str(position.period), Plateau()).observe(metric, schedule)

    def end(self) -> float:
        """The step at which a decay is complete; infinite for shapes that have no end."""
        schedule, length = self.schedule, self.span.length
        if self.span.endless and schedule.stages:
            length = _end_of_stages(schedule, self.span)
            length = math.ceil(length) if length < math.inf else length
        *_, last = with_stages(schedule)
        return self.start + length if last.kind in DECAYING_KINDS else math.inf

    def waits_for_metrics(self) -> Iterator[tuple[float, float]]:
        """For each plateau, the step at which it starts, and how long its first metric may take."""
        return _waits_for_metrics(self.schedule, self.span, self.start)


def _waits_for_metrics(
    schedule: Schedule, span: Span, start: float
) -> Iterator[tuple[float, float]]:
    span = span.cycle(schedule.cycles)
    for inner, first, part in span.stages(schedule.stages or ()):
        yield from _waits_for_metrics(inner, part, start + first)
    if schedule.kind == "plateau":
        warmup = span.steps(schedule.warmup)
        yield start + warmup, wait_for_metric(span.part(span.length - warmup), schedule.patience)


def _end_of_stages(schedule: Schedule, span: Span) -> float:
    *_, (_, start, last) = span.stages(schedule.stages or ())
    return start + last.length


def with_stages(schedule: Schedule) -> Iterator[Schedule]:
    """`schedule`, and those of its stages."""
    yield schedule
    for stage in schedule.stages or ():
        yield from with_stages(stage.schedule)


def check_fits(schedule: Schedule, span: Span, key: str) -> None:
    """Refuse parts that the run cannot measure, or that would be cut short or never start."""
    if schedule.kind in DECAYING_KINDS:
        span.require_length(f"{key}.kind", schedule.kind, "use a kind such as inverse_sqrt")
    if schedule.cycles > 1:
        span.require_length(f"{key}.cycles", schedule.cycles, "list the cycles as stages")
    warmup = span.measure(schedule.warmup, f"{key}.warmup") / schedule.cycles
    span.measure(schedule.every or 0, f"{key}.every")
    span = span.cycle(schedule.cycles)
    curves.check_points_fit(schedule, span, key)
    span.measure(schedule.extend, f"{key}.extend")
    span.measure(schedule.timescale or 0, f"{key}.timescale")
    span.measure(schedule.drop_every or 0, f"{key}.drop_every")
    for milestone in schedule.milestones or ():
        span.measure(milestone, f"{key}.milestones")
    sooner = max(0, -span.last_steps(schedule.extend))
    length = span.length - sooner
    if sooner and length <= warmup:
        fix = f"after a warm-up of {warmup:g}, it leaves none of {span.length:g} steps to decay in."
        raise mistake(f"{key}.extend", schedule.extend, fix)
    span.measure(schedule.cooldown or 0, f"{key}.cooldown")
    if schedule.cooldown and warmup + span.last_steps(schedule.cooldown) > length:
        fix = f"with a warm-up of {warmup:g} it does not fit in {length:g} steps. Shorten one."
        raise mistake(f"{key}.cooldown", schedule.cooldown, fix)
    for index, stage in enumerate(schedule.stages or ()):
        span.measure(stage.steps or 0, f"{key}.stages.{index}.steps")
    stages = list(span.stages(schedule.stages or ()))
    if stages and stages[-1][1] >= length:
        fix = f"the last stage would never start in a run of {length:g} steps. Shorten the stages."
        raise mistake(f"{key}.stages", [max(0, part.length) for *_, part in stages], fix)
    for index, (inner, _, part) in enumerate(stages):
        check_fits(inner, part, f"{key}.stages.{index}.schedule")


def short_run_warnings(schedule: Schedule, span: Span, key: str) -> Iterator[str]:
    """Warnings of settings that the run never reaches. A short trial run must not fail."""
    if span.endless:
        return
    length, cycle = span.length, span.cycle(schedule.cycles)
    if span.steps(schedule.warmup) > length:
        yield (
            f"{key}.warmup={schedule.warmup} is longer than the schedule's {length} steps, so the "
            "peak is never reached."
        )
    if schedule.every and span.steps(schedule.every) > length:
        yield (
            f"{key}.every={schedule.every} is longer than the schedule's {length} steps, so the "
            "value never changes."
        )
    if schedule.cycles > length:
        yield f"{key}.cycles={schedule.cycles} is more than the schedule's {length} steps."
    if schedule.stages and _end_of_stages(schedule, cycle) <= cycle.length - 1:
        yield (
            f"{key}.stages end before the schedule's {cycle.length} steps are over, so their last "
            "value will hold."
        )
    if late := [m for m in schedule.milestones or () if span.steps(m) > length]:
        yield (
            f"{key}.milestones has {late}, beyond the schedule's {length} steps. Plain numbers "
            "count steps, so write epochs as '30 epochs'."
        )
