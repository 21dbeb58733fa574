"""Runs a torch scheduler that the config names by `_target_`."""

import math
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch.optim import Optimizer, lr_scheduler

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import Schedule
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import Target, locate, signature_of
from hydra_optim.schedules.course import CONSTANT, Course, set_lr
from hydra_optim.schedules.span import Span

_MOMENTUM_KEYS = ("momentum", "betas")


class ForeignCourse(Course):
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

    @property
    def metric_modes(self) -> set[str]:
        own = {self._inner.mode} if self._takes_metrics() else set()
        return super().metric_modes | own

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
            if "max_momentum" in twin or getattr(self._inner, "cycle_momentum", False):
                group.update({key: twin[key] for key in _MOMENTUM_KEYS if key in twin})


class _StandIn(Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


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
