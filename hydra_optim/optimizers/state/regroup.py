"""Gives each parameter its earlier state, whatever its group was.

A load, `adopt` and `replan` differ only in where the state comes from, and in which of the earlier
groups' values go on.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.groups import (
    AVERAGE_DECAY,
    COUNTER_OF,
    SCHEDULED_STEP,
    USE_MUON,
    Entry,
    Group,
)
from hydra_optim.optimizers.state.config_changes import leaves_muons_adamw, state_carries
from hydra_optim.optimizers.state.format import GENERATOR, Saved
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import BACKEND_KEYS, signature_of
from hydra_optim.planning.traits import traits_of

Carry = Callable[[Group, Group | None], Group]
"""The values that a group takes from the earlier group of its members, if they have one."""

BY_HAND = "by_hand"
"""Marks a source's group whose `planned` has its present values, since no plan made it."""

_SETTINGS = {"lr", "weight_decay", "betas", "momentum", "decoupled_weight_decay", *BACKEND_KEYS}
_NOT_THE_CLASSES = {
    *("step", "frozen", BY_HAND, SCHEDULED_STEP, AVERAGE_DECAY, *COUNTER_OF.values()),  # ours
    *("lr_scale", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"),  # schedulers'
}


@dataclass
class Regrouped:
    groups: list[Group] = field(default_factory=list)
    """The new group dicts, which hold the same parameters."""
    rounding_steps: list[int] = field(default_factory=list)
    entries: dict[Tensor, Entry] = field(default_factory=dict)
    """The new state entries. Their tensors are those of the sources, not copies."""
    restarted: list[Tensor] = field(default_factory=list)
    """The weights whose state their new optimizer cannot use. They keep only their copies."""
    sources: list[tuple[int, Group]] = field(default_factory=list)
    """Pairs of a group's index and an earlier group in which some of its members have trained."""


def regroup(groups: Sequence[Group], sources: Mapping[Tensor, Saved], carry: Carry) -> Regrouped:
    result = Regrouped()
    earlier = list({id(source.group): source.group for source in sources.values()}.values())
    has_trained = any(  # a copy of the weights is there before the first step
        key not in COUNTER_OF or source.group.get(COUNTER_OF[key])
        for source in sources.values()
        for key in source.state
    )
    for index, group in enumerate(groups):
        donors = []
        for weight in filter(sources.__contains__, group["params"]):
            source = sources[weight]
            if leaves_muons_adamw(group, source):
                # It is no donor, since the values of Muon's group mean other things here.
                state = {key: value for key, value in source.state.items() if key != USE_MUON}
                source, carries = replace(source, state=state), True
            elif carries := state_carries(group, source.group):
                donors.append(source)
            else:
                result.restarted.append(weight)
            if entry := {
                key: value
                for key, value in source.state.items()
                if (COUNTER_OF[key] in group if key in COUNTER_OF else carries)
            }:
                result.entries[weight] = entry
        for each in {id(donor.group): donor.group for donor in donors}.values():
            if has_trained or "initial_lr" in each:  # plain SGD has no state to show it
                result.sources.append((index, each))
        # A group has one step count; where members differ, that of the furthest is the safest.
        donor = max((each.group for each in donors), key=_step_count, default=None)
        counts = {
            key: max((each.get(key, 0) for each in earlier), default=0)
            for key in group.keys() & COUNTER_OF.values()
        }
        reset = {"step": group["step"] * 0} if "step" in group else {}
        result.groups.append(group | reset | counts | carry(group, donor))
        result.rounding_steps.append(max((each.rounding_step for each in donors), default=0))
    return result


def _step_count(group: Group) -> float:
    return float(group.get("step", 0))


def running_values(parts: Collection[Optimizer], old_parts: Collection[Optimizer]) -> Carry:
    """What `adopt` and `replan` carry into a group, whose settings stay those of the plan.

    They carry only the running values that steps write into a group, as those of Prodigy and of
    schedule-free classes do.
    """
    part_of = {id(group): part for part in parts for group in part.param_groups}

    def carry(group: Group, donor: Group | None) -> Group:
        part = part_of[id(group)]
        alike = [old for old in old_parts if type(old) is type(part)]
        own = {k: donor[k] for k in ("step", GENERATOR) if k in donor} if donor else {}
        count = {key: value * 1 if key == "step" else value for key, value in own.items()}
        if traits_of(part).kernel or not (donor or alike):
            return count
        source = donor or alike[0].param_groups[0]
        planned = None if source.get(BY_HAND) else Planned.of(source)
        at_first = (alike[0].defaults if alike else {}) | (planned.options if planned else {})
        keys = {key for key in part.defaults.keys() & source if _has_moved(key, source, at_first)}
        if traits_of(part).sets_own_step_size or (donor and planned is None):
            keys |= _made_by_steps(part, source)
        settings = {*_SETTINGS, *signature_of(type(part))[0], *traits_of(part).group_options}
        return count | {key: source[key] for key in keys - settings - {"step"}}

    return carry


def _has_moved(key: str, group: Group, at_first: Mapping[str, Any]) -> bool:
    now, then = group[key], at_first.get(key)
    return isinstance(now, Tensor) or isinstance(then, Tensor) or bool(now != then)


def _made_by_steps(part: Optimizer, group: Group) -> set[str]:
    """Numbers that appear in a group only with the first step, as Prodigy's `d_numerator` does."""
    return {
        key
        for key, value in group.items()
        if isinstance(value, int | float | Tensor) and key not in part.defaults
        if not (key in _NOT_THE_CLASSES or key.startswith(("initial_", "lookahead_")))
    }
