"""Runs a torch scheduler that the config names by `_target_`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from hydra.errors import InstantiationException
from torch.optim import Optimizer, lr_scheduler

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.hydra_versions import instantiate
from hydra_optim.config.parsing import mistake, number, parse
from hydra_optim.config.schedule_validation import RunSchedules
from hydra_optim.config.schema import Schedule
from hydra_optim.optimizers.attachment import loop_of
from hydra_optim.optimizers.groups import Group
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import Target, locate, signature_of
from hydra_optim.schedules.group_schedules import GroupSchedules, Values
from hydra_optim.schedules.plateau import wait_for_metric
from hydra_optim.schedules.span import Span
from hydra_optim.schedules.tracks import LR, Slot

_MOMENTUM_KEYS = ("momentum", "betas")
_FLOORS = ("eta_min", "min_lr", "lr_end")  # the last two are also transformers'
_BY_GROUP = ("max_lr", "base_lr", "swa_lr", "min_lr", "lr_lambda")
_OWN_LENGTHS = {lr_scheduler.CosineAnnealingLR: "T_max", lr_scheduler.PolynomialLR: "total_iters"}


class TorchSchedules(GroupSchedules):
    """Gives a torch scheduler our plain state: a load builds it again and replays the steps.

    It runs on a stand-in for the optimizer, because many compute each lr from the last, and would
    go wrong whenever a load changed that behind their back.
    """

    def __init__(
        self, optimizer: Optimizer, schedules: RunSchedules, run: Span, known_groups: int | None
    ) -> None:
        node = schedules.lr
        assert isinstance(node, dict)
        for group in optimizer.param_groups:
            for key in (Planned.of(group) or Planned()).timed:
                fix = (
                    f"a torch scheduler cannot follow the {key} of group {group['name']!r}. Use a "
                    "schedule with a `kind`, such as schedule=cosine."
                )
                raise mistake("schedule._target_", node["_target_"], fix)
        self._node, clock = _without_clock(node)
        self._every = run.measure(clock.every or 1, "schedule.every")
        self._every_as_written = clock.every or 1
        planned = loop_of(optimizer).planned_groups
        if planned and planned in map(len, _lists_in(self._node)):
            known_groups = known_groups or planned
        self.known_groups = known_groups or len(optimizer.param_groups)
        """How many groups the torch scheduler knows. Those that were added later follow them."""
        self._known_peaks: list[float] = []
        super().__init__(optimizer, schedules, run)
        self.own_clock = clock.own_clock
        self._refuse_second_momentum()
        if not self._takes_metrics():
            self._end, self._end_key = run.length, "total_steps"
        if name := _OWN_LENGTHS.get(type(self._inner)):
            own = number(getattr(self._inner, name), f"schedule.{name}", {"infinite": True})
            if (own := own * self._every) < self._end:
                self._end, self._end_key = math.ceil(max(own, 0)), f"schedule.{name}"

    @property
    def keys(self) -> list[str]:
        cycles = self._cycles(self._stand_in.param_groups[0])
        return list(dict.fromkeys([*super().keys, *(_MOMENTUM_KEYS if cycles else ())]))

    @property
    def metric_modes(self) -> set[str]:
        own = {self._inner.mode} if self._takes_metrics() else set()
        return super().metric_modes | own

    def moving_keys(self) -> list[str]:
        return self.keys

    def counts_steps(self) -> bool:
        return super().counts_steps() or not self._takes_metrics()

    def _shaped_keys(self) -> list[str]:
        return ["schedule", *super()._shaped_keys()]

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from _floor_warnings(
            self._node, "schedule", self.optimizer.param_groups, self._known_peaks
        )

    def _has_stalled(self) -> bool:
        return self._end < self.run.length or super()._has_stalled()  # a cosine turns back up

    def _waits_for_metrics(self) -> list[tuple[float, float]]:
        own = (
            [(0.0, wait_for_metric(self.run, self._inner.patience))]
            if self._takes_metrics()
            else []
        )
        return super()._waits_for_metrics() + own

    def _cycles(self, twin: dict[str, Any]) -> bool:
        return "max_momentum" in twin or getattr(self._inner, "cycle_momentum", False)

    def _refuse_second_momentum(self) -> None:
        for track, twin in zip(self._tracks, self._stand_in.param_groups, strict=False):
            for slot in track.settings.keys() & _momentum_of(twin) if self._cycles(twin) else ():
                raise ConfigError(
                    f"{track.settings[slot].timeline.key} and {type(self._inner).__name__} both "
                    "set the momentum. Remove the curve, or set schedule.cycle_momentum=false."
                )

    def _takes_metrics(self) -> bool:
        return isinstance(self._inner, lr_scheduler.ReduceLROnPlateau)

    def _restart(self) -> None:
        super()._restart()
        if None in self.peaks:
            raise ConfigError("schedule._target_ needs an lr to schedule. Set optimizer.lr.")
        groups, self._known_peaks = [], self._known_peaks or self.peaks[: self.known_groups]
        for group, peak in zip(self.optimizer.param_groups, self._known_peaks, strict=False):
            planned = group | (Planned.of(group) or Planned()).options
            momentum = {key: planned[key] for key in _MOMENTUM_KEYS if key in planned}
            groups.append({"params": [torch.empty(0)], "lr": peak, **momentum})
        shared = {key: None for key in _MOMENTUM_KEYS if key in self.optimizer.defaults}
        self._stand_in = _StandIn(groups, shared)
        self._inner: Any = _build(self._node, "schedule", self._stand_in, self._calls())
        self._stand_in.step()  # torch warns of a scheduler that steps first

    def advance(self, steps: int = 1) -> None:
        for _ in range(steps):
            super().advance()
            is_due = self._period(self.step) > self._period(self.step - 1)
            if is_due and self.step <= self.run.length and not self._takes_metrics():
                self._inner.step()

    def observe(self, metric: float) -> None:
        super().observe(metric)
        if self._takes_metrics():
            self._inner.step(metric)

    def values(self) -> list[Values]:
        found = super().values()
        for index, (values, group) in enumerate(
            zip(found, self.optimizer.param_groups, strict=True)
        ):
            twin, its_peak = self._twin_of(index)
            peak = values[LR]
            values[LR] = twin["lr"] if peak == its_peak else twin["lr"] * peak / (its_peak or 1)
            if self._cycles(twin):
                values |= {
                    slot: slot.read(twin) for slot in _momentum_of(twin) if slot.key in group
                }
        return found

    def peak_that_gives(self, group: Group) -> float | None:
        twin, its_peak = self._twin_of(self.known_groups)
        return float(group["lr"]) * its_peak / twin["lr"] if twin["lr"] else None

    def _twin_of(self, index: int) -> tuple[Group, float]:
        """A group's twin in the stand-in, and its peak. An added group follows the highest lr."""
        if index >= self.known_groups:
            index = self._known_peaks.index(max(self._known_peaks))
        return self._stand_in.param_groups[index], self._known_peaks[index]

    def _period(self, step: int) -> float:
        return step if self._every == 1 else self.run.times_passed(step, self._every_as_written)

    def _calls(self) -> Span:
        """The run, counted in the steps of the torch scheduler."""
        length, epoch, _ = self.run
        calls = length if self.run.endless else math.ceil(round(length / self._every, 9))
        return Span(calls, epoch and epoch / self._every)


def _without_clock(node: dict[str, Any]) -> tuple[dict[str, Any], Schedule]:
    """Take `every` and `own_clock` out of the node, unless the class has such an argument."""
    factory = locate(node["_target_"], "schedule._target_", lr_scheduler, lr_scheduler.LRScheduler)
    ours = node.keys() & {"every", "own_clock"} - signature_of(factory)[0].keys()
    clock = parse(Schedule, {"kind": "constant"} | {key: node[key] for key in ours}, "schedule")
    return {key: value for key, value in node.items() if key not in ours}, clock


def _lists_in(node: dict[str, Any]) -> Iterator[list[Any]]:
    """The lists in the node that have one entry for each group."""
    for inner in node.get("schedulers") or ():
        yield from _lists_in(inner)
    yield from (node[name] for name in _BY_GROUP if isinstance(node.get(name), list))


def _momentum_of(twin: Group) -> list[Slot]:
    """What torch's cyclic schedulers may move."""
    return [slot for slot in (Slot("momentum"), Slot("betas", 0)) if slot.key in twin]


class _StandIn(Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def _floor_warnings(
    node: dict[str, Any], key: str, groups: list[dict[str, Any]], peaks: list[float]
) -> Iterator[str]:
    """Warn of a floor above a group's lr. torch's floors ignore the rules' multipliers."""
    for index, inner in enumerate(node.get("schedulers") or ()):
        yield from _floor_warnings(inner, f"{key}.schedulers.{index}", groups, peaks)
    for name in _FLOORS:
        given = node.get(name) or 0
        floors = given if isinstance(given, list) else [given] * len(peaks)
        floors = [number(floor, f"{key}.{name}") for floor in floors]
        slow = [
            f"{group.get('name', index)!r} (lr {peak:g})"
            for index, (group, peak, floor) in enumerate(zip(groups, peaks, floors, strict=False))
            if floor and floor >= peak and (peak or name == "eta_min")
        ]
        if slow:
            yield (
                f"{key}.{name}={given} is not below the lr of group {some(slow)}, which will "
                "rise to it or never fall. Lower it, or use a schedule kind with end_ratio."
            )


def _build(node: dict[str, Any], key: str, optimizer: Optimizer, run: Span) -> Any:
    factory = locate(
        node.get("_target_"), f"{key}._target_", lr_scheduler, lr_scheduler.LRScheduler
    )
    target = Target(key, factory, {}, *signature_of(factory))
    arguments: dict[str, Any] = {}
    for name, value in node.items():
        if name == "schedulers":  # SequentialLR's and ChainedScheduler's
            arguments[name] = [
                _build(inner, f"{key}.{name}.{index}", optimizer, run)
                for index, inner in enumerate(value)
            ]
        elif isinstance(value, dict):
            try:
                arguments[name] = instantiate(value, _convert_="all")
            except InstantiationException as error:
                raise mistake(f"{key}.{name}", value, str(error).splitlines()[0]) from error
        elif not name.startswith("_"):
            arguments[name] = target.convert(name, value, f"{key}.{name}")
    if "total_steps" in target.signature and not arguments.keys() & {"total_steps", "epochs"}:
        run.require_length(f"{key}._target_", node["_target_"], f"set {key}.total_steps")
        arguments["total_steps"] = run.length
    if "steps_per_epoch" in target.signature and run.steps_per_epoch:
        arguments.setdefault("steps_per_epoch", math.ceil(run.steps_per_epoch))
    if len({group.get("initial_lr", group["lr"]) for group in optimizer.param_groups}) > 1:
        for name in ("max_lr", "base_lr", "swa_lr"):
            if isinstance(arguments.get(name), int | float):
                count = len(optimizer.param_groups)
                fix = f"one value would erase the ratios between groups. Give a list of {count}."
                raise mistake(f"{key}.{name}", arguments[name], fix)
    try:
        return factory(optimizer=optimizer, **arguments)
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise mistake(key, arguments, f"{target.name} refuses this: {error}") from error
