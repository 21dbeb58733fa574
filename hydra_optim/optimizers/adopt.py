"""Takes over the state of a hand-built optimizer."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.optimizers.attachment import loop_of, require_built
from hydra_optim.optimizers.groups import (
    AVERAGE,
    COUNTER_OF,
    SLOW_WEIGHT,
    Group,
    names_of,
    parameters,
)
from hydra_optim.optimizers.part import follow_tensors
from hydra_optim.optimizers.stages.stages import containers_in, stages_of
from hydra_optim.optimizers.state.apex_checkpoints import ALGORITHMS, to_torch_format
from hydra_optim.optimizers.state.format import Saved, read_saved, saved_generator
from hydra_optim.optimizers.state.loading import as_aligned, steps_taken
from hydra_optim.optimizers.state.matching import check_shape
from hydra_optim.optimizers.state.old_average import OldAverage
from hydra_optim.optimizers.state.regroup import BY_HAND, regroup, running_values
from hydra_optim.optimizers.state.takeover import own_entries
from hydra_optim.planning.diff.settings import hyperparameters
from hydra_optim.planning.optimizer_wrappers import innermost, layers, optimizers_in
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.traits import algorithm


def adopt(
    optimizer: Optimizer,
    old_optimizer: Optimizer | Sequence[Optimizer],
    *,
    average: Mapping[str, Tensor] | None = None,
    steps: int | None = None,
) -> None:
    """Give `optimizer` a copy of the state of `old_optimizer`, tensor by tensor.

    The groups need not agree, and the settings stay those of the plan. For a stock checkpoint,
    load it into the old optimizer first.

    Args:
        optimizer: What `build_optimizer` gave, or a trainer's wrapper around it.
        old_optimizer: An optimizer over the same parameters, or a list of them.
        average: The state dict of the old run's weight average (EMA), for `weight_average` to go
            on from.
        steps: The number of steps that the old run has taken. It is needed only with `average`, if
            `weight_average` has `warmup` or `every`, and the old optimizer counts no steps (SGD).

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
    parts = require_built(optimizer)
    for part in parts:
        follow_tensors(part)
    ours = next(each for each in layers(optimizer) if each in parts or stages_of(each) is not None)
    olds = optimizers_in(old_optimizer, "old_optimizer")
    sources = {tensor: source for old in olds for tensor, source in _read(old)}
    if sources.keys().isdisjoint(parameters(ours)):
        raise ConfigError(
            "The old optimizer belongs to another model: it has none of the new optimizer's "
            "tensors. Build both optimizers over one model, and load the old checkpoint into the "
            "old optimizer."
        )
    old_parts = [part for old in olds for part in innermost(old)]
    regrouped = regroup(ours.param_groups, sources, running_values(parts, old_parts))
    names, sharding = names_of(ours), loop_of(ours).sharding(ours)
    for tensor in regrouped.restarted:
        part = next(part for part in parts if tensor in set(parameters(part)))
        raise _another_algorithm(names[tensor], part, sources[tensor])
    for tensor in filter(sources.__contains__, names):
        check_shape(names[tensor], tensor, sources[tensor], sharding)
    old_average = None if average is None else OldAverage(average, ours)
    aligned = as_aligned(ours, regrouped, own_entries(ours, old_parts), sharding)
    if old_average:
        old_average.add_weights(aligned, steps_taken(aligned) if steps is None else steps)
    _warn_of_gaps(ours, names, sources)
    if not old_average:
        _warn_of_a_new_average(ours, sources)
    ours.load_state_dict(aligned)
    for stages in containers_in(ours).values():
        for old, old_stages in containers_in(*olds).items():
            stages.continue_from(old_stages, old)
    if old_average:
        old_average.give_statistics()


def _read(old: Optimizer) -> Iterator[tuple[Tensor, Saved]]:
    saved, parts = old.state_dict(), innermost(old)
    if not {"state", "param_groups"} <= saved.keys():
        raise ConfigError(
            f"{type(old).__name__} keeps state in its own way. Pass the optimizer inside it."
        )
    if all(algorithm(part) in ALGORITHMS for part in parts):
        saved = to_torch_format(saved)
    part_of = {tensor: part for part in parts for tensor in parameters(part)}
    described: dict[int, Group] = {}
    for tensor, source in zip(parameters(old), read_saved(saved, {}), strict=True):
        if id(source.group) not in described:
            described[id(source.group)] = _described(source.group, part_of[tensor])
        yield tensor, dataclasses.replace(source, group=described[id(source.group)], shape=None)


def _described(group: Group, part: Optimizer) -> Group:
    """A hand-built group does not say which algorithm made its state."""
    if Planned.of(group):
        return group
    then = Planned(algorithm=algorithm(part), options=hyperparameters(group, part))
    return group | {"planned": vars(then), BY_HAND: True} | saved_generator(part)


def _another_algorithm(name: str, part: Optimizer, source: Saved) -> ConfigError:
    now, then = algorithm(part), (Planned.of(source.group) or Planned()).algorithm
    what = now if now != then else f"{now} with options that need more state"
    return ConfigError(
        f"{name} was trained by {then}, and {what} cannot go on from that state. "
        "hydra_optim.export(model, old_optimizer) gives a config that can."
    )


def _warn_of_gaps(ours: Optimizer, names: dict[Tensor, str], sources: dict[Tensor, Saved]) -> None:
    if new := [name for tensor, name in names.items() if tensor not in sources]:
        warn(f"The old optimizer does not have {some(new)}, so they start with no state.")
    if lost := sum(tensor not in names and bool(sources[tensor].state) for tensor in sources):
        warn(
            f"The state of {lost} of the old optimizer's tensors is dropped, because the new "
            "optimizer does not train them."
        )
    had_lookahead = any(SLOW_WEIGHT in source.state for source in sources.values())
    if had_lookahead and COUNTER_OF[SLOW_WEIGHT] not in ours.param_groups[0]:
        warn("The old optimizer's slow weights are dropped, because lookahead.k is not set.")


def _warn_of_a_new_average(ours: Optimizer, sources: dict[Tensor, Saved]) -> None:
    had_average = any(AVERAGE in source.state for source in sources.values())
    if COUNTER_OF[AVERAGE] in ours.param_groups[0] and not had_average:
        warn(
            "weight_average starts from the model's present weights. If the old run kept an "
            "average (EMA), pass its state dict to adopt as average=. If it kept none, "
            "average=model.state_dict() says so."
        )
