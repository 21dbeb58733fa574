"""A run's length and its intervals, in optimizer steps."""

import math
from fractions import Fraction

from hydra_optim.config.schema import Duration
from hydra_optim.training.settings import TrainerSettings


class Timetable:
    """In fractions, since an epoch need not end with a step, and floats would miss some ends."""

    def __init__(self, settings: TrainerSettings, train_examples: int) -> None:
        self.epoch = Fraction(train_examples, settings.examples_per_step)
        self.steps = settings.max_steps
        if settings.epochs and not settings.only_scores:
            self.steps = math.ceil(Fraction(str(settings.epochs)) * self.epoch)

    def count(self, interval: Duration | None, step: int) -> int:
        """How many of these intervals have ended by this step."""
        if not (interval and step):
            return 0
        amount = Fraction(str(interval).split()[0])
        unit = {str: self.epoch, float: Fraction(self.steps), int: Fraction(1)}[type(interval)]
        return step // max(amount * unit, Fraction(1))

    def ends(self, interval: Duration | None, step: int) -> bool:
        return self.count(interval, step) > self.count(interval, step - 1)

    def is_due(self, interval: Duration | None, step: int) -> bool:
        return step == self.steps or self.ends(interval, step)
