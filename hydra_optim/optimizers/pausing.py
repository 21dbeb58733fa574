"""Holds still the groups that the scheduler has marked as frozen."""

from typing import Any

from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.placeholders import is_template_step, rewind, snapshot


class TimedFreeze(Attachment):
    """Drops a frozen group's gradients: at lr 0 alone, its moments would still move."""

    def __init__(self) -> None:
        self._before: dict[int, dict[str, Any]] = {}

    def before_update(self) -> None:
        if is_template_step(self.optimizer):
            return
        for index, group in enumerate(self.optimizer.param_groups):
            if group.get("frozen"):
                self._before[index] = snapshot(group)
                for parameter in group["params"]:
                    parameter.grad = None

    def after_step(self) -> None:
        for index, before in self._before.items():
            rewind(self.optimizer.param_groups[index], before)
        self._before = {}
