"""A stretch of a run, against which durations are measured."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.schema import WHOLE_RUN, Duration, Schedule, Stage


class Span(NamedTuple):
    """The whole run, or one group's, cycle's or stage's part of it."""

    length: float
    """Its length in steps, which is infinite if the run has no set length."""
    steps_per_epoch: float | None = None
    earlier: tuple[tuple[float, float], ...] = ()
    """The step and the epoch at each change of batch size that is known."""

    @property
    def endless(self) -> bool:
        return self.length == math.inf

    def steps(self, duration: Duration) -> float:
        """A parsed duration, in steps from the start: whole steps, a share, or text for epochs."""
        if duration == WHOLE_RUN:
            return self.length
        if isinstance(duration, str):
            return self._step_of(float(duration.split()[0]))
        if isinstance(duration, int) or not duration:
            return duration
        # Rounding removes binary noise: 0.07 * 100 is a little over 7.
        return round(duration * self.length, 9)

    def last_steps(self, duration: Duration) -> float:
        """As `steps`, for a duration that is counted from the end."""
        return Span(self.length, self.steps_per_epoch).steps(duration)

    def times_passed(self, step: float, every: Duration) -> int:
        """How many whole durations have passed at `step`."""
        if isinstance(every, str) and every != WHOLE_RUN:
            return math.floor(round(self._epoch_of(step) / float(every.split()[0]), 9))
        return math.floor(round(step / self.steps(every), 9))

    def round_down(self, step: float, every: Duration) -> float:
        if isinstance(every, str) and every != WHOLE_RUN:
            return self._step_of(self.times_passed(step, every) * float(every.split()[0]))
        return round(self.times_passed(step, every) * self.steps(every), 9)

    def having_made(self, step: int, epochs: float) -> "Span":
        """The span, corrected so that `step` steps make `epochs` epochs."""
        if self.steps_per_epoch is None or abs(self._step_of(epochs) - step) < 1:
            return self
        before = (mark for mark in self.earlier if mark[0] < step and mark[1] < epochs)
        after = (mark for mark in self.earlier if mark[0] > step and mark[1] > epochs)
        return self._replace(earlier=(*before, (step, epochs), *after))

    def _step_of(self, epoch: float) -> float:
        assert self.steps_per_epoch is not None
        marks = [(epochs, steps) for steps, epochs in self.earlier]
        return round(_along(marks, epoch, self.steps_per_epoch), 9)

    def _epoch_of(self, step: float) -> float:
        assert self.steps_per_epoch is not None
        return _along(self.earlier, step, 1 / self.steps_per_epoch)

    def measure(self, duration: Duration, key: str) -> float:
        """As `steps`, with an error that names `key` if the span does not know enough."""
        is_share = duration == WHOLE_RUN or isinstance(duration, float)
        if isinstance(duration, str) and not is_share and self.steps_per_epoch is None:
            fix = "give build_scheduler the steps_per_epoch, or write this in steps."
            raise mistake(key, duration, fix)
        if is_share and duration:
            self.require_length(key, duration, "write this in steps or epochs")
        return self.steps(duration)

    def require_length(self, key: str, value: object, otherwise: str) -> None:
        if self.endless:
            fix = f"needs the run's length. Give build_scheduler total_steps, or {otherwise}."
            raise mistake(key, value, fix)

    def part(self, length: float, start: float = 0) -> "Span":
        later = (mark for mark in self.earlier if mark[0] > start and self.steps_per_epoch)
        earlier = tuple((step - start, epoch - self._epoch_of(start)) for step, epoch in later)
        return Span(length, self.steps_per_epoch, earlier)

    def cycle(self, cycles: int) -> "Span":
        if cycles == 1:
            return self
        return Span(max(1, math.ceil(self.length / cycles)), self.steps_per_epoch)

    def stages(self, stages: Sequence[Stage]) -> Iterator[tuple[Schedule, float, "Span"]]:
        """Each stage's schedule, with its first step and its span."""
        start: float = 0
        for stage in stages:
            counted_in = self.part(self.length, start)
            steps = self.length - start if stage.steps is None else counted_in.steps(stage.steps)
            yield stage.schedule, start, self.part(steps, start)
            start = round(start + steps, 9)


def _along(points: Sequence[tuple[float, float]], x: float, last_slope: float) -> float:
    """The height at `x` of a line that goes from the origin through `points`, and then on."""
    last_x = last_y = 0.0
    for next_x, next_y in points:
        if x < next_x:
            return last_y + (x - last_x) * (next_y - last_y) / (next_x - last_x)
        last_x, last_y = next_x, next_y
    return last_y + (x - last_x) * last_slope


def read_span(total_steps: float | None, steps_per_epoch: float | None) -> Span:
    """A whole run, from the numbers that a user or a trainer gave."""
    unknown = (None, -1, math.inf)  # trainers give the last two for a run or a loader with no end
    length, epoch = math.inf, None
    if total_steps not in unknown:
        if not (length := number(total_steps, "total_steps", {"min": 1})).is_integer():
            raise mistake("total_steps", total_steps, "expected a whole number of optimizer steps.")
        length = int(length)
    if steps_per_epoch not in unknown:
        epoch = number(steps_per_epoch, "steps_per_epoch", {"above": 0})
    return Span(length, epoch)
