"""Compares how plans and live optimizers train each parameter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import TIMED_KEYS
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import BACKEND_KEYS, Target, signature_of
from hydra_optim.planning.traits import algorithm, traits_of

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
    samples = {name: sample_of(target) for name, target in targets.items()}
    for group in groups:
        sample = samples[group.optimizer]
        values = _settings(sample.param_groups[0] | group.as_param_group(), sample)
        values |= group.options
        settings |= dict.fromkeys(group.param_names, values)
    return settings


def live_settings(
    optimizers: Any, tensors: Mapping[str, torch.Tensor], names: Mapping[str, str]
) -> dict[str, Settings]:
    """`tensors` identifies parameters; `names` serves for a named optimizer over a copy."""
    name_of = {tensor: name for name, tensor in tensors.items()}
    settings = {}
    expected = "a plan, an optimizer or a list of optimizers"
    for outer in as_list(optimizers, "other", expected):
        for optimizer in innermost(outer):
            for index, (group, values) in enumerate(live_groups(optimizer)):
                for name in trained_names(group, index, name_of, names):
                    twice = {"optimizer": "two optimizers"}
                    settings[name] = twice if name in settings else values
    return settings


def live_groups(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Settings]]:
    """Each group with its settings, as they were before any schedule or step."""
    groups = optimizer.param_groups
    # Schedule-free optimizers and Prodigy keep running values beside their settings.
    arguments, takes_any = signature_of(type(optimizer))
    running = optimizer.defaults.keys() - arguments.keys() - {"lr", "weight_decay"}
    if not optimizer.state or (takes_any and not traits_of(optimizer).sets_own_step_size):
        running &= {"train_mode"}  # the others may be options that a group has set
    at_start = {key: optimizer.defaults[key] for key in running}
    settings = [_settings(group | at_start, optimizer) for group in groups]
    scales = [group.get("lr_scale", 1) for group in groups]
    if not _is_applied(scales, [each["lr"] for each in settings]):
        for each, scale in zip(settings, scales, strict=True):
            each["lr"] = each["lr"] and each["lr"] * scale
    return zip(groups, settings, strict=True)


def _is_applied(scales: list[float], lrs: list[float | None]) -> bool:
    """timm leaves layer decay in `lr_scale` for its schedulers. mmsegmentation has it in the lrs
    as well, and so has MAE's loop once it has run."""
    pairs = [(scale, lr) for scale, lr in zip(scales, lrs, strict=True) if scale and lr]
    bases = {f"{lr / scale:.6e}" for scale, lr in pairs}
    return len(bases) < len({f"{lr:.6e}" for _, lr in pairs})


def trained_names(
    group: Mapping[str, Any],
    index: int,
    name_of: Mapping[torch.Tensor, str],
    names: Mapping[str, str],
) -> Iterator[str]:
    for position, tensor in enumerate(group["params"]):
        if tensor.requires_grad:
            stated = group["param_names"][position] if "param_names" in group else None
            unknown = stated or f"tensor {position} of group {index}, not from this model"
            yield name_of.get(tensor) or names.get(unknown, unknown)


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
    settings |= {key: bool(group.get(key)) for key in traits_of(optimizer).group_options}
    # Schedulers overwrite these two, and keep the originals.
    lr = group.get("initial_lr", group.get("lr"))
    settings["lr"] = None if lr is None else float(lr)
    settings["weight_decay"] = group.get("initial_weight_decay", group.get("weight_decay", 0.0))
    settings |= {key: getattr(Planned.of(group), key, None) for key in TIMED_KEYS}
    return settings


def _held_arguments(optimizer: Optimizer) -> Settings:
    """Arguments that the class keeps on itself instead of in its groups."""
    names = signature_of(type(optimizer))[0].keys() - BACKEND_KEYS - {"set_grad_none"}
    held = {name: vars(optimizer).get(name) for name in sorted(names)}
    found = {name: value for name, value in held.items() if isinstance(value, int | float | str)}
    return found | getattr(optimizer, "whole_optimizer_settings", {})


def sample_of(target: Target) -> Optimizer:
    """An instance, since only that shows a factory's class and what a class makes of arguments."""
    device = "cuda" if target.path.startswith("apex.") and torch.cuda.is_available() else "cpu"
    weight = torch.nn.Parameter(torch.zeros(2, 2, device=device))
    native = {"backend": "native"} if target.path.startswith("hydra_optim.") else {}
    return innermost(target.build([{"params": [weight]}], **native))[0]


def as_list(
    given: object, key: str, expected: str = "an optimizer or a list of optimizers"
) -> list[Optimizer]:
    if isinstance(given, list | tuple):
        return [optimizer for each in given for optimizer in as_list(each, key, expected)]
    if not isinstance(given, Optimizer):
        raise mistake(key, given, f"expected {expected}.")
    return [given]
