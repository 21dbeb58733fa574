"""The scheduler that `build_scheduler` returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import OptimConfig, Schedule
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.checks.schedule import FEED_PLATEAU, ScheduleWatch
from hydra_optim.optimizers.scheduler_link import is_handed_over
from hydra_optim.schedules.group_schedules import CONSTANT, GroupSchedules
from hydra_optim.schedules.span import Span
from hydra_optim.schedules.torch_schedules import TorchSchedules

FORMAT = 1


class Scheduler(LRScheduler):
    """Sets each group's lr, weight decay and `frozen` flag from the number of steps done.

    Its state is that number and the metrics seen, so a load gives the right values whether it
    comes before or after the optimizer's, and under a changed config.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | dict[str, Any] | None,
        decay_schedule: Schedule | None,
        run: Span,
    ) -> None:
        # LRScheduler.__init__ would take peaks from the groups, where a load may have lowered them.
        self.optimizer = optimizer
        self._step_count = 1  # accelerate counts in this
        self._schedules = schedule, decay_schedule
        self.group_schedules = schedules_for(optimizer, *self._schedules, run)
        self._warned = list(self.group_schedules.warnings())
        for warning in self._warned:
            warn(warning)
        self._loop = loop_of(optimizer)
        self._loop.scheduler_built(self, optimizer.param_groups)
        self.restore()

    @property
    def _watch(self) -> ScheduleWatch:
        return self._loop.checks.schedule

    @property
    def last_epoch(self) -> int:
        """The number of steps done, under torch's name for it."""
        return self.group_schedules.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self.group_schedules.step = step

    @property
    def metric_modes(self) -> set[str]:
        """The `mode` of every plateau in play."""
        return self.group_schedules.metric_modes

    @property
    def needs_metric(self) -> bool:
        return bool(self.metric_modes)

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return self.group_schedules.peaks

    def step(self, metric: float | Tensor | None = None) -> None:
        """Advance by one step; or, given a metric, tell it to plateau and do not advance."""
        if metric is None:
            self.group_schedules.advance()
            self._loop.scheduler_stepped(self)
            over = self.last_epoch == self.group_schedules.run.length + 1
            if over and self.needs_metric and not self.group_schedules.metrics:
                self._watch.warn_once(f"The plateau schedule was given no metric. {FEED_PLATEAU}")
        elif self.needs_metric:
            self.group_schedules.observe(float(metric))
        else:
            raise mistake(
                "scheduler.step(metric)",
                metric,
                "only a plateau schedule takes a metric. Call step() with no argument.",
            )
        self._apply()

    def get_lr(self) -> list[Any]:
        return self.get_last_lr()

    def get_last_lr(self) -> list[Any]:
        lrs = (group["lr"] for group in self.optimizer.param_groups)
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in lrs]

    def state_dict(self) -> dict[str, Any]:
        metrics = list(self.group_schedules.metrics)
        return {"format": FORMAT, "last_epoch": self.last_epoch, "metrics": metrics}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("format", FORMAT) > FORMAT:
            raise ConfigError(
                f"This scheduler state has format {state_dict['format']}. Upgrade hydra_optim."
            )
        if not isinstance(steps := state_dict.get("last_epoch"), int):
            raise ConfigError("This is not a scheduler's state dict: it has no last_epoch.")
        metrics = [(int(step), float(metric)) for step, metric in state_dict.get("metrics", ())]
        self.group_schedules.replay(steps, metrics)
        self.restore()

    def restore(self) -> None:
        """Set this step's values after a load, unless another scheduler had taken over."""
        if not is_handed_over(self.optimizer.param_groups):
            self._apply()

    def follow(self, config: OptimConfig) -> None:
        """Go on from this step with the optimizer's new groups. An error changes nothing."""
        schedules = config.schedule, config.weight_decay_schedule
        if config.schedule is None:
            schedules = self._schedules[0], config.weight_decay_schedule or self._schedules[1]
        group_schedules = schedules_for(self.optimizer, *schedules, self.group_schedules.run)
        group_schedules.replay(self.group_schedules.step, self.group_schedules.metrics)
        for warning in group_schedules.warnings():
            if warning not in self._warned:
                self._warned.append(warning)
                warn(warning)
        self._schedules, self.group_schedules = schedules, group_schedules
        self._loop.link.forget()
        self._apply()

    def _apply(self) -> None:
        link = self._loop.link
        edits = link.edits()
        self.group_schedules.apply()
        link.remember(self.optimizer.param_groups, self.group_schedules.keys)
        if edits:
            self._watch.report_overwritten(edits)


def schedules_for(
    optimizer: Optimizer,
    schedule: Schedule | dict[str, Any] | None,
    decay_schedule: Schedule | None,
    run: Span,
) -> GroupSchedules:
    if isinstance(schedule, dict):
        return TorchSchedules(optimizer, schedule, decay_schedule, run)
    return GroupSchedules(optimizer, schedule or CONSTANT, decay_schedule, run)
