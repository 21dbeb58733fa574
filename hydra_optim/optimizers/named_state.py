"""Loads optimizer state by parameter name, whatever the order and grouping that it was saved in."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.optimizers.attachment import layers
from hydra_optim.optimizers.fused.apex_checkpoints import to_torch_format
from hydra_optim.planning.comparing import changed_settings
from hydra_optim.planning.targets import BACKEND_KEYS
from hydra_optim.selection.wrappers import without_wrappers

StateDict = dict[str, Any]
Group = dict[str, Any]

FORMAT = 1
UNSTARTED = "unstarted"
SLOW_WEIGHT = "lookahead_slow"
LOOKAHEAD_STEP = "lookahead_step"

_NEVER_LOADED = {"params", "param_names", "param_shapes", "name", "planned", UNSTARTED} | {
    *BACKEND_KEYS
}
_DERIVED_FROM = {
    "lr": ("lr", "initial_lr", "max_lr", "min_lr"),
    "weight_decay": ("weight_decay", "initial_weight_decay"),
    "schedule": ("lr",),
    "freeze_until": ("lr", "frozen"),
    "freeze_from": ("lr", "frozen"),
}
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", SLOW_WEIGHT)
_APEX_ALGORITHMS = ("Adam", "AdamW", "FusedLAMB", "FusedNovoGrad")


class Aligned(dict[str, Any]):
    """A state dict that is known to fit its optimizer, position by position."""


@dataclass
class _Saved:
    """One parameter in a checkpoint."""

    name: str | None
    state: dict[str, Any]
    group: Group
    shape: tuple[int, ...] | None


def load_by_name(
    optimizer: Optimizer, state_dict: StateDict, load: Callable[[StateDict], None]
) -> None:
    """Rearrange `state_dict` to fit `optimizer`, and `load` it. A failure changes nothing."""
    # The user's hooks run here instead of in torch, so that they see what was saved.
    hooks = optimizer._optimizer_load_state_dict_pre_hooks
    for hook in hooks.values():
        state_dict = copy.copy(state_dict)
        state_dict = hook(optimizer, state_dict) or state_dict
    changes = ""
    if not isinstance(state_dict, Aligned):
        state_dict, changes = _align(optimizer, state_dict)
    optimizer._optimizer_load_state_dict_pre_hooks = OrderedDict()
    try:
        with _undone_on_error(optimizer):
            if changes:
                warn(f"The optimizer state comes from another plan. {changes}")
            load(state_dict)
    finally:
        optimizer._optimizer_load_state_dict_pre_hooks = hooks


@contextlib.contextmanager
def _undone_on_error(optimizer: Optimizer) -> Iterator[None]:
    # A load replaces the state and the groups rather than editing them, so references suffice.
    before = [(layer, dict(vars(layer))) for layer in layers(optimizer)]
    try:
        yield
    except BaseException:
        for layer, attributes in before:
            vars(layer).update(attributes)
        raise


def _align(optimizer: Optimizer, state_dict: Any) -> tuple[Aligned, str]:
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        found = some(map(str, state_dict)) if isinstance(state_dict, Mapping) else type(state_dict)
        raise ConfigError(
            f"This is not an optimizer's state dict: expected state and param_groups, got {found}."
        )
    groups = optimizer.param_groups
    if all(group.get("planned", {}).get("algorithm") in _APEX_ALGORITHMS for group in groups):
        state_dict = to_torch_format(optimizer, dict(state_dict))
    saved = list(_read(state_dict))
    by_name = all(entry.name for entry in saved) and all("param_names" in g for g in groups)
    sources = (
        _match_names(groups, saved) if by_name else _match_positions(groups, saved, state_dict)
    )

    ids = {index for group in state_dict["param_groups"] for index in group["params"]}
    # Some optimizers keep entries of their own beside the parameters'.
    state = {key: copy.deepcopy(v) for key, v in state_dict["state"].items() if key not in ids}
    aligned = Aligned(state_dict, state=state, param_groups=[])
    changed: dict[str, list[str]] = {}
    position = 0
    for group, members in zip(groups, sources, strict=True):
        donor = None
        for offset, (parameter, source) in enumerate(zip(group["params"], members, strict=True)):
            name = (
                group["param_names"][offset] if "param_names" in group else f"#{position + offset}"
            )
            if source is None:
                changed.setdefault("Appeared, with no state", []).append(name)
                continue
            _check_shape(name, parameter, source)
            if not _same_algorithm(group, source.group):
                if not by_name:
                    raise ConfigError(
                        f"The state of {name} was saved by another kind of optimizer."
                    )
                changed.setdefault("Changed optimizer, so state starts again", []).append(name)
                continue
            donor = donor or source.group
            for change in _changes(group, source.group) if by_name else ():
                changed.setdefault(change, []).append(name)
            if entry := _fitted(source, parameter, group):
                state[position + offset] = entry
        packed = _merged(group, donor, members, by_name)
        packed["params"] = list(range(position, position + len(members)))
        aligned["param_groups"].append(packed)
        position += len(members)
    used = {id(source) for members in sources for source in members}
    if vanished := [str(entry.name) for entry in saved if id(entry) not in used]:
        changed["Vanished"] = vanished
    return aligned, " ".join(f"{what}: {some(names)}." for what, names in changed.items())


def _read(state_dict: Mapping[str, Any]) -> Iterator[_Saved]:
    for group in state_dict["param_groups"]:
        if (version := group.get("planned", {}).get("format", FORMAT)) > FORMAT:
            raise ConfigError(f"This optimizer state has format {version}. Upgrade hydra_optim.")
        ids, unstarted = group["params"], set(group.get(UNSTARTED, ()))
        # torch.distributed.checkpoint uses names as ids, and regroups without the other lists.
        distributed = all(isinstance(index, str) for index in ids)
        names = ids if distributed else group.get("param_names", [None] * len(ids))
        shapes = dict(
            zip(group.get("param_names", ()), group.get("param_shapes", ()), strict=False)
        )
        for index, name in zip(ids, names, strict=True):
            entry = dict(state_dict["state"].get(index, {}))
            if distributed:
                _check_complete(name, entry, group, name in unstarted)
            if name in unstarted:
                entry = {key: value for key, value in entry.items() if key == SLOW_WEIGHT}
            yield _Saved(name, entry, group, tuple(shapes[name]) if name in shapes else None)


def _check_complete(name: str, entry: dict[str, Any], group: Group, unstarted: bool) -> None:
    if UNSTARTED in group and not unstarted and not entry.keys() - {SLOW_WEIGHT}:
        raise ConfigError(
            f"The distributed checkpoint has state for {name}, but none was read. "
            "Call optimizer.zero_grad() before get_state_dict()."
        )
    if group.get(LOOKAHEAD_STEP) and SLOW_WEIGHT not in entry:
        raise ConfigError(
            f"The slow weights of {name} were not read from the distributed checkpoint. "
            "Lookahead needs flatten_optimizer_state_dict=False."
        )


def _match_names(groups: list[Group], saved: list[_Saved]) -> list[list[_Saved | None]]:
    ours = [name for group in groups for name in group["param_names"]]
    theirs = {str(entry.name): entry for entry in saved}
    if theirs.keys().isdisjoint(ours) or "planned" not in saved[0].group:
        # Hand-built optimizers keep what DDP and others put into names.
        theirs = {_bare(name): entry for name, entry in theirs.items()} | theirs
    if theirs.keys().isdisjoint(ours):
        raise ConfigError(
            f"This optimizer state is from another model: it has {some(theirs)}, "
            f"and this one has {some(ours)}."
        )
    return [[theirs.get(name) for name in group["param_names"]] for group in groups]


def _bare(name: str) -> str:
    return without_wrappers(name).removeprefix("module.")


def _match_positions(
    groups: list[Group], saved: list[_Saved], state_dict: Mapping[str, Any]
) -> list[list[_Saved | None]]:
    ours = [len(group["params"]) for group in groups]
    theirs = [len(group["params"]) for group in state_dict["param_groups"]]
    if ours != theirs:
        raise ConfigError(
            f"This optimizer state has no names, and its groups hold {theirs} tensors where ours "
            f"hold {ours}. Load it with rules that give the same groups."
        )
    remaining = iter(saved)
    return [[next(remaining) for _ in range(size)] for size in ours]


def _check_shape(name: str, parameter: Tensor, source: _Saved) -> None:
    moments = (source.state.get(key) for key in _ELEMENTWISE)
    shapes = [tuple(m.shape) for m in moments if isinstance(m, Tensor) and m.ndim]
    for shape in shapes if source.shape is None else [source.shape]:
        if shape != tuple(parameter.shape):
            raise ConfigError(
                f"This optimizer state is from another model: {name} has shape "
                f"{list(parameter.shape)}, and was saved with {list(shape)}."
            )


def _same_algorithm(group: Group, saved: Group) -> bool:
    if "planned" in group and "planned" in saved:
        names = {group["planned"]["algorithm"], saved["planned"]["algorithm"]}
        return len(names) == 1 or names == {"Adam", "AdamW"}
    return all((key in group) == (key in saved) for key in ("betas", "momentum", "alpha", "rho"))


def _configured(group: Group) -> dict[str, Any]:
    """A group's settings before any schedule touched them."""
    if "planned" not in group:
        return {**group, "lr": group.get("initial_lr", group.get("lr"))}
    planned = group["planned"]
    return {**{key: planned[key] for key in ("algorithm", *_DERIVED_FROM)}, **planned["options"]}


def _changed_keys(group: Group, saved: Group) -> list[str]:
    if "planned" not in group:
        return []  # not built from a config, so the checkpoint's settings apply, as in torch
    return changed_settings(_configured(group), _configured(saved))


def _changes(group: Group, saved: Group) -> list[str]:
    now, then = _configured(group), _configured(saved)
    changes = [
        f"Changed {key}" if key == "schedule" else f"Changed {key} from {then[key]} to {now[key]}"
        for key in _changed_keys(group, saved)
    ]
    if (LOOKAHEAD_STEP in group) != (LOOKAHEAD_STEP in saved):
        changes.append(f"Lookahead is now {'on' if LOOKAHEAD_STEP in group else 'off'}")
    return changes


def _merged(
    group: Group, donor: Group | None, members: list[_Saved | None], by_name: bool
) -> Group:
    """`group` with the saved running values, but for settings that the config has changed."""
    merged = {key: value for key, value in group.items() if key != "step"}
    if LOOKAHEAD_STEP in group:
        merged[LOOKAHEAD_STEP] = max(m.group.get(LOOKAHEAD_STEP, 0) if m else 0 for m in members)
    if donor is None:
        return merged | ({"step": group["step"] * 0} if "step" in group else {})
    kept = _NEVER_LOADED | {LOOKAHEAD_STEP}
    for key in _changed_keys(group, donor) if by_name else ():
        kept |= set(_DERIVED_FROM.get(key, (key,)))
    return merged | {key: value for key, value in donor.items() if key not in kept}


def _fitted(source: _Saved, parameter: Tensor, group: Group) -> dict[str, Any]:
    """A copy of the saved state, laid out in memory as `parameter` is: fused kernels assume so."""
    entry = {}
    for key, value in source.state.items():
        if key == SLOW_WEIGHT and LOOKAHEAD_STEP not in group:
            continue
        elementwise = isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim
        if elementwise and not value.is_sparse and type(value) is type(parameter.data):
            entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value.detach())
        elif isinstance(value, Tensor):
            entry[key] = value.detach().to(
                parameter.device if elementwise else value.device, copy=True
            )
        else:
            entry[key] = copy.deepcopy(value)
    return entry
