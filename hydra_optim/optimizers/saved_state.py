"""Reads a saved state dict, and finds each parameter in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.selection.wrappers import without_wrappers

StateDict = dict[str, Any]
Group = dict[str, Any]

FORMAT = 1
UNSTARTED = "unstarted"
SLOW_WEIGHT = "lookahead_slow"
LOOKAHEAD_STEP = "lookahead_step"
SCHEDULED_STEP = "scheduled_step"

_TIMM_SLOW_WEIGHT = "lookahead_slow_buff"
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", SLOW_WEIGHT)


@dataclass
class Saved:
    """One parameter in a checkpoint."""

    name: str | None
    state: dict[str, Any]
    group: Group
    shape: tuple[int, ...] | None


def read_saved(state_dict: Mapping[str, Any]) -> Iterator[Saved]:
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
            if _TIMM_SLOW_WEIGHT in entry:
                entry[SLOW_WEIGHT] = entry.pop(_TIMM_SLOW_WEIGHT)
            if distributed:
                _check_complete(name, entry, group, name in unstarted)
            if name in unstarted:
                entry = {key: value for key, value in entry.items() if key == SLOW_WEIGHT}
            yield Saved(name, entry, group, tuple(shapes[name]) if name in shapes else None)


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


def match_names(groups: list[Group], saved: list[Saved]) -> list[list[Saved | None]]:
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


def match_positions(
    groups: list[Group], saved: list[Saved], state_dict: Mapping[str, Any]
) -> list[list[Saved | None]]:
    ours = [len(group["params"]) for group in groups]
    theirs = [len(group["params"]) for group in state_dict["param_groups"]]
    if ours != theirs:
        raise ConfigError(
            f"This optimizer state has no names, and its groups hold {theirs} tensors where ours "
            f"hold {ours}. Load it with rules that give the same groups."
        )
    remaining = iter(saved)
    return [[next(remaining) for _ in range(size)] for size in ours]


def check_shape(name: str, parameter: Tensor, source: Saved) -> None:
    moments = (source.state.get(key) for key in _ELEMENTWISE)
    shapes = [tuple(m.shape) for m in moments if isinstance(m, Tensor) and m.ndim]
    for shape in shapes if source.shape is None else [source.shape]:
        if shape != tuple(parameter.shape):
            raise ConfigError(
                f"This optimizer state is from another model: {name} has shape "
                f"{list(parameter.shape)}, and was saved with {list(shape)}."
            )
