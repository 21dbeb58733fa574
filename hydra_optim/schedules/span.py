"""A stretch of a run, against which durations are measured."""

import math
from typing import NamedTuple

from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import Duration


class Span(NamedTuple):
    """The whole run, or one group's, cycle's or stage's part of it."""

    length: float
    """In steps; infinite if the run has no set length."""
    steps_per_epoch: float | None = None

    @property
    def endless(self) -> bool:
        return self.length == math.inf

    def steps(self, duration: Duration) -> float:
        """A parsed duration in steps. An int counts steps, a float is a share, text is epochs."""
        if isinstance(duration, str):
            assert self.steps_per_epoch is not None
            return round(float(duration.split()[0]) * self.steps_per_epoch, 9)
        if isinstance(duration, int) or not duration:
            return duration
        # Rounding removes binary noise: 0.07 * 100 is a little over 7.
        return round(duration * self.length, 9)

    def measure(self, duration: Duration, key: str) -> float:
        """As `steps`, with an error that names `key` if the span does not know enough."""
        if isinstance(duration, str) and self.steps_per_epoch is None:
            fix = "give build_scheduler the steps_per_epoch, or write this in steps."
            raise mistake(key, duration, fix)
        if isinstance(duration, float) and duration:
            self.require_length(key, duration, "write this in steps or epochs")
        return self.steps(duration)

    def require_length(self, key: str, value: object, otherwise: str) -> None:
        if self.endless:
            fix = f"needs the run's length. Give build_scheduler total_steps, or {otherwise}."
            raise mistake(key, value, fix)

    def part(self, length: float) -> "Span":
        return Span(length, self.steps_per_epoch)

    def cycle(self, cycles: int) -> "Span":
        return self.part(max(1, math.ceil(self.length / cycles))) if cycles > 1 else self
