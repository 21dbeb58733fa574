"""Loads optimizer state by parameter name, whatever the order and the grouping."""

import contextlib
import copy
import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers.attachment import Attachment, built_parts, loop_of
from hydra_optim.optimizers.groups import (
    MASTER,
    MOMENT_KEYS,
    Entry,
    Group,
    StateDict,
    parameters,
)
from hydra_optim.optimizers.members import with_present_names
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.stages.master_weights import MASTER_STEP, master_of
from hydra_optim.optimizers.state.apex_checkpoints import ALGORITHMS, to_torch_format
from hydra_optim.optimizers.state.config_changes import (
    LEFT_MUONS_ADAMW,
    describe_changes,
    other_lr,
    saved_values,
)
from hydra_optim.optimizers.state.format import (
    ROUNDING_STEP,
    Saved,
    read_saved,
    read_stages_notes,
    restore_generator,
)
from hydra_optim.optimizers.state.matching import (
    check_shape,
    match_names,
    match_positions,
    our_names,
)
from hydra_optim.optimizers.state.regroup import Regrouped, regroup
from hydra_optim.optimizers.update.rounding import rounding_of, state_dtype
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.traits import traits_of

_HOOK_TABLES = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
_PIN_RULES = (
    " If you have changed nothing but the version of hydra_optim, then a role now selects other "
    "parameters. To keep the old plan, train with the config that hydra_optim.pin_rules(cfg, "
    "this_state) gives."
)
_KEEP_ON_MUON = " To leave them where they were, give Muon's rule options: {use_fallback: false}."
_ADOPT = (
    " The state has no names, so it was matched by position. To keep the config's settings, load "
    "the state into the optimizer that saved it, and call hydra_optim.adopt(optimizer, "
    "old_optimizer)."
)


class Aligned(dict[str, Any]):
    """A state dict that is known to fit its optimizer, position by position."""

    sources: Sequence[tuple[int, Group]] = ()
    """Pairs of a group's index and a saved group that its state comes from."""
    notes: Mapping[str, Any] = {}
    """What the stages saved beside the parameters' state."""


def load(
    optimizer: Optimizer,
    state_dict: StateDict,
    sharding: Sharding,
    load_aligned: Callable[[StateDict], None],
) -> None:
    """Rearrange `state_dict` to fit `optimizer`, and load it. A failure changes nothing."""
    # The user's hooks run here instead of in torch, so that they see what was saved and loaded.
    tables = {name: getattr(optimizer, name) for name in _HOOK_TABLES}
    pre_hooks, post_hooks = tables.values()
    for hook in pre_hooks.values():
        state_dict = copy.copy(state_dict)
        state_dict = hook(optimizer, state_dict) or state_dict
    if is_checkpoint := not isinstance(state_dict, Aligned):
        state_dict, changes = _align(optimizer, state_dict, sharding)
        if changes:
            warn(f"The optimizer state comes from another plan. {changes}")
    with undone_on_error(optimizer):
        vars(optimizer).update({name: OrderedDict() for name in tables})
        load_aligned(state_dict)
        vars(optimizer).update(tables)
    if sources := getattr(state_dict, "sources", ()):
        steps = functools.partial(steps_taken, state_dict)
        jumps = loop_of(optimizer).checks.jumps
        jumps.expect(optimizer.param_groups, sources, steps, new_peaks_are_known=is_checkpoint)
    for hook in post_hooks.values():
        hook(optimizer)


def steps_taken(state_dict: StateDict) -> int | None:
    entries = (entry for entry in state_dict["state"].values() if isinstance(entry, Mapping))
    counts = (each.get("step") for each in (*entries, *state_dict["param_groups"]))
    return max((int(count) for count in counts if count is not None), default=None)


@contextlib.contextmanager
def undone_on_error(optimizer: Optimizer) -> Iterator[None]:
    # A load replaces the state and the groups rather than editing them, so references suffice.
    owners: list[Any] = [*layers(optimizer), *built_parts(optimizer).values()]
    before = [(owner, type(owner), dict(vars(owner))) for owner in owners]
    try:
        yield
    except BaseException:
        for owner, cls, attributes in before:
            owner.__class__ = cls
            vars(owner).clear()
            vars(owner).update(attributes)
        raise


def _align(optimizer: Optimizer, state_dict: Any, sharding: Sharding) -> tuple[Aligned, str]:
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        found = some(map(str, state_dict)) if isinstance(state_dict, Mapping) else type(state_dict)
        raise ConfigError(
            f"This is not an optimizer's state dict: expected state and param_groups, got {found}."
        )
    groups = _as_named_now(optimizer.param_groups, state_dict["param_groups"], sharding)
    if all((Planned.of(group) or Planned()).algorithm in ALGORITHMS for group in groups):
        state_dict = to_torch_format(dict(state_dict))
    saved = list(read_saved(state_dict, our_names(groups, state_dict["param_groups"])))
    by_name = all(entry.name for entry in saved) and all("param_names" in g for g in groups)
    matches = match_names(groups, saved) if by_name else match_positions(groups, saved, state_dict)
    sources = {
        weight: source
        for group, members in zip(groups, matches, strict=True)
        for weight, source in zip(group["params"], members, strict=True)
        if source
    }
    # No config states the settings of a group that was added by hand, so the checkpoint's apply.
    planned = loop_of(optimizer).planned_groups or len(groups)
    added = set(map(id, optimizer.param_groups[planned:]))

    def carry(group: Group, donor: Group | None) -> Group:
        return saved_values(group, donor, config_wins=by_name and id(group) not in added)

    regrouped = regroup(optimizer.param_groups, sources, carry)
    restarted = set(regrouped.restarted)
    changes = _changes(groups, sources, restarted, by_name, sharding, planned)
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=False):
        if not by_name and (change := other_lr(group, saved_group)):
            changes[change].append(repr(group["name"]))
    used = set(map(id, sources.values()))
    if vanished := [str(entry.name) for entry in saved if id(entry) not in used]:
        changes["Saved, but not in this optimizer"] = vanished
    report = " ".join(f"{what}: {some(names)}." for what, names in changes.items())

    ids = {index for group in state_dict["param_groups"] for index in group["params"]}
    own_entries = {key: value for key, value in state_dict["state"].items() if key not in ids}
    aligned = Aligned(state_dict, **as_aligned(optimizer, regrouped, own_entries, sharding))
    aligned.sources = regrouped.sources if not report or by_name else ()
    aligned.notes = read_stages_notes(state_dict["param_groups"])
    advice = _KEEP_ON_MUON if changes.keys() == {LEFT_MUONS_ADAMW} else _PIN_RULES
    return aligned, report and report + (advice if by_name else _ADOPT)


def _as_named_now(groups: list[Group], saved: list[Group], sharding: Sharding) -> list[Group]:
    """The groups under their present names, or those of the build if the checkpoint has those."""
    groups = [group | sharding.saved_members(group) for group in groups]
    now = with_present_names(groups, sharding)
    theirs, built, present = (
        {name for group in each for name in group.get("param_names", ())}
        for each in (saved, groups, now)
    )
    return groups if theirs == built != present else now


def _changes(
    groups: list[Group],
    sources: dict[Tensor, Saved],
    restarted: set[Tensor],
    by_name: bool,
    sharding: Sharding,
    planned_groups: int,
) -> dict[str, list[str]]:
    """The names under each change. Raises a ConfigError for state that cannot be theirs."""
    changes = defaultdict(list)
    for position, group in enumerate(groups):
        weights, is_planned = group["params"], by_name and position < planned_groups
        names = group.get("param_names") or [f"tensor {index}" for index in range(len(weights))]
        for name, weight in zip(names, weights, strict=True):
            if (source := sources.get(weight)) is None:
                changes["Not saved, so starting with no state"].append(name)
                continue
            check_shape(name, weight, source, sharding)
            if weight not in restarted:
                is_half = weight.dtype in HALF
                for change in describe_changes(group, source, is_half) if is_planned else ():
                    changes[change].append(name)
            elif by_name:
                changes["Changed optimizer, so state starts again"].append(name)
            else:
                raise ConfigError(
                    f"The state of {name} was saved by another kind of optimizer. Use the "
                    "optimizer that saved it, or do not load this state."
                )
    return changes


def as_aligned(
    optimizer: Optimizer, regrouped: Regrouped, own_entries: Mapping[Any, Any], sharding: Sharding
) -> Aligned:
    """A state dict with copies of the tensors. `own_entries` is state that is no parameter's."""
    state, groups, positions = copy.deepcopy(dict(own_entries)), [], itertools.count()
    live = optimizer.state
    for group, rounding_step in zip(regrouped.groups, regrouped.rounding_steps, strict=True):
        ids = [next(positions) for _ in group["params"]]
        for index, weight in zip(ids, group["params"], strict=True):
            if weight in regrouped.entries and sharding.holds(weight):
                state[index] = _copied(regrouped.entries[weight], weight, live.get(weight, {}))
        rounded = {ROUNDING_STEP: rounding_step} if rounding_step else {}
        groups.append(group | {"params": ids} | rounded)
    aligned = Aligned(state=state, param_groups=groups)
    aligned.sources = regrouped.sources
    return aligned


def _copied(saved: Entry, weight: Tensor, live: Mapping[str, Any]) -> Entry:
    """A copy of the entry, laid out in memory as `weight` is, so that no step need copy it again.

    A distributed load writes into the optimizer's own tensors, and those need no second copy.
    """
    entry = {}
    for key, value in saved.items():
        elementwise = isinstance(value, Tensor) and value.shape == weight.shape and value.ndim
        if elementwise and value is live.get(key):
            entry[key] = value
        elif elementwise and not value.is_sparse and type(value) is type(weight.data):
            entry[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value.detach())
        elif isinstance(value, Tensor):
            device = weight.device if elementwise else value.device
            entry[key] = value.detach().to(device, copy=True)
        else:
            entry[key] = copy.deepcopy(value)
    return entry


def restore(optimizer: Optimizer, attachment: Attachment, aligned: StateDict) -> None:
    """Run the class's own loader, and put right what torch's spoils or leaves out."""
    weights, entries, groups = parameters(optimizer), aligned["state"], aligned["param_groups"]
    masters = {}
    for index, weight in enumerate(weights):
        if MASTER in (entry := entries.get(index, {})):
            if weight.dtype in HALF:
                masters[weight] = master_of(weight, entry)
            del entry[MASTER]
            if not entry:
                del entries[index]
        if attachment.initial_keys:  # such a class cannot step a parameter that has no state
            own = optimizer.state.get(weight, {})
            entries.setdefault(index, {key: own[key] for key in own if key != MASTER})
    restore_generator(optimizer, groups)
    attachment.rounding_step = max(group.pop(ROUNDING_STEP, 0) for group in groups)
    type(optimizer).load_state_dict(optimizer, aligned)

    rounding, keeps_fp32 = rounding_of(optimizer), traits_of(optimizer).keeps_fp32_state
    on_masters = rounding == "master"
    for index, weight in enumerate(weights):
        dtype = state_dtype(weight.dtype, rounding)
        for key, value in entries.get(index, {}).items():
            if _is_spoilt_by_torch(key, value, weight):
                optimizer.state[weight][key] = value
            elif keeps_fp32 and isinstance(value, Tensor) and value.ndim:
                optimizer.state[weight][key] = value.to(weight.device)
            elif dtype != weight.dtype and (key != "step" if on_masters else key in MOMENT_KEYS):
                optimizer.state[weight][key] = _cast(value, weight.device, dtype)
    # Before the first step a master is only its weight, and would make the state look started.
    for weight, master in masters.items() if any(g.get(MASTER_STEP) for g in groups) else ():
        optimizer.state[weight][MASTER] = master


def _cast(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """As torch's loader does, but to another dtype than the weight's."""
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if type(value) in (list, tuple):
        return type(value)(_cast(item, device, dtype) for item in value)
    return value


def _is_spoilt_by_torch(key: str, value: Any, weight: Tensor) -> bool:
    """torch's loader garbles text, and rounds scalars and counters to the weight's dtype."""
    if isinstance(value, Tensor) and key != "step" and value.dtype != weight.dtype:
        scalar = value.ndim == 0 and weight.ndim > 0
        return scalar or (not value.is_floating_point() and value.device == weight.device)
    return isinstance(value, str)
