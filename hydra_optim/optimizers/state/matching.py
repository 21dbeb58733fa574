"""Finds each of an optimizer's parameters among those of a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.optimizers.groups import COUNTER_OF, MOMENT_KEYS, Group
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.state.format import Saved, is_distributed
from hydra_optim.planning.planned import Planned
from hydra_optim.selection.model.wrappers import bare_name


def our_names(groups: list[Group], saved: list[Group]) -> dict[str, str]:
    """What we call each id of a distributed checkpoint.

    Its ids are names in the module that the trainer saved, which may hold the one that we planned.
    """
    ids = [index for group in saved if is_distributed(group) for index in group["params"]]
    ours = [name for group in groups for name in group.get("param_names", ())]
    if not ids or set(ids) == set(ours):
        return {}
    if [g.get("param_names") for g in saved] == [g.get("param_names") for g in groups]:
        return dict(zip(ids, ours, strict=True)) if len(ids) == len(ours) else {}
    prefixes = [ids[0].removesuffix(name) for name in ours if f".{ids[0]}".endswith(f".{name}")]
    options = ({index: index.removeprefix(prefix) for index in ids} for prefix in prefixes)
    return max(options, key=lambda names: len({*names.values()} & {*ours}), default={})


def match_names(groups: list[Group], saved: list[Saved]) -> list[list[Saved | None]]:
    ours = [name for group in groups for name in group["param_names"]]
    theirs = {str(entry.name): entry for entry in saved}
    if theirs.keys().isdisjoint(ours) or Planned.of(saved[0].group) is None:
        # Hand-built optimizers keep what DDP and others put into names.
        theirs = {bare_name(name): entry for name, entry in theirs.items()} | theirs
    if theirs.keys().isdisjoint(ours):
        raise ConfigError(
            f"This optimizer state is from another model: it has {some(theirs)}, "
            f"and this one has {some(ours)}."
        )
    return [[theirs.get(name) for name in group["param_names"]] for group in groups]


def match_positions(
    groups: list[Group], saved: list[Saved], state_dict: Mapping[str, Any]
) -> list[list[Saved | None]]:
    ours = [len(group["params"]) for group in groups]
    theirs = [len(group["params"]) for group in state_dict["param_groups"]]
    if ours != theirs:
        raise ConfigError(
            f"This optimizer state has no names, and its groups hold {theirs} tensors, while those "
            f"of this optimizer hold {ours}. Load it into the optimizer that saved it, and call "
            "hydra_optim.adopt(optimizer, old_optimizer)."
        )
    remaining = iter(saved)
    return [[next(remaining) for _ in range(size)] for size in ours]


def check_shape(name: str, parameter: Tensor, source: Saved, sharding: Sharding) -> None:
    def shapes(keys: Iterable[str]) -> list[tuple[int, ...]]:
        values = map(source.state.get, keys)
        return [tuple(value.shape) for value in values if isinstance(value, Tensor) and value.ndim]

    found, wanted = shapes((*MOMENT_KEYS, *COUNTER_OF)), tuple(parameter.shape)
    # Some classes' moments have another shape. And a recorded shape may be from before a resize.
    if source.shape is not None and sharding.keeps_shapes:
        found = [] if set(shapes(MOMENT_KEYS)) == {wanted} else [source.shape]
    for shape in found if sharding.holds(parameter) else ():
        if shape != wanted:
            raise ConfigError(
                f"This optimizer state is from another model: {name} has shape "
                f"{list(wanted)}, and was saved with {list(shape)}."
            )
