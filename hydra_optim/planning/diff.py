"""Compares how plans and live optimizers train each parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import TIMED_KEYS
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import BACKEND_KEYS, Target, signature_of
from hydra_optim.planning.traits import algorithm

Settings = dict[str, Any]

_BOOKKEEPING = ("params", "param_names", "name", "planned", "step")


def hyperparameters(group: Mapping[str, Any], optimizer: Optimizer) -> Settings:
    """The entries of `group` that decide the update."""
    keys = {*optimizer.defaults, "lr", "weight_decay"} - BACKEND_KEYS - set(_BOOKKEEPING)
    return {key: group[key] for key in sorted(keys) if key in group}


def planned_settings(
    groups: Sequence[GroupPlan], targets: Mapping[str, Target]
) -> dict[str, Settings]:
    settings: dict[str, Settings] = {}
    samples = {name: _sample(target) for name, target in targets.items()}
    for group in groups:
        sample = samples[group.optimizer]
        values = _settings(sample.param_groups[0] | group.as_param_group(), sample) | group.options
        settings |= dict.fromkeys(group.param_names, values)
    return settings


def live_settings(
    optimizers: Any, tensors: Mapping[str, torch.Tensor], names: Mapping[str, str]
) -> dict[str, Settings]:
    """`tensors` identifies parameters; `names` serves for a named optimizer over a copy."""
    name_of = {tensor: name for name, tensor in tensors.items()}
    settings = {}
    for optimizer in _innermost(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            values = _settings(group, optimizer)
            for position, tensor in enumerate(group["params"]):
                if tensor.requires_grad:
                    stated = group["param_names"][position] if "param_names" in group else None
                    unknown = stated or f"tensor {position} of group {index}, not from this model"
                    name = name_of.get(tensor) or names.get(unknown, unknown)
                    twice = {"optimizer": "two optimizers"}
                    settings[name] = twice if name in settings else values
    return settings


def differences(mine: Mapping[str, Settings], theirs: Mapping[str, Settings]) -> list[str]:
    lines = []
    for name in {**mine, **theirs}:
        if name not in theirs or name not in mine:
            lines.append(f"{name}: trained {'here only' if name in mine else 'there only'}")
        elif changes := changed_settings(mine[name], theirs[name]):
            details = (
                f"{key} {mine[name][key]} here, {theirs[name][key]} there" for key in changes
            )
            lines.append(f"{name}: {'; '.join(details)}")
    return lines


def changed_settings(first: Settings, second: Settings) -> list[str]:
    """The keys that both have, with different values."""
    return [key for key in first if key in second and not _equal(first[key], second[key])]


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-9)
    return bool(first == second)


def _settings(group: Mapping[str, Any], optimizer: Optimizer) -> Settings:
    settings: Settings = {"optimizer": algorithm(optimizer)} | _held_arguments(optimizer)
    settings |= hyperparameters(group, optimizer)
    # Schedulers overwrite these two, and keep the originals.
    lr = group.get("initial_lr", group.get("lr"))
    # timm leaves layer decay in `lr_scale`, for its schedulers to apply.
    settings["lr"] = None if lr is None else float(lr) * group.get("lr_scale", 1)
    settings["weight_decay"] = group.get("initial_weight_decay", group.get("weight_decay", 0.0))
    settings |= {key: getattr(Planned.of(group), key, None) for key in TIMED_KEYS}
    return settings


def _held_arguments(optimizer: Optimizer) -> Settings:
    """Arguments that the class keeps on itself instead of in its groups."""
    names = signature_of(type(optimizer))[0].keys() - BACKEND_KEYS - {"set_grad_none"}
    held = {name: vars(optimizer).get(name) for name in sorted(names)}
    found = {name: value for name, value in held.items() if isinstance(value, int | float | str)}
    return found | getattr(optimizer, "whole_optimizer_settings", {})


def _sample(target: Target) -> Optimizer:
    """An instance, since only that shows a factory's class and what a class makes of arguments."""
    device = "cuda" if target.path.startswith("apex.") and torch.cuda.is_available() else "cpu"
    weight = torch.nn.Parameter(torch.zeros(2, 2, device=device))
    native = {"backend": "native"} if target.path.startswith("hydra_optim.") else {}
    return innermost(target.build([{"params": [weight]}], **native))[0]


def _innermost(other: Any) -> list[Optimizer]:
    if isinstance(other, list | tuple):
        return [inner for each in other for inner in _innermost(each)]
    if not isinstance(other, Optimizer):
        raise mistake("other", other, "expected a plan, an optimizer or a list of optimizers.")
    return innermost(other)
