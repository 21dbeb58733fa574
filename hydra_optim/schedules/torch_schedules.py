"""Runs a torch scheduler that the config names by `_target_`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from hydra.errors import InstantiationException
from torch.optim import Optimizer, lr_scheduler

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.hydra_versions import instantiate
from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.schema import Schedule
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import Target, locate, signature_of
from hydra_optim.schedules.group_schedules import CONSTANT, GroupSchedules, set_lr
from hydra_optim.schedules.plateau import wait_for_metric
from hydra_optim.schedules.span import Span

_MOMENTUM_KEYS = ("momentum", "betas")
_FLOORS = ("eta_min", "min_lr", "lr_end")  # the last two are also transformers'
_OWN_LENGTHS = {lr_scheduler.CosineAnnealingLR: "T_max", lr_scheduler.PolynomialLR: "total_iters"}


class TorchSchedules(GroupSchedules):
    """Gives a torch scheduler our plain state: a load builds it again and replays the steps.

    It runs on a stand-in for the optimizer, because many compute each lr from the last, and would
    go wrong whenever a load changed that behind their back.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        node: dict[str, Any],
        decay_schedule: Schedule | None,
        run: Span,
    ) -> None:
        for group in optimizer.param_groups:
            for key in (Planned.of(group) or Planned()).timed:
                fix = f"cannot follow the {key} of group {group['name']!r}. Use a schedule kind."
                raise mistake("schedule._target_", node["_target_"], fix)
        self._node = node
        super().__init__(optimizer, CONSTANT, decay_schedule, run)
        self.keys += _MOMENTUM_KEYS if any(map(self._cycles, self._stand_in.param_groups)) else ()
        if not self._takes_metrics():
            self._end, self._end_key = run.length, "total_steps"
        if name := _OWN_LENGTHS.get(type(self._inner)):
            own = number(getattr(self._inner, name), f"schedule.{name}", {"infinite": True})
            if own < self._end:
                self._end, self._end_key = math.ceil(max(own, 0)), f"schedule.{name}"

    @property
    def metric_modes(self) -> set[str]:
        own = {self._inner.mode} if self._takes_metrics() else set()
        return super().metric_modes | own

    def moving_keys(self) -> list[str]:
        return self.keys

    def may_rest(self) -> bool:
        return super().may_rest() and (self._takes_metrics() or self.step >= self.run.length)

    def _shaped_keys(self) -> list[str]:
        return ["schedule", *super()._shaped_keys()]

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from _floor_warnings(self._node, "schedule", self.optimizer.param_groups, self.peaks)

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

    def _takes_metrics(self) -> bool:
        return isinstance(self._inner, lr_scheduler.ReduceLROnPlateau)

    def _restart(self) -> None:
        super()._restart()
        if None in self.peaks:
            raise ConfigError("schedule._target_ needs an lr to schedule. Set optimizer.lr.")
        groups = []
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=False):
            planned = group | (Planned.of(group) or Planned()).options
            momentum = {key: planned[key] for key in _MOMENTUM_KEYS if key in planned}
            groups.append({"params": [torch.empty(0)], "lr": peak, **momentum})
        shared = {key: None for key in _MOMENTUM_KEYS if key in self.optimizer.defaults}
        self._stand_in = _StandIn(groups, shared)
        self._inner: Any = _build(self._node, "schedule", self._stand_in, self.run)
        self._stand_in.step()  # torch warns of a scheduler that steps first

    def advance(self, steps: int = 1) -> None:
        for _ in range(steps):
            super().advance()
            if self.step <= self.run.length and not self._takes_metrics():
                self._inner.step()

    def observe(self, metric: float) -> None:
        super().observe(metric)
        if self._takes_metrics():
            self._inner.step(metric)

    def _set_lrs(self, groups: list[dict[str, Any]]) -> None:
        # Groups added later keep their lr, as they do under most torch schedulers.
        for group, twin, peak in zip(groups, self._stand_in.param_groups, self.peaks, strict=False):
            set_lr(group, twin["lr"], peak)
            if self._cycles(twin):
                group.update({key: twin[key] for key in _MOMENTUM_KEYS if key in twin})


class _StandIn(Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def _floor_warnings(
    node: dict[str, Any], key: str, groups: list[dict[str, Any]], peaks: list[float]
) -> Iterator[str]:
    """torch's floors are the same for all groups, whatever the rules made of their lrs."""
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
