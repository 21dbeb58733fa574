"""Whether the old loop steps a scheduler after every step or once an epoch. torch's do not say."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.schema import OptimConfig, Rule, Schedule, Stage
from hydra_optim.planning.diff.replay import Interval, Length, is_timms

_STEPS_IN_ANY_EPOCH = 23
"""The steps that we assume in an epoch of unknown length. A prime avoids chance agreement."""


class Timing(NamedTuple):
    """One way in which the old loop may run."""

    schedulers: list[tuple[Any, Interval]]
    length: Length
    in_epochs: bool = False
    """The caller counts epochs, and the steps within them are made up."""
    is_guess: bool = False
    """Whether it is only a guess, which can give a hint but not the answer."""


def read_length(total_steps: object, steps_per_epoch: object) -> Length:
    if total_steps is None:
        raise mistake("total_steps", None, "comparing schedules needs the length of the run.")
    steps = int(number(total_steps, "total_steps", {"min": 1}))
    if steps_per_epoch in (None, -1, float("inf")):
        return Length(steps, None)
    return Length(steps, number(steps_per_epoch, "steps_per_epoch", {"above": 0}))


def timings(scheduler: Any, interval: object, length: Length, config: OptimConfig) -> list[Timing]:
    """The ways in which the old loop may step its schedulers, the likeliest first."""
    schedulers = _as_list(scheduler)
    stated: list[Any] = (
        list(interval) if isinstance(interval, list | tuple) else [interval] * len(schedulers)
    )
    if len(stated) != len(schedulers) or any(i not in (None, "step", "epoch") for i in stated):
        fix = "expected 'step' or 'epoch', or a list with one of them for each scheduler."
        raise mistake("scheduler_interval", interval, fix)
    pairs = [(s, i or _own_interval(s)) for s, i in zip(schedulers, stated, strict=True)]

    def timing(unknown: Interval, length: Length, **flags: bool) -> Timing:
        return Timing([(s, i or unknown) for s, i in pairs], length, **flags)

    if length.steps_per_epoch is None and any(i == "epoch" for _, i in pairs):
        if "epoch" in stated or not all(map(is_timms, schedulers)):
            fix = (
                "a scheduler is stepped once an epoch, so give the number of optimizer steps in an "
                "epoch."
            )
            raise mistake("steps_per_epoch", None, fix)
        length = Length(length.total_steps, 1)
    intervals, schedules = {i for _, i in pairs}, [config.schedule, *config.group.values()]
    if not pairs or length.steps_per_epoch is None or _uses("own_clock", schedules):
        return [timing("step", length)]
    if length.steps_per_epoch == 1 and "step" not in intervals:
        length = Length(length.total_steps * _STEPS_IN_ANY_EPOCH, _STEPS_IN_ANY_EPOCH)
        return [timing("epoch", length, in_epochs=True)]
    if None not in intervals:
        return [timing("step", length)]
    is_held = _uses("every", schedules)
    return [timing("step", length), timing("epoch", length, is_guess=not is_held)]


def _as_list(scheduler: Any) -> list[Any]:
    """The schedulers as a flat list. mmengine has a list for each optimizer's name."""
    if isinstance(scheduler, Mapping):
        scheduler = list(scheduler.values())
    if isinstance(scheduler, list | tuple):
        return [each for item in scheduler for each in _as_list(item)]
    return [] if scheduler is None else [scheduler]


def _own_interval(scheduler: Any) -> Interval | None:
    if hasattr(scheduler, "group_schedules"):  # ours
        return "step"
    by_epoch = getattr(scheduler, "t_in_epochs" if is_timms(scheduler) else "by_epoch", None)
    return None if by_epoch is None else "epoch" if by_epoch else "step"


def _uses(key: str, node: object) -> bool:
    """Whether a schedule sets this key. It may be a stage, a rule's, or one with a `_target_`."""
    if isinstance(node, Rule | Schedule | Stage):
        node = vars(node)
    if isinstance(node, dict):
        return bool(node.get(key)) or _uses(key, [node.get("schedule"), node.get("stages")])
    return isinstance(node, list) and any(_uses(key, each) for each in node)
