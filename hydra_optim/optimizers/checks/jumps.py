"""Notices an lr that does not go on from where it was: after a load, `adopt` or a new length."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hydra_optim.optimizers.groups import SCHEDULED_STEP, Group
from hydra_optim.optimizers.scheduler_link import Scheduling, is_handed_over
from hydra_optim.planning.planned import Planned

_TOLERANCE = 0.02


class Earlier(NamedTuple):
    """The lr that some of a group's parameters had."""

    position: int
    lr: float
    schedule: str | None
    """Our schedule that gave this lr, as text. None if the lr was set in another way."""


class JumpWatch:
    """Compares the lrs at the next step, since the loads of a resume may come in any order."""

    def __init__(self) -> None:
        self._earlier: list[Earlier] = []
        self.saved_step: int | None = None
        """The step of our scheduler when the state was saved, if there was a scheduler."""
        self._step: int | None = None
        self._lrs_then: list[float | None] = []

    def expect(
        self,
        groups: list[Group],
        sources: Iterable[tuple[int, Group]],
        steps_taken: Callable[[], int | None],
        new_peaks_are_known: bool,
    ) -> None:
        """Note the lrs from which the next step should go on.

        `sources` pairs the index of a group with each group that its state has come from.

        A load has already warned of a new peak lr, so then only the schedule's share of the peak
        counts.
        """
        self._earlier, self.saved_step, self._lrs_then = [], None, _lrs(groups)
        for index, source in sources:
            lr, step = source.get("lr"), source.get(SCHEDULED_STEP)
            now, then, self.saved_step = _peak(groups[index]), _peak(source), step
            if lr is None or is_handed_over([source]) or step == 0:
                continue
            if new_peaks_are_known and now != then:
                if not (now and then):
                    continue
                lr = lr * now / then
            schedule = None if step is None else _schedule_of(source)
            self._earlier.append(Earlier(index, float(lr), schedule))
        self._step = self.saved_step or (steps_taken() if self._earlier else None)

    def allow(self, position: int) -> None:
        """Do not warn about this group, which has been given another lr on purpose."""
        self._earlier = [each for each in self._earlier if each.position != position]

    def allow_all(self) -> None:
        """Do not warn at all, because the scheduler has been given another step on purpose."""
        self._earlier, self.saved_step = [], None

    def length_changed(self, groups: list[Group]) -> None:
        if not self._earlier:
            self.expect(groups, enumerate(groups), lambda: None, False)

    def jump(self, groups: list[Group], scheduler: Scheduling | None) -> str | None:
        """The warning, if there is cause for one."""
        if not self._earlier or is_handed_over(groups) or len(groups) < len(self._lrs_then):
            return None
        lrs = _lrs(groups)
        if not scheduler and lrs[: len(self._lrs_then)] != self._lrs_then:
            return None  # the loop sets them itself
        moved = [each for each in self._earlier if not _is_near(each, lrs)]
        is_ours = self._earlier[0].schedule is not None
        if scheduler and not is_ours and (behind := self._behind(scheduler, moved, lrs)):
            return behind
        if scheduler and moved:
            # The lr may have been that of the step before, or a metric may have come since.
            step = self._step if is_ours else scheduler.group_schedules.step - 1
            for others in scheduler.lrs_at(max(0, step or 0)):
                moved = [each for each in moved if not _is_near(each, others)]
        if not moved:
            return None
        first, group = moved[0], groups[moved[0].position]
        at = "" if self._step is None else f" at step {self._step}"
        jump = f"The lr of group {group.get('name')!r} jumps{at} {_from_to(first, lrs)}"
        return f"{jump}, {_cause(first, group, scheduler)}"

    def _behind(
        self, scheduler: Scheduling, moved: list[Earlier], lrs: Sequence[float | None]
    ) -> str | None:
        schedules, taken = scheduler.group_schedules, self._step
        if not taken or schedules.own_clock or not schedules.counts_steps():
            return None
        if schedules.step >= 0.9 * taken - 1:
            return None
        jump = f", so the lr jumps {_from_to(moved[0], lrs)}" if moved else ""
        return (
            f"The optimizer's state is from step {taken}, but the scheduler is at step "
            f"{schedules.step}{jump}. This scheduler counts optimizer steps, not epochs. To go on "
            f'from there, call scheduler.load_state_dict({{"last_epoch": {taken}}}).'
        )


def _cause(earlier: Earlier, group: Group, scheduler: Scheduling | None) -> str:
    if earlier.schedule is None:
        has_steps = scheduler and scheduler.group_schedules.counts_steps()
        fix = ' To set the step, call scheduler.load_state_dict({"last_epoch": STEPS}).'
        return (
            "because the config gives another lr at this step than the old run had. Check that "
            "optimizer.lr, the rules and the schedule are those of the old run."
        ) + (fix if has_steps else "")
    if (now := _schedule_of(group)) != earlier.schedule:
        return (
            f"because its schedule was {earlier.schedule} and is now {now}. To avoid the jump, "
            "change only what lies ahead, such as the cooldown of schedule=wsd."
        )
    return (
        "because the length of the run or of an epoch has changed, and the schedule is stretched "
        "to fit it. To avoid the jump, keep the old length, or use a schedule whose past does not "
        "depend on it, such as wsd with its warmup and cooldown in steps."
    )


def _from_to(earlier: Earlier, lrs: Sequence[float | None]) -> str:
    return f"from {earlier.lr:.4g} to {lrs[earlier.position]:.4g}"


def _is_near(earlier: Earlier, lrs: Sequence[float | None]) -> bool:
    lr = lrs[earlier.position]
    return lr is None or math.isclose(lr, earlier.lr, rel_tol=_TOLERANCE, abs_tol=1e-15)


def _lrs(groups: list[Group]) -> list[float | None]:
    return [None if group.get("lr") is None else float(group["lr"]) for group in groups]


def _schedule_of(group: Group) -> str:
    planned = Planned.of(group) or Planned()
    text = json.dumps(planned.schedule) if planned.schedule else planned.run.get("schedule")
    return (text or "constant").replace('"', "")


def _peak(group: Group) -> float | None:
    peak: float | None = group.get("initial_lr", (Planned.of(group) or Planned()).lr)
    return peak
