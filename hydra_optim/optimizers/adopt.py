"""Takes over the state of a hand-built optimizer."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers.groups import Group, parameters
from hydra_optim.optimizers.state.apex_checkpoints import ALGORITHMS, to_torch_format
from hydra_optim.optimizers.state.config_changes import state_carries
from hydra_optim.optimizers.state.format import (
    COUNTER_OF,
    ROUNDING_STEP,
    SLOW_WEIGHT,
    StateDict,
    read_saved,
)
from hydra_optim.optimizers.state.transfer import running_values
from hydra_optim.planning.diff import as_list, hyperparameters
from hydra_optim.planning.optimizer_wrappers import innermost, layers
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.traits import algorithm


class Source(NamedTuple):
    """What the old optimizer has for one tensor."""

    part: Optimizer
    group: Group
    state: dict[str, Any]


def adopt(optimizer: Optimizer, old_optimizer: Optimizer | Sequence[Optimizer]) -> None:
    """Give `optimizer` a copy of the state of `old_optimizer`, tensor by tensor.

    The groups need not agree, and the settings stay those of the plan. For a stock checkpoint,
    load it into the old optimizer first.

    Args:
        optimizer: What `build_optimizer` gave, or a trainer's wrapper around it.
        old_optimizer: An optimizer over the same parameters, or a list of them.

    Raises:
        ConfigError: For another algorithm or another model. Nothing has changed then.

    >>> import hydra_optim, torch
    >>> model = torch.nn.Linear(2, 2)
    >>> old = torch.optim.AdamW(model.parameters())
    >>> model(torch.ones(2)).sum().backward()
    >>> old.step()
    >>> optimizer = hydra_optim.build_optimizer(model, hydra_optim.compose())
    >>> adopt(optimizer, old)
    >>> int(optimizer.state[model.bias]["step"])
    1
    """
    wrapped = list(layers(optimizer)) if isinstance(optimizer, Optimizer) else []
    if not any("_attachment" in vars(layer) for layer in wrapped):
        raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
    ours = next(layer for layer in wrapped if vars(layer).keys() & {"_parts", "_attachment"})
    olds = as_list(old_optimizer, "old_optimizer")
    sources = {tensor: source for old in olds for tensor, source in _read(old)}
    if sources.keys().isdisjoint(parameters(ours)):
        raise ConfigError(
            "The old optimizer is of another model: it has none of these tensors. Build both "
            "over one model, and load the old checkpoint into the old optimizer."
        )
    state_dict = _regrouped(ours, sources)
    _warn_of_gaps(ours, sources)
    ours.load_state_dict(state_dict)
    for part in innermost(ours):
        for old in {sources[tensor].part for tensor in parameters(part) if tensor in sources}:
            for key in vars(part).keys() & vars(old).keys() & {ROUNDING_STEP, "generator"}:
                vars(part)[key] = copy.deepcopy(vars(old)[key])


def _read(old: Optimizer) -> Iterator[tuple[Tensor, Source]]:
    saved, parts = old.state_dict(), innermost(old)
    if not {"state", "param_groups"} <= saved.keys():
        raise ConfigError(
            f"{type(old).__name__} keeps state in its own way. Pass the optimizer inside it."
        )
    if all(algorithm(part) in ALGORITHMS for part in parts):
        saved = to_torch_format(saved)
    homes = {tensor: part for part in parts for tensor in parameters(part)}
    for tensor, entry in zip(parameters(old), read_saved(saved, {}), strict=True):
        yield tensor, Source(homes[tensor], entry.group, entry.state)


def _regrouped(ours: Optimizer, sources: dict[Tensor, Source]) -> StateDict:
    """The old state, as `ours` would have saved it. Loading that copies it, or changes nothing."""
    homes = {tensor: part for part in innermost(ours) for tensor in parameters(part)}
    index_of = {tensor: index for index, tensor in enumerate(parameters(ours))}
    state: dict[Any, Any] = {}
    groups = []
    for group in ours.param_groups:
        part, donors = homes[group["params"][0]], []
        for name, tensor in zip(group["param_names"], group["params"], strict=True):
            if source := sources.get(tensor):
                _refuse_another_algorithm(name, part, group, source)
                state[index_of[tensor]] = source.state
                donors.append(source.group)
        old_parts = dict.fromkeys(sources[t].part for t in parameters(part) if t in sources)
        for old in old_parts:  # some keep entries of their own beside the parameters'
            state |= {key: value for key, value in old.state.items() if isinstance(key, str)}
        counts = {
            key: max(source.group.get(key, 0) for source in sources.values())
            for key in group.keys() & COUNTER_OF.values()
        }
        # Without our own shapes, the load checks those of the old state.
        saved = {key: value for key, value in group.items() if key not in ("step", "param_shapes")}
        saved |= running_values(part, donors, old_parts) | counts
        groups.append(saved | {"params": [index_of[tensor] for tensor in group["params"]]})
    return {"state": state, "param_groups": groups}


def _refuse_another_algorithm(name: str, part: Optimizer, group: Group, source: Source) -> None:
    then = Planned(
        algorithm=algorithm(source.part), options=hyperparameters(source.group, source.part)
    )
    if not state_carries(group, source.group | then.as_entry()):
        now = algorithm(part)
        what = now if now != then.algorithm else f"{now} with options that need more state"
        raise ConfigError(
            f"{name} was trained by {then.algorithm}, and {what} cannot go on from that state. "
            "hydra_optim.export(model, old_optimizer) gives a config that can."
        )


def _warn_of_gaps(ours: Optimizer, sources: dict[Tensor, Source]) -> None:
    names = {
        tensor: name
        for group in ours.param_groups
        for tensor, name in zip(group["params"], group["param_names"], strict=True)
    }
    if new := [name for tensor, name in names.items() if tensor not in sources]:
        warn(f"Not in the old optimizer, so with no state: {some(new)}.")
    if lost := sum(tensor not in names and bool(sources[tensor].state) for tensor in sources):
        warn(f"The state of {lost} of the old optimizer's tensors is left: the plan trains none.")
    had_lookahead = any(SLOW_WEIGHT in source.state for source in sources.values())
    if had_lookahead and COUNTER_OF[SLOW_WEIGHT] not in ours.param_groups[0]:
        warn("The old optimizer's slow weights are left, because lookahead.k is not set.")
