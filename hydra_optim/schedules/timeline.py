"""A schedule laid over the steps in which a group trains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import Schedule, in_steps
from hydra_optim.schedules import shapes
from hydra_optim.schedules.plateau import Plateau


@dataclass
class Timeline:
    """Shared by all groups that follow one schedule over one span, so it is evaluated once."""

    key: str = field(repr=False)
    schedule: Schedule
    start: int
    length: int
    plateaus: dict[str, Plateau] = field(default_factory=dict)
    """By cycle and stage, as each starts from the peak again."""

    def at(self, step: int) -> tuple[shapes.Moment, float]:
        """The moment, and the factor by which plateaus have lowered it."""
        moment = shapes.locate(self.schedule, max(0, step - self.start), self.length)
        plateau = self.plateaus.get(str(moment.period))
        return moment, 1.0 if plateau is None else plateau.drop

    def observe(self, metric: float, step: int) -> None:
        moment, _ = self.at(step)
        if moment.schedule.kind == "plateau" and moment.warmth is None and step >= self.start:
            self.plateaus.setdefault(str(moment.period), Plateau()).observe(metric, moment.schedule)


def parts(schedule: Schedule) -> Iterator[Schedule]:
    """`schedule`, and those of its stages."""
    yield schedule
    for stage in schedule.stages or ():
        yield from parts(stage.schedule)


def check_fits(schedule: Schedule, length: float, key: str) -> None:
    """Refuse parts that the run cannot hold, which would silently be cut short or never start."""
    warmup = in_steps(schedule.warmup, length) / schedule.cycles
    length = math.ceil(length / schedule.cycles) if schedule.cycles > 1 else length
    if schedule.cooldown and warmup + in_steps(schedule.cooldown, length) > length:
        fix = f"with a warm-up of {warmup:g} it does not fit in {length:g} steps. Shorten one."
        raise mistake(f"{key}.cooldown", schedule.cooldown, fix)
    steps = [in_steps(stage.steps, length) for stage in schedule.stages or ()]
    if steps and sum(steps[:-1]) >= length:
        fix = f"the last stage would never start in a run of {length:g} steps. Shorten the stages."
        raise mistake(f"{key}.stages", steps, fix)
    for index, stage in enumerate(schedule.stages or ()):
        check_fits(stage.schedule, steps[index], f"{key}.stages.{index}.schedule")


def doubts(schedule: Schedule, length: int, key: str) -> Iterator[str]:
    """Settings that a run this short never reaches. No errors, so that a trial run can be short."""
    if in_steps(schedule.warmup, length) > length:
        yield f"{key}.warmup={schedule.warmup} outlasts its {length} steps: no peak is reached."
    if schedule.cycles > length:
        yield f"{key}.cycles={schedule.cycles} is more than its {length} steps."
    cycle = math.ceil(length / schedule.cycles)
    if (
        schedule.stages
        and sum(in_steps(stage.steps, cycle) for stage in schedule.stages) <= cycle - 1
    ):
        yield f"{key}.stages end before its {cycle} steps do; their last value will hold."
    if late := [m for m in schedule.milestones or () if in_steps(m, length) > length]:
        yield f"{key}.milestones has {late}, beyond its {length} steps. They count steps."
