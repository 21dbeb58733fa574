"""Runs a plan's scheduler, or a copy of a live one, on copies of the groups."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

import hydra_optim
from hydra_optim import private_api
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import OptimConfig
from hydra_optim.planning.diff.settings import trained_names
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.optimizer_wrappers import innermost, layers, optimizers_in
from hydra_optim.planning.stand_in import stand_in_for
from hydra_optim.planning.targets import Target

Interval = Literal["step", "epoch"]


class Length(NamedTuple):
    total_steps: int
    steps_per_epoch: float | None


class Replay(NamedTuple):
    """Schedulers over copies of the groups, so that stepping them changes nothing of a user's."""

    groups: list[dict[str, Any]]
    group_of: dict[str, int]
    schedulers: list[tuple[Any, Interval]]
    length: Length

    @property
    def start(self) -> int:
        """The first step that all the schedulers can still be asked about."""
        epoch = self.length.steps_per_epoch or 1
        steps = (_calls(s) * (epoch if each == "epoch" else 1) for s, each in self.schedulers)
        return math.ceil(max(steps, default=0))

    def run(self, start: int) -> Iterator[int]:
        """Gives each step from `start`, once the groups have their values for it."""
        # As an epoch ends, loops first step what they step after every batch.
        schedulers = sorted(self.schedulers, key=lambda pair: pair[1] == "epoch")
        done = [_calls(scheduler) for scheduler, _ in schedulers]
        for step in range(start, self.length.total_steps):
            epoch = int(step // (self.length.steps_per_epoch or 1))
            for index, (scheduler, interval) in enumerate(schedulers):
                due = epoch if interval == "epoch" else step
                if is_timms(scheduler):  # they are told the time, and heed one of these
                    scheduler.step(due)
                    scheduler.step_update(due)
                else:
                    for _ in range(due - done[index]):
                        scheduler.step()
                done[index] = due
            yield step


def is_timms(scheduler: object) -> bool:
    return hasattr(scheduler, "step_update")


def _calls(scheduler: Any) -> int:
    """How often it has been stepped."""
    if hasattr(scheduler, "by_epoch"):  # mmengine's `last_step` counts only from `begin` to `end`
        private_api.check("mmengine_scheduler")
        return int(getattr(scheduler, "_global_step", 0))
    return int(getattr(scheduler, "last_epoch", 0))


def planned_replay(
    plans: Sequence[GroupPlan], targets: Mapping[str, Target], config: OptimConfig, length: Length
) -> Replay:
    stand_in = stand_in_for(plans, targets)
    # By its public name, since schedules are built on plans.
    scheduler = hydra_optim.build_scheduler(stand_in, config, *length)
    group_of = {name: index for index, plan in enumerate(plans) for name in plan.param_names}
    return Replay(stand_in.param_groups, group_of, [(scheduler, "step")], length)


def live_replay(
    other: object,
    tensors: Mapping[str, Tensor],
    names: Mapping[str, str],
    schedulers: list[tuple[Any, Interval]],
    length: Length,
) -> Replay:
    parts = [part for optimizer in optimizers_in(other, "other") for part in innermost(optimizer)]
    groups = [group for part in parts for group in part.param_groups]
    memo: dict[int, Any] = {id(tensor): tensor for group in groups for tensor in group["params"]}
    known = [layer for optimizer in optimizers_in(other, "other") for layer in layers(optimizer)]
    for scheduler, _ in schedulers:
        name = type(scheduler).__name__
        optimizer: Any = getattr(scheduler, "optimizer", None)
        # It may have a wrapper around the optimizer that we were given.
        if not hasattr(optimizer, "param_groups") or not any(map(known.count, layers(optimizer))):
            raise mistake("scheduler", name, "expected a scheduler of the optimizer to compare.")
        if "Plateau" in name:
            raise mistake(
                "scheduler",
                name,
                "its lrs follow a metric, so they cannot be known in advance. Compare without it.",
            )
        known += layers(optimizer)
        _keep_functions(scheduler, memo)
    for layer in known:
        memo[id(layer)] = stand_in = Optimizer.__new__(Optimizer)
        stand_in.param_groups = [copy.deepcopy(group, memo) for group in layer.param_groups]
        stand_in.defaults = layer.defaults
    name_of = {tensor: name for name, tensor in tensors.items()}
    group_of = {
        name: index
        for index, group in enumerate(groups)
        for name in trained_names(group, index, name_of, names)
    }
    return Replay(copy.deepcopy(groups, memo), group_of, copy.deepcopy(schedulers, memo), length)


def _keep_functions(scheduler: Any, memo: dict[int, Any]) -> None:
    """An `lr_lambda` may be a method of the whole trainer, which must not be copied."""
    memo |= {id(function): function for function in getattr(scheduler, "lr_lambdas", ())}
    if isinstance(scheduler, SequentialLR | ChainedScheduler):
        private_api.check("nested_schedulers")
    for inner in getattr(scheduler, "_schedulers", ()):
        _keep_functions(inner, memo)
