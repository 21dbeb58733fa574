"""Compares the lrs that a plan and a live scheduler give each parameter, step by step."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

import hydra_optim
from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.schema import OptimConfig
from hydra_optim.planning.diff import as_list, trained_names
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.optimizer_wrappers import layers


class Length(NamedTuple):
    total_steps: int
    steps_per_epoch: float | None


class Curves(NamedTuple):
    """Schedulers over copies of the groups, so that stepping them changes nothing of a user's."""

    groups: list[dict[str, Any]]
    group_of: dict[str, int]
    schedulers: list[Any]


def read_length(total_steps: object, steps_per_epoch: float | None) -> Length:
    if total_steps is None:
        raise mistake("total_steps", None, "comparing schedules needs the length of the run.")
    return Length(int(number(total_steps, "total_steps", {"min": 1})), steps_per_epoch)


def planned_curves(plans: Sequence[GroupPlan], config: OptimConfig, length: Length) -> Curves:
    groups = [{"params": [torch.empty(0)], **plan.as_param_group()} for plan in plans]
    stand_in = Optimizer(groups, {"momentum": 0.9})  # for torch's schedulers that cycle it
    # By its public name, since schedules are built on plans.
    scheduler = hydra_optim.build_scheduler(stand_in, config, *length)
    group_of = {name: index for index, plan in enumerate(plans) for name in plan.param_names}
    return Curves(stand_in.param_groups, group_of, [scheduler])


def live_curves(
    other: object, scheduler: Any, tensors: Mapping[str, Tensor], names: Mapping[str, str]
) -> Curves:
    optimizers = as_list(other, "other")
    schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler]
    schedulers = [each for each in schedulers if each is not None]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    memo: dict[int, Any] = {id(tensor): tensor for group in groups for tensor in group["params"]}
    for layer in (layer for optimizer in optimizers for layer in layers(optimizer)):
        memo[id(layer)] = stand_in = Optimizer.__new__(Optimizer)
        stand_in.param_groups = copy.deepcopy(layer.param_groups, memo)
        stand_in.defaults = layer.defaults
    for each in schedulers:
        name = type(each).__name__
        if id(getattr(each, "optimizer", None)) not in memo:
            raise mistake("scheduler", name, "expected a scheduler of the optimizer to compare.")
        if "Plateau" in name:
            raise mistake("scheduler", name, "its lrs follow a metric. Compare without it.")
        _keep_functions(each, memo)
    name_of = {tensor: name for name, tensor in tensors.items()}
    group_of = {
        name: index
        for index, group in enumerate(groups)
        for name in trained_names(group, index, name_of, names)
    }
    return Curves(copy.deepcopy(groups, memo), group_of, copy.deepcopy(schedulers, memo))


def _keep_functions(scheduler: Any, memo: dict[int, Any]) -> None:
    """An `lr_lambda` may be a method of the whole trainer, which must not be copied."""
    memo |= {id(function): function for function in getattr(scheduler, "lr_lambdas", ())}
    if isinstance(scheduler, SequentialLR | ChainedScheduler):
        private_api.check("nested_schedulers")
    for inner in getattr(scheduler, "_schedulers", ()):
        _keep_functions(inner, memo)


def differences(mine: Curves, theirs: Curves, length: Length) -> list[str]:
    """A line for each set of parameters whose curves part, from where `theirs` stands."""
    pairs: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, index in mine.group_of.items():
        if name in theirs.group_of:
            pairs[index, theirs.group_of[name]].append(name)
    start = max((getattr(each, "last_epoch", 0) for each in theirs.schedulers), default=0)
    if start >= length.total_steps:
        raise ConfigError(
            f"total_steps={length.total_steps}, but the scheduler is at step {start} and cannot be "
            "wound back. Compare with a new optimizer and scheduler."
        )
    first: dict[tuple[int, int], str] = {}
    counts = dict.fromkeys(pairs, 0)
    with warnings.catch_warnings(action="ignore"):  # of schedulers that step with no optimizer
        runs = zip(_lrs(mine, start, length), _lrs(theirs, start, length), strict=True)
        for step, (here, there) in enumerate(runs, start):
            for pair in pairs:
                ours, old = here[pair[0]], there[pair[1]]
                if not math.isclose(ours, old, rel_tol=1e-6, abs_tol=1e-15):
                    counts[pair] += 1
                    first.setdefault(pair, f"lr {ours:.7g} here, {old:.7g} there at step {step}")
    steps = length.total_steps - start
    return [
        f"{some(pairs[pair], 2)}: {first[pair]}; {counts[pair]} of {steps} steps differ"
        for pair in pairs
        if pair in first
    ]


def _lrs(curves: Curves, start: int, length: Length) -> Iterator[list[float]]:
    """The groups' lrs in each step from `start`."""
    done = [getattr(scheduler, "last_epoch", 0) for scheduler in curves.schedulers]
    for step in range(start, length.total_steps):
        for scheduler, before in zip(curves.schedulers, done, strict=True):
            if hasattr(scheduler, "step_update"):  # timm's are told the time, and heed one of these
                scheduler.step(int(step // (length.steps_per_epoch or 1)))
                scheduler.step_update(step)
            else:
                for _ in range(step - before if step == start else 1):
                    scheduler.step()
        yield [float(group["lr"] or 0) for group in curves.groups]
