"""Notices when our scheduler and the training loop work against each other."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import some, warn
from hydra_optim.config.schema import OptimConfig
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.state.format import SCHEDULED_STEP
from hydra_optim.planning.planned import Planned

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


class Progress(Protocol):
    """What the watch needs to know of the run's schedules."""

    step: int

    @property
    def metric_modes(self) -> set[str]: ...
    def may_rest(self) -> bool: ...
    def overdue(self, step: int) -> str | None: ...
    def lost_by_stopping(self, rested: int) -> list[str]: ...


class Scheduling(Protocol):
    """Our scheduler, which lives in a later package."""

    @property
    def group_schedules(self) -> Progress: ...
    def restore(self) -> None: ...
    def follow(self, config: OptimConfig) -> None: ...


class Edit(NamedTuple):
    """A value in a group that is not the one that we left there."""

    group: Group
    key: str
    value: Any


class ScheduleWatch:
    """Counts the steps of both, and knows which values the scheduler left in the groups."""

    def __init__(self) -> None:
        self._scheduler: weakref.ref[Scheduling] | None = None
        self._groups: list[Group] = []
        self._left: dict[str, list[Any]] = {}
        self._left_at: int | None = None
        self._loaded_at: int | None = None
        self._steps = self._scheduler_steps = self._rested = 0
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has a scheduler only if that was copied with it, and then it will report in.
        return ScheduleWatch, ()

    @property
    def scheduler(self) -> Scheduling | None:
        return None if self._scheduler is None else self._scheduler()

    def scheduler_built(self, scheduler: Scheduling, groups: list[Group]) -> None:
        self._scheduler, self._steps = weakref.ref(scheduler), 0
        if not self._left and SCHEDULED_STEP not in groups[0]:
            self._groups = [group for group in groups if Planned.of(group)]
            plans = [Planned.of(group) for group in self._groups]
            self._left = {key: [getattr(p, key) for p in plans] for key in ("lr", "weight_decay")}

    def scheduler_stepped(self, scheduler: Scheduling) -> None:
        self._scheduler = weakref.ref(scheduler)
        self._scheduler_steps += 1
        if self._rested > 1 and is_handed_over(self._groups):
            self._scheduler_steps = self._steps
        elif self._steps - self._scheduler_steps >= _MOST_LAG:
            self._warn_of_drift()
        self._rested = 0

    def loaded(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        self._steps = self._scheduler_steps = 0
        self._loaded_at = groups[0].get(SCHEDULED_STEP)
        self.remember(groups, ("lr", "weight_decay", "momentum", "betas"))
        if scheduler := self.scheduler:
            scheduler.restore()  # the load may have brought values from another step or config

    def before_step(self, optimizer: Optimizer) -> None:
        if self._steps:
            return
        # Its steps before now fast-forwarded it, or went with those that GradScaler skipped.
        early, self._scheduler_steps, self._rested = self._scheduler_steps, 0, 0
        now, then = optimizer.param_groups[0].get(SCHEDULED_STEP), self._loaded_at
        self._loaded_at = None
        if now is not None and then is not None and not -1 <= now - then <= early + 1:
            warn(
                f"The optimizer was saved at step {then} of its schedule, and the scheduler is at "
                f"step {now}. To resume, load the scheduler's state too."
            )

    def after_step(self, optimizer: Optimizer) -> None:
        rested = self._rested
        self._steps += 1
        self._rested += 1
        if self._scheduler is None or (rested and self._has_successor(optimizer)):
            return
        scheduler, lag = self._scheduler(), self._steps - self._scheduler_steps
        # A scheduler runs ahead by the steps that GradScaler skips: a burst at first, then few.
        ahead = -lag > 19 + self._steps / 10
        if ahead or (lag > _MOST_LAG and not (scheduler and scheduler.group_schedules.may_rest())):
            self._warn_of_drift()
        elif scheduler and (
            fault := scheduler.group_schedules.overdue(scheduler.group_schedules.step + rested)
        ):
            self.warn_once(fault)

    def remember(self, groups: list[Group], keys: Sequence[str]) -> None:
        # The very dicts: a load puts new ones in their place, and is then no edit.
        self._groups, self._left_at = list(groups), groups[0].get(SCHEDULED_STEP)
        self._left = {key: _stamps(groups, key) for key in keys}

    def forget(self) -> None:
        self._groups, self._left, self._left_at = [], {}, None

    def edits(self) -> list[Edit]:
        found = []
        for key, left in self._left.items():
            if (now := _stamps(self._groups, key)) != left:
                for group, ours, theirs in zip(self._groups, left, now, strict=True):
                    # An engine that loads into the same dicts brings their step along.
                    loaded = group.get(SCHEDULED_STEP) not in (self._left_at, None)
                    if theirs != ours and not loaded and _differ(ours, group.get(key)):
                        found.append(Edit(group, key, _plain(group.get(key))))
        return found

    def report_overwritten(self, edits: list[Edit]) -> None:
        lost = [edit for edit in edits if _differ(edit.value, edit.group.get(edit.key))]
        if fresh := [edit for edit in lost if edit.key not in self._warned]:
            self._warned |= {edit.key for edit in fresh}
            changes = (f"{key}={value} in group {g.get('name', '?')!r}" for g, key, value in fresh)
            warn(
                f"Something else set {some(changes)}, and the scheduler has overwritten it. To "
                "change a value in mid-run, change the config and call hydra_optim.replan("
                "optimizer, model, cfg). Of two schedulers, step only one at a time."
            )

    def warn_once(self, message: str) -> None:
        """A loop that steps wrongly shows it in several ways, of which the first is enough."""
        if "loop" not in self._warned:
            self._warned.add("loop")
            warn(message)

    def _warn_of_drift(self) -> None:
        plateau = (scheduler := self.scheduler) and scheduler.group_schedules.metric_modes
        self.warn_once(
            f"The optimizer has taken {self._steps} steps and the scheduler "
            f"{self._scheduler_steps}. {FEED_PLATEAU if plateau else _STEP_IT}"
        )

    def _has_successor(self, optimizer: Optimizer) -> bool:
        """Whether the lr is someone else's business, now that our scheduler is not stepped."""
        if is_handed_over(self._groups):
            if self._rested > _MOST_LAG and (scheduler := self.scheduler):
                self._warn_of_unfinished(scheduler.group_schedules)
            return True
        if any(edit.key == "lr" for edit in self.edits()):
            for group in self._groups:
                group[SCHEDULED_STEP] = None
            return True
        # One of torch's may leave the lr alone for an epoch. Most of them could never raise a 0.
        waiting = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        return any("swa_lr" in g or (waiting and g["lr"]) for g in optimizer.param_groups)

    def _warn_of_unfinished(self, course: Progress) -> None:
        if "loop" not in self._warned and (lost := course.lost_by_stopping(self._rested)):
            self.warn_once(
                f"Something else sets the lr, and our scheduler has stayed at step {course.step}, "
                f"so {some(lost)} is not carried out. Remove it from the config, or drop the "
                "other. For a new lr, call hydra_optim.replan(optimizer, model, cfg)."
            )


def is_handed_over(groups: list[Group]) -> bool:
    """Whether another scheduler has taken over. The mark is saved with the groups."""
    return bool(groups) and groups[0].get(SCHEDULED_STEP, 0) is None


class _Written(NamedTuple):
    """Stands for a tensor's value, which on a GPU could not be read without waiting."""

    tensor_id: int
    version: int


def _stamps(groups: list[Group], key: str) -> list[Any]:
    return [value if type(value := group.get(key)) is float else _stamp(value) for group in groups]


def _stamp(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Written(id(value), value._version)
    return tuple(map(_stamp, value)) if isinstance(value, tuple | list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) else value


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, _Written):
        return bool(first != _stamp(second))
    if isinstance(first, tuple) and isinstance(second, tuple | list):
        return any(map(_differ, first, second))
    if first is None or second is None:
        return first is not second
    return not math.isclose(first, second, rel_tol=1e-6)  # one may have passed through fp32
