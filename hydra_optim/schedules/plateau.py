"""Drops on a plateau, by the rule of torch's `ReduceLROnPlateau` at its defaults."""

import math
from dataclasses import dataclass

from hydra_optim.config.schema import Schedule

_THRESHOLD = 1e-4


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
        if self.bad_metrics > (10 if schedule.patience is None else schedule.patience):
            self.drop *= schedule.gamma or 0.1
            self.bad_metrics = 0
