"""Compares how plans and live optimizers train each parameter."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import some
from hydra_optim.config.schema import CURVE_KEYS, TIMED_KEYS
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.optimizer_wrappers import innermost, optimizers_in
from hydra_optim.planning.planned import Planned, Split
from hydra_optim.planning.targets import BACKEND_KEYS, Target, reads_groups, sample_of, signature_of
from hydra_optim.planning.traits import algorithm, traits_of

Settings = dict[str, Any]

_BOOKKEEPING = ("params", "param_names", "name", "planned", "step")
_KEPT_BY_SCHEDULERS = re.compile(r"initial_.*|(max|min)_lr|(max|base)_momentum|lr_scale")
_OUR_OWN = re.compile(r"param_shapes|unstarted|frozen|average_decay|.*_step")


class OpenSettings(Settings):
    """The settings of a class that may read any key, so that a missing key is a difference."""


def hyperparameters(group: Mapping[str, Any], optimizer: Optimizer) -> Settings:
    """The entries of `group` that decide the update."""
    keys = {*optimizer.defaults, "lr", "weight_decay"} - BACKEND_KEYS - set(_BOOKKEEPING)
    return {key: group[key] for key in sorted(keys) if key in group}


def planned_settings(
    groups: Sequence[GroupPlan], targets: Mapping[str, Target]
) -> dict[str, Settings]:
    settings: dict[str, Settings] = {}
    plans: dict[str, Planned | None] = {}
    samples = {name: sample_of(target) for name, target in targets.items()}
    for group in groups:
        sample = samples[group.optimizer]
        entries = group.as_param_group()
        values = _settings(sample.param_groups[0] | entries, sample)
        values |= group.options
        settings |= dict.fromkeys(group.param_names, values)
        plans |= dict.fromkeys(group.param_names, Planned.of(entries))
    return _with_clipping(settings, plans)


def live_settings(
    optimizers: Any, tensors: Mapping[str, torch.Tensor], names: Mapping[str, str]
) -> dict[str, Settings]:
    """Each parameter's settings. It is found in `tensors` or, in a copied model, by `names`."""
    name_of = {tensor: name for name, tensor in tensors.items()}
    settings: dict[str, Settings] = {}
    plans: dict[str, Planned | None] = {}
    expected = "a plan, an optimizer or a list of optimizers"
    for outer in optimizers_in(optimizers, "other", expected):
        for optimizer in innermost(outer):
            for index, (group, values) in enumerate(live_groups(optimizer)):
                for name in trained_names(group, index, name_of, names):
                    twice = {"optimizer": "two optimizers"}
                    settings[name] = twice if name in settings else values
                    plans[name] = Planned.of(group)
    return _with_clipping(settings, plans)


def rules_clipping(planned: Planned | None) -> dict[str, Settings]:
    """The `grad_clip` of a group's rules, by rule, in the order in which they clip."""
    return json.loads(planned.grad_clips) if planned and planned.grad_clips else {}


def _with_clipping(
    settings: dict[str, Settings], plans: Mapping[str, Planned | None]
) -> dict[str, Settings]:
    """Add each rule's clipping, with all that it clips. Only our optimizers show theirs."""
    clips = {name: rules_clipping(planned) for name, planned in plans.items() if planned}
    members: dict[str, list[str]] = {}
    for name in sorted(clips):
        for rule in clips[name]:
            members.setdefault(rule, []).append(name)
    together = {rule: some(names, 1) for rule, names in members.items()}
    for name, own in clips.items():
        text = ", then ".join(f"{clip} over {together[rule]}" for rule, clip in own.items())
        settings[name] = type(settings[name])(settings[name], grad_clip=text or None)
    return settings


def has_plateau(*schedules: object) -> bool:
    """Whether one of these, as plain data, follows a metric. No curve shows what it will do."""
    return bool(re.search(r"'plateau'|OnPlateau", repr(schedules)))


def live_groups(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Settings]]:
    """Each group with its settings, as they were before any schedule or step."""
    groups = optimizer.param_groups
    # Schedule-free optimizers and Prodigy keep running values beside their settings.
    arguments, takes_any = signature_of(type(optimizer))
    running = optimizer.defaults.keys() - arguments.keys() - {"lr", "weight_decay"}
    if not optimizer.state or (takes_any and not traits_of(optimizer).sets_own_step_size):
        running &= {"train_mode"}  # the others may be options that a group has set
    if reads_groups(type(optimizer)):
        running = set()
    at_start = {key: optimizer.defaults[key] for key in running}
    settings = [_settings(group | at_start, optimizer) for group in groups]
    scales = [group.get("lr_scale", 1) for group in groups]
    if not _is_applied(scales, [each["lr"] for each in settings]):
        for each, scale in zip(settings, scales, strict=True):
            each["lr"] = each["lr"] and each["lr"] * scale
    return zip(groups, settings, strict=True)


def _is_applied(scales: list[float], lrs: list[float | None]) -> bool:
    """Whether the lrs already include `lr_scale`.

    timm leaves that to its schedulers, while mmsegmentation applies it at once, and MAE's loop
    applies it as it runs.
    """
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


def setting_differences(mine: Mapping[str, Settings], theirs: Mapping[str, Settings]) -> list[str]:
    lines = []
    for name in {**mine, **theirs}:
        if name not in theirs or name not in mine:
            lines.append(f"{name}: trained {'here only' if name in mine else 'there only'}")
            continue
        here, there = mine[name], theirs[name]
        if isinstance(there, OpenSettings) and here["optimizer"] == there["optimizer"]:
            unset = {key: "not set" for key in here | there if key != "grad_clip"}
            here, there = unset | here, unset | there
        if changes := changed_settings(here, there):
            details = (f"{key} {here[key]} here, {there[key]} there" for key in changes)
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
    group = {**group, **_before_schedules(group, optimizer.defaults)}
    settings: Settings = {"optimizer": algorithm(optimizer)} | _held_arguments(optimizer)
    if reads_groups(type(optimizer)):
        settings = OpenSettings(settings | _plain_entries(group))
    settings |= hyperparameters(group, optimizer)
    settings |= {key: bool(group.get(key)) for key in traits_of(optimizer).group_options}
    settings["lr"] = None if group.get("lr") is None else float(group["lr"])
    settings["weight_decay"] = group.get("weight_decay", 0.0)
    planned = Planned.of(group) or Planned()
    settings |= {key: getattr(planned, key) for key in TIMED_KEYS}
    settings |= {key: json.loads(getattr(planned, key) or "null") for key in CURVE_KEYS}
    settings["split"] = split.parts if (split := Split.of(group)) else None
    return settings


def _before_schedules(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """The values that schedulers overwrite. They keep the originals in the group."""
    kept = {key: group[f"initial_{key}"] for key in group if f"initial_{key}" in group}
    if planned := Planned.of(group):
        by_torch = "_target_" in (planned.run.get("schedule") or "")
        if by_torch or planned.option_schedules or planned.run.get("option_schedules"):
            kept |= planned.options
    if is_one_cycle(group, defaults):
        kept["lr"] = group["max_lr"]  # its initial_lr is only where the rise starts
    if "max_momentum" in group and "max_momentum" not in defaults:
        kept["momentum"] = group["max_momentum"]
    if "momentum" in kept and "betas" in group and "momentum" not in defaults:
        kept["betas"] = (kept.pop("momentum"), *group["betas"][1:])
    return kept


def is_one_cycle(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    return "initial_lr" in group and "max_lr" in group and "max_lr" not in defaults


def is_kept_by_schedulers(key: str) -> bool:
    return bool(_KEPT_BY_SCHEDULERS.fullmatch(key))


def _plain_entries(group: Mapping[str, Any]) -> Settings:
    """All that a class may take for a setting."""
    return {
        key: value
        for key, value in group.items()
        if key not in (*_BOOKKEEPING, *BACKEND_KEYS) and not is_kept_by_schedulers(key)
        if isinstance(value, int | float | str | tuple | list)
        if not (Planned.of(group) and _OUR_OWN.fullmatch(key))
    }


def _held_arguments(optimizer: Optimizer) -> Settings:
    """Arguments that the class keeps on itself instead of in its groups."""
    names = signature_of(type(optimizer))[0].keys() - BACKEND_KEYS - {"set_grad_none"}
    held = {name: vars(optimizer).get(name) for name in sorted(names)}
    found = {name: value for name, value in held.items() if isinstance(value, int | float | str)}
    return found | getattr(optimizer, "whole_optimizer_settings", {})
