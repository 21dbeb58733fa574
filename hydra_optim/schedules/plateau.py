"""Drops on a plateau, by the rule of torch's `ReduceLROnPlateau` at its defaults."""

import math
from dataclasses import dataclass

from hydra_optim.config.schema import Schedule
from hydra_optim.schedules.span import Span

_THRESHOLD = 1e-4
_PATIENCE = 10


@dataclass
class Plateau:
    best: float | None = None
    bad_metrics: int = 0
    drop: float = 1.0

    def observe(self, metric: float, schedule: Schedule) -> None:
        if schedule.mode == "max":
            improved = metric > (-math.inf if self.best is None else self.best * (1 + _THRESHOLD))
        else:
            improved = metric < (math.inf if self.best is None else self.best * (1 - _THRESHOLD))
        if improved:
            self.best, self.bad_metrics = metric, 0
            return
        self.bad_metrics += 1
        if self.bad_metrics > (_PATIENCE if schedule.patience is None else schedule.patience):
            self.drop *= schedule.gamma or 0.1
            self.bad_metrics = 0


def wait_for_metric(span: Span, patience: int | None) -> float:
    """After how many steps without a metric a loop is taken to give none."""
    epoch = span.steps_per_epoch or 0
    if span.endless:
        return max(1000, 10 * epoch) if epoch else 10_000
    # Metrics further apart than this could never bring a drop. A trial run gets more leeway.
    useful = span.length / ((_PATIENCE if patience is None else patience) + 2)
    return math.ceil(max(epoch, min(span.length / 2, max(1000, useful))))
