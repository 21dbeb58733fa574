"""The scheduler that `build_scheduler` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schedule_validation import RunSchedules
from hydra_optim.config.schema import OptimConfig
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.checks.schedule import FEED_PLATEAU, ScheduleWatch
from hydra_optim.optimizers.scheduler_link import is_handed_over
from hydra_optim.schedules.added_groups import AddedGroups
from hydra_optim.schedules.group_schedules import GroupSchedules
from hydra_optim.schedules.span import Span, read_span
from hydra_optim.schedules.torch_schedules import TorchSchedules
from hydra_optim.schedules.tracks import LR

FORMAT = 1


class Scheduler(LRScheduler):
    """Sets each group's lr, its other scheduled values and its `frozen` flag from the step.

    Its state is that number and the metrics seen, so a load gives the right values whether it
    comes before or after the optimizer's, and under a changed config.
    """

    group_schedules: GroupSchedules

    def __init__(self, optimizer: Optimizer, schedules: RunSchedules, run: Span) -> None:
        # LRScheduler.__init__ would take peaks from the groups, where a load may have lowered them.
        self.optimizer = optimizer
        self._step_count = 1  # accelerate counts in this
        self._warned: list[str] = []
        self._added = AddedGroups()
        self._take_up(schedules, schedules_for(optimizer, schedules, run))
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
    def own_clock(self) -> bool:
        """Whether the user's loop steps it when it likes, and a trainer must leave it alone."""
        return self.group_schedules.own_clock

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return self.group_schedules.peaks

    def step(self, metric: float | Tensor | None = None) -> None:
        """Advance by one step; or, given a metric, tell it to plateau and do not advance."""
        schedules = self.group_schedules
        self._added.take_in(schedules)
        if metric is None:
            schedules.advance()
            self._loop.scheduler_stepped(self)
            over = self.last_epoch == schedules.run.length + 1
            if over and self.needs_metric and not schedules.metrics:
                self._watch.warn_once(f"The plateau schedule was given no metric. {FEED_PLATEAU}")
        elif self.needs_metric:
            schedules.observe(float(metric))
        else:
            raise mistake(
                "scheduler.step(metric)",
                metric,
                "only a plateau schedule takes a metric. Call step() with no argument.",
            )
        self._apply()
        self._added.watch(schedules)

    def get_lr(self) -> list[Any]:
        return self.get_last_lr()

    def get_last_lr(self) -> list[Any]:
        lrs = (group["lr"] for group in self.optimizer.param_groups)
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in lrs]

    def state_dict(self) -> dict[str, Any]:
        metrics = list(self.group_schedules.metrics)
        state = {"format": FORMAT, "last_epoch": self.last_epoch, "metrics": metrics}
        earlier = list(self.group_schedules.run.earlier)
        return state | {"batch_changes": earlier} if earlier else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("format", FORMAT) > FORMAT:
            raise ConfigError(
                f"This scheduler state has format {state_dict['format']}. Upgrade hydra_optim."
            )
        if not isinstance(steps := state_dict.get("last_epoch"), int):
            raise ConfigError("This is not a scheduler's state dict: it has no last_epoch.")
        metrics = [(int(step), float(metric)) for step, metric in state_dict.get("metrics", ())]
        earlier = tuple((step, epoch) for step, epoch in state_dict.get("batch_changes", ()))
        run = self.group_schedules.run._replace(earlier=earlier)
        self.group_schedules = self._replayed(self._schedules, steps, metrics, run)
        self.restore()

    def restore(self) -> None:
        """Set this step's values after a load or a new group, unless another has taken over."""
        if not is_handed_over(self.optimizer.param_groups):
            self._added.take_in(self.group_schedules)
            self._apply()

    def follow(self, config: OptimConfig) -> None:
        """Go on from this step with the optimizer's new groups. An error changes nothing."""
        schedules, old = RunSchedules.of(config), self._schedules
        if config.schedule is None:  # the scheduler may have been built from a config of its own
            decay, options = (
                schedules.weight_decay or old.weight_decay,
                schedules.options or old.options,
            )
            schedules = schedules._replace(lr=old.lr, weight_decay=decay, options=options)
        self._take_up(schedules, self._replayed(schedules, self.last_epoch))
        self._added = AddedGroups()
        self._loop.link.forget()
        self._apply()

    def set_length(
        self,
        total_steps: float | None,
        steps_per_epoch: float | None,
        epochs_done: float | None = None,
        changes_ahead: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Lay the schedules out for the run as it now is, and keep the step. For the adapters.

        `epochs_done` says how many epochs the steps so far have made. `changes_ahead` has the step
        and the epoch of each coming change of batch size, and `steps_per_epoch` is for after those.
        """
        run, step = read_span(total_steps, steps_per_epoch), self.last_epoch
        past = (mark for mark in self.group_schedules.run.earlier if mark[0] <= step)
        run = run._replace(earlier=(*past, *changes_ahead))
        if epochs_done and step:
            run = run.having_made(step, epochs_done)
        if run != self.group_schedules.run:
            self._take_up(self._schedules, self._replayed(self._schedules, step, run=run))
            self._loop.checks.jumps.length_changed(self.optimizer.param_groups)
            self.restore()

    def lrs_at(self, step: int) -> list[list[float | None]]:
        """The groups' lrs at another step: before that step's metrics, and after each."""
        metrics = self.group_schedules.metrics
        replayed = self._replayed(self._schedules, step, [m for m in metrics if m[0] < step])
        found = [replayed.values()]
        for metric in (metric for when, metric in metrics if when == step):
            replayed.observe(metric)
            found.append(replayed.values())
        return [[values.get(LR) for values in groups] for groups in found]

    def _replayed(
        self,
        schedules: RunSchedules,
        step: int,
        metrics: Sequence[tuple[int, float]] | None = None,
        run: Span | None = None,
    ) -> GroupSchedules:
        """New group schedules, brought to `step`. An error leaves the present ones as they are."""
        old = self.group_schedules
        has_same_plan = schedules is self._schedules
        known = old.known_groups if has_same_plan and isinstance(old, TorchSchedules) else None
        new = schedules_for(self.optimizer, schedules, run or old.run, known)
        new.replay(step, old.metrics if metrics is None else metrics)
        new.values()
        return new

    def _take_up(self, schedules: RunSchedules, group_schedules: GroupSchedules) -> None:
        group_schedules.values()  # a function's first value may be its mistake
        for warning in group_schedules.warnings():
            if warning not in self._warned:
                self._warned.append(warning)
                warn(warning)
        self._schedules, self.group_schedules = schedules, group_schedules

    def _apply(self) -> None:
        link = self._loop.link
        edits = link.edits()
        self.group_schedules.apply()
        link.remember(self.optimizer.param_groups, self.group_schedules.keys)
        if edits:
            self._watch.report_overwritten(edits)


def schedules_for(
    optimizer: Optimizer, schedules: RunSchedules, run: Span, known_groups: int | None = None
) -> GroupSchedules:
    if isinstance(schedules.lr, dict):
        return TorchSchedules(optimizer, schedules, run, known_groups)
    return GroupSchedules(optimizer, schedules, run)
