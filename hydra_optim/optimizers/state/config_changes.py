"""Decides what carries over from a saved group into a live one: the config's settings win."""

import math
from typing import Any

from hydra_optim.optimizers.groups import (
    AVERAGE,
    AVERAGE_DECAY,
    COUNTER_OF,
    MASTER,
    SLOW_WEIGHT,
    USE_MUON,
    Group,
)
from hydra_optim.optimizers.state.format import UNSTARTED, Saved
from hydra_optim.planning.diff.settings import changed_settings
from hydra_optim.planning.planned import TEXT_KEYS, Planned
from hydra_optim.planning.targets import BACKEND_KEYS

LEFT_MUONS_ADAMW = "Moved from Muon's own AdamW to the main optimizer, with their state"
_ADAMS = ("Adam", "AdamW")
_NEVER_CARRIED = {
    "params",
    "param_names",
    "param_shapes",
    "name",
    "planned",
    UNSTARTED,
    AVERAGE_DECAY,
}
_SCHEDULED = ("lr", "betas", "momentum")  # torch's cyclic schedulers move all three
_LR_SCHEDULES = ("schedule", "the run's schedule")
_DERIVED_FROM = {
    "lr": ("lr", "initial_lr", "max_lr", "min_lr"),
    "weight_decay": ("weight_decay", "initial_weight_decay"),
    "weight_decay_schedule": ("weight_decay", "initial_weight_decay"),
    "the rule's weight_decay_schedule": ("weight_decay", "initial_weight_decay"),
    **dict.fromkeys(_LR_SCHEDULES, _SCHEDULED),
    "freeze_until": ("lr", "frozen"),
    "freeze_from": ("lr", "frozen"),
}
_SWITCHES = {SLOW_WEIGHT: "Lookahead", AVERAGE: "weight_average", MASTER: "weight_rounding=master"}
_OPTIONS_WITH_STATE = ("amsgrad", "centered", "momentum", "beta1")


def state_carries(group: Group, saved: Group) -> bool:
    """Whether the optimizer of `group` can go on from state that was saved under `saved`."""
    if "lr" not in saved:
        return True  # a regrouped distributed load leaves some groups without their settings
    if "planned" not in group or "planned" not in saved:
        return all(
            (key in group) == (key in saved) for key in ("betas", "momentum", "alpha", "rho")
        )
    now, then = _configured(group), _configured(saved)
    algorithms = {now["algorithm"], then["algorithm"]}
    grown = any(now.get(key) and not then.get(key, True) for key in _OPTIONS_WITH_STATE)
    return not grown and (len(algorithms) == 1 or algorithms == set(_ADAMS))


def leaves_muons_adamw(group: Group, source: Saved) -> bool:
    """Whether timm's Muon has never orthogonalised this tensor, and `group` can go on with it."""
    now, then = (Planned.of(each) or Planned() for each in (group, source.group))
    was_muons = then.algorithm == "timm.Muon" or USE_MUON in source.state
    if not was_muons or "momentum_buffer" in source.state:
        return False
    is_blank = not source.state.keys() - COUNTER_OF.keys()
    is_adam = now.algorithm in _ADAMS and not now.options.get("amsgrad")
    return is_adam or (is_blank and now.algorithm != then.algorithm)


def describe_changes(group: Group, source: Saved, is_half: bool) -> list[str]:
    """What the config changes for one parameter of `group`. Only half precision has masters."""
    saved = source.group
    if "lr" not in saved:
        return ["Changed group"]
    if leaves_muons_adamw(group, source):
        return [LEFT_MUONS_ADAMW]
    now, then = _configured(group), _configured(saved)
    # A new schedule is worth a warning only if the lr jumps, which the next step finds out.
    keys = (key for key in _changed_keys(group, saved) if key not in _LR_SCHEDULES)
    changes = [f"Changed {key} from {then[key]} to {now[key]}" for key in keys]
    for key, label in _SWITCHES.items():
        concerned = key != MASTER or is_half or MASTER in source.state
        if concerned and (on := COUNTER_OF[key] in group) != (COUNTER_OF[key] in saved):
            changes.append(f"{label} is now {'on' if on else 'off'}")
    return changes


def other_lr(group: Group, saved: Group) -> str | None:
    """Describe an lr that a checkpoint without names puts in place of the plan's, if it does."""
    planned, lr = Planned.of(group), saved.get("initial_lr", saved.get("lr"))
    if planned is None or planned.lr is None or lr is None:
        return None
    lr = float(lr) * saved.get("lr_scale", 1)
    same = math.isclose(lr, planned.lr, rel_tol=1e-6)
    return None if same else f"Its lr of {lr:g} replaces the plan's {planned.lr:g} in group"


def saved_values(group: Group, donor: Group | None, config_wins: bool) -> Group:
    """What `group` takes from a saved one, such as a scheduled lr."""
    if donor is None:
        return {}
    values = {}
    kept = {*_NEVER_CARRIED, *BACKEND_KEYS, *COUNTER_OF.values()}
    for key in _changed_keys(group, donor) if config_wins else ():
        kept.update(_DERIVED_FROM.get(key, (key,)))
        if key.endswith("option_schedules"):
            kept.update((Planned.of(group) or Planned()).options)
    for key in (key for key in donor if key not in kept):
        # A full distributed load turns tuples into lists.
        listed = isinstance(group.get(key), tuple) and isinstance(donor[key], list)
        values[key] = tuple(donor[key]) if listed else donor[key]
    return values


def _configured(group: Group) -> dict[str, Any]:
    """A group's settings before any schedule touched them."""
    if (planned := Planned.of(group)) is None:
        return {**group, "lr": group.get("initial_lr", group.get("lr"))}
    run = {"the run's schedule" if k == "schedule" else k: v for k, v in planned.run.items()}
    own = ("algorithm", "lr", "weight_decay", "schedule", "freeze_until", "freeze_from")
    settings = {key: getattr(planned, key) for key in own}
    settings |= {f"the rule's {key}": getattr(planned, key) for key in TEXT_KEYS}
    return {"option_schedules": None, **settings, **planned.options, **run}


def _changed_keys(group: Group, saved: Group) -> list[str]:
    if "planned" not in group:
        return []  # not built from a config, so the checkpoint's settings apply, as in torch
    return changed_settings(_configured(group), _configured(saved))
