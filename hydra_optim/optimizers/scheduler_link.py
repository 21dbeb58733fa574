"""An optimizer's way back to our scheduler, which a load and `replan` must bring up to date."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hydra_optim.config.schema import OptimConfig
from hydra_optim.optimizers.groups import SCHEDULED_STEP, Group
from hydra_optim.planning.planned import Planned


class ScheduleProgress(Protocol):
    """What the checks need to know of the run's schedules."""

    step: int
    own_clock: bool

    @property
    def metric_modes(self) -> set[str]: ...
    def moving_keys(self) -> list[str]: ...
    def counts_steps(self) -> bool: ...
    def may_rest(self) -> bool: ...
    def overdue(self, step: int) -> str | None: ...
    def lost_by_stopping(self, rested: int) -> list[str]: ...


class Scheduling(Protocol):
    """Our scheduler, which lives in a later package."""

    @property
    def group_schedules(self) -> ScheduleProgress: ...
    def restore(self) -> None: ...
    def lrs_at(self, step: int) -> list[list[float | None]]: ...
    def follow(self, config: OptimConfig) -> None: ...


class Edit(NamedTuple):
    """A value in a group that is not the one that our scheduler left there."""

    group: Group
    key: str
    value: Any


class SchedulerLink:
    """Knows which values the scheduler left in the groups, and so when another has taken over."""

    def __init__(self) -> None:
        self._scheduler: weakref.ref[Scheduling] | None = None
        self._groups: list[Group] = []
        self._left: dict[str, list[Any]] = {}
        self._left_at: int | None = None
        self.rested = 0
        """The optimizer's steps since the scheduler's last."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts empty. If the scheduler was copied too, its next step links it again.
        return SchedulerLink, ()

    @property
    def scheduler(self) -> Scheduling | None:
        return None if self._scheduler is None else self._scheduler()

    @property
    def had_scheduler(self) -> bool:
        """Whether a scheduler was ever built, even if the user has since dropped it."""
        return self._scheduler is not None

    @property
    def is_handed_over(self) -> bool:
        return is_handed_over(self._groups)

    def scheduler_built(self, scheduler: Scheduling, groups: list[Group]) -> None:
        self._scheduler, self.rested = weakref.ref(scheduler), 0
        if not self._left and SCHEDULED_STEP not in groups[0]:
            self._groups = [group for group in groups if Planned.of(group)]
            plans = [Planned.of(group) for group in self._groups]
            self._left = {key: [getattr(p, key) for p in plans] for key in ("lr", "weight_decay")}

    def scheduler_stepped(self, scheduler: Scheduling) -> None:
        self._scheduler, self.rested = weakref.ref(scheduler), 0

    def optimizer_stepped(self) -> None:
        """Mark the groups if someone else now sets the lr, so that a resume keeps their lr."""
        if self.rested and self.had_scheduler and any(edit.key == "lr" for edit in self.edits()):
            for group in self._groups:
                group[SCHEDULED_STEP] = None
        self.rested += 1

    def loaded(self, groups: list[Group]) -> None:
        self.rested = 0
        self.remember(groups, ("lr", "weight_decay", "momentum", "betas"))
        if scheduler := self.scheduler:
            scheduler.restore()  # the load may have brought values from another step or config

    def replanned(self, config: OptimConfig) -> None:
        """Make the scheduler follow a new config. After a ConfigError, nothing has changed."""
        if scheduler := self.scheduler:
            scheduler.follow(config)
        else:
            self.forget()

    def remember(self, groups: list[Group], keys: Sequence[str]) -> None:
        # Keep the dicts themselves. A load puts new dicts in their place, and so does not count as
        # an edit.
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
                    if theirs != ours and not loaded and differ(ours, group.get(key)):
                        found.append(Edit(group, key, _plain(group.get(key))))
        return found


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


def differ(first: Any, second: Any) -> bool:
    if isinstance(first, _Written):
        return bool(first != _stamp(second))
    if isinstance(first, tuple) and isinstance(second, tuple | list):
        return any(map(differ, first, second))
    if first is None or second is None:
        return first is not second
    return not math.isclose(first, second, rel_tol=1e-6)  # one may have passed through fp32
