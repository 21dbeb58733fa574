"""Notices when our scheduler and the training loop work against each other."""

from typing import Any

from torch.optim import Optimizer

from hydra_optim.config.errors import some, warn
from hydra_optim.optimizers.checks.jumps import JumpWatch
from hydra_optim.optimizers.groups import SCHEDULED_STEP
from hydra_optim.optimizers.scheduler_link import Edit, SchedulerLink, differ

FEED_PLATEAU = (
    "Call scheduler.step() once after each optimizer step, and scheduler.step(metric) after each "
    "validation. Lightning and the Hugging Face Trainer do both only through our adapters, in "
    "hydra_optim.integrations."
)
_STEP_IT = (
    "Call scheduler.step() once after each optimizer step; "
    "in Lightning, give the scheduler 'interval': 'step'."
)
_MOST_LAG = 3


class ScheduleWatch:
    """Counts the steps of the optimizer and of the scheduler, and warns if they drift apart."""

    def __init__(self, link: SchedulerLink) -> None:
        self._link = link
        self._steps = self._scheduler_steps = self._rested = 0
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ScheduleWatch, (self._link,)

    def scheduler_built(self) -> None:
        self._steps = 0

    def scheduler_stepped(self) -> None:
        self._scheduler_steps += 1
        if self._has_own_clock() or (self._rested > 1 and self._link.is_handed_over):
            self._scheduler_steps = self._steps
        elif self._steps - self._scheduler_steps >= _MOST_LAG:
            self._warn_of_drift()
        self._rested = 0

    def loaded(self) -> None:
        self._steps = self._scheduler_steps = 0

    def before_step(self, optimizer: Optimizer, jumps: JumpWatch) -> None:
        fault = None if self._steps else self._unloaded_scheduler(optimizer, jumps.saved_step)
        if fault := fault or jumps.jump(optimizer.param_groups, self._link.scheduler):
            warn(fault)

    def _unloaded_scheduler(self, optimizer: Optimizer, then: int | None) -> str | None:
        # The scheduler may have been stepped already: to fast-forward it, or in the steps that
        # GradScaler skipped.
        early, self._scheduler_steps, self._rested = self._scheduler_steps, 0, 0
        now = optimizer.param_groups[0].get(SCHEDULED_STEP) if self._link.had_scheduler else None
        if now is None or then is None or -1 <= now - then <= early + 1:
            return None
        return (
            f"The optimizer was saved at step {then} of its schedule, and the scheduler is at "
            f"step {now}. To resume, load the scheduler's state too."
        )

    def after_step(self, optimizer: Optimizer) -> None:
        rested = self._rested
        self._steps += 1
        self._rested += 1
        if not self._link.had_scheduler or (rested and self._has_successor(optimizer)):
            return
        scheduler, lag = self._link.scheduler, self._steps - self._scheduler_steps
        if self._has_own_clock():
            lag = rested = 0
        # A scheduler runs ahead by the steps that GradScaler skips: a burst at first, then few.
        ahead = -lag > 19 + self._steps / 10
        if ahead or (lag > _MOST_LAG and not (scheduler and scheduler.group_schedules.may_rest())):
            self._warn_of_drift()
        elif scheduler:
            schedules = scheduler.group_schedules
            if fault := schedules.overdue(schedules.step + rested):
                self.warn_once(fault)

    def report_overwritten(self, edits: list[Edit]) -> None:
        lost = [edit for edit in edits if differ(edit.value, edit.group.get(edit.key))]
        if fresh := [edit for edit in lost if edit.key not in self._warned]:
            self._warned |= {edit.key for edit in fresh}
            changes = (f"{key}={value} in group {g.get('name', '?')!r}" for g, key, value in fresh)
            warn(
                f"Something else set {some(changes)}, and the scheduler has overwritten it. To "
                "change a value in mid-run, change the config and call "
                "hydra_optim.replan(optimizer, model, cfg), or in Lightning call use_optim again. "
                "If you have two schedulers, step only one at a time."
            )

    def warn_once(self, message: str) -> None:
        """Warn only of the first sign, since a wrong loop usually shows several."""
        if "loop" not in self._warned:
            self._warned.add("loop")
            warn(message)

    def _has_own_clock(self) -> bool:
        scheduler = self._link.scheduler
        return scheduler is not None and scheduler.group_schedules.own_clock

    def _warn_of_drift(self) -> None:
        plateau = (scheduler := self._link.scheduler) and scheduler.group_schedules.metric_modes
        self.warn_once(
            f"The optimizer has taken {self._steps} steps and the scheduler "
            f"{self._scheduler_steps}. {FEED_PLATEAU if plateau else _STEP_IT}"
        )

    def _has_successor(self, optimizer: Optimizer) -> bool:
        """Whether another scheduler has taken over the lr, now that ours is not stepped."""
        if self._link.is_handed_over:
            if self._rested > _MOST_LAG:
                self._warn_of_unfinished()
            return True
        # One of torch's may leave the lr alone for an epoch. Most of them could never raise a 0.
        waiting = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        return any("swa_lr" in g or (waiting and g["lr"]) for g in optimizer.param_groups)

    def _warn_of_unfinished(self) -> None:
        if "loop" in self._warned or (scheduler := self._link.scheduler) is None:
            return
        if lost := scheduler.group_schedules.lost_by_stopping(self._rested):
            self.warn_once(
                "Something else sets the lr, and our scheduler has stayed at step "
                f"{scheduler.group_schedules.step}, so {some(lost)} is not carried out. Remove it "
                "from the config, or stop setting the lr elsewhere. To change the lr in mid-run, "
                "call hydra_optim.replan(optimizer, model, cfg)."
            )
