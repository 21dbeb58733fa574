"""Moves state from a live optimizer to the one that `replan` has built, without copying it."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.attachment import Attachment, built_parts
from hydra_optim.optimizers.groups import (
    COUNTER_OF,
    MOMENT_KEYS,
    Entry,
    names_of,
    parameters,
)
from hydra_optim.optimizers.members import members_now
from hydra_optim.optimizers.stages.stages import Stages, stages_of
from hydra_optim.optimizers.state.format import Saved, restore_generator, saved_generator
from hydra_optim.optimizers.state.regroup import regroup, running_values
from hydra_optim.optimizers.update.algorithms import algorithm_of
from hydra_optim.optimizers.update.rounding import rounding_of, state_dtype
from hydra_optim.planning.traits import traits_of


def take_over(new: Optimizer, old: Optimizer) -> list[str]:
    """Give `new` the state of `old`, and return the names of those whose state starts again."""
    parts, old_parts = built_parts(new), built_parts(old)
    sources, dtypes = {}, {}
    for part, attachment in old_parts.items():
        kinds = attachment.facts_of_state.kinds() if attachment.facts_of_state else {}
        for weight, source in _read(part, attachment):
            sources[weight] = source
            dtype = kinds.get(id(weight), (None, weight.dtype))[1]
            dtypes[weight] = state_dtype(dtype, rounding_of(part))
    stages, old_stages = stages_of(new) or Stages(), stages_of(old) or Stages()
    for copies in old_stages.copies:
        for weight, copy in copies.current(old, old_stages.dropped(old)).items():
            sources[weight].state[copies.key] = copy

    groups = new.param_groups
    regrouped = regroup(groups, sources, running_values(parts, old_parts))
    rounding_steps = dict(zip(map(id, groups), regrouped.rounding_steps, strict=True))
    for group, values in zip(groups, regrouped.groups, strict=True):
        group.update(values)
    for copies in stages.copies:
        held = {w: entry for w, entry in regrouped.entries.items() if copies.key in entry}
        copies.restore(new, {w: copies.fitted(e.pop(copies.key), w) for w, e in held.items()})
    for part, attachment in parts.items():
        rounding, algorithm = rounding_of(part), algorithm_of(part)
        # A weight that was cast may have sat out the last step, with its state as it was before.
        must_fit = algorithm.moments if algorithm and algorithm.refuses_cast else ()
        for weight in parameters(part):
            if entry := regrouped.entries.get(weight):
                dtype = state_dtype(weight.dtype, rounding)
                dtype = dtypes[weight] if traits_of(part).keeps_fp32_state else dtype
                converted = _converted(entry, weight, dtypes[weight], dtype, must_fit)
                part.state[weight] = part.state.get(weight, {}) | converted
        part.state.update(own_entries(part, old_parts))
        restore_generator(part, part.param_groups)
        attachment.rounding_step = max(rounding_steps[id(group)] for group in part.param_groups)
        attachment.has_begun |= any(each.has_begun for each in old_parts.values())
    names = names_of(new)
    return [names[w] for w in regrouped.restarted if sources[w].state.keys() - COUNTER_OF.keys()]


def own_entries(new: Optimizer, old_parts: Collection[Optimizer]) -> dict[Any, Any]:
    """What some classes keep in the state beside the parameters' entries."""
    weights = set(parameters(new))
    related = (old for old in old_parts if not weights.isdisjoint(parameters(old)))
    return {k: value for old in related for k, value in old.state.items() if isinstance(k, str)}


def _read(part: Optimizer, attachment: Attachment) -> Iterator[tuple[Tensor, Saved]]:
    """Each weight's state. It is empty for a resized weight, and after only a template step."""
    sharding, algorithm = attachment.loop.sharding(part), algorithm_of(part)
    for group in part.param_groups:
        members = members_now(group, attachment.names, part.state, sharding)
        source = group | saved_generator(part)
        moments = algorithm.moment_keys(group) if algorithm else []
        for weight, name, shape in zip(group["params"], *members.values(), strict=True):
            entry = dict(part.state.get(weight, {}))
            shapes = [entry[key].shape for key in moments if entry.get(key) is not None]
            shapes += [shape] if sharding.keeps_shapes else []
            if attachment.only_template or any(each != weight.shape for each in shapes):
                entry = {}
            yield weight, Saved(name, entry, source, shape, attachment.rounding_step)


def _converted(
    entry: Entry, weight: Tensor, then: torch.dtype, now: torch.dtype, must_fit: Collection[str]
) -> Entry:
    """The entry after a cast, a move or a new `weight_rounding`. A third dtype is left alone."""

    def convert(key: str, value: Any) -> Any:
        if not (isinstance(value, Tensor) and (value.ndim or key in MOMENT_KEYS)):
            return value
        is_cast = key in must_fit or (value.dtype == then and key not in COUNTER_OF)
        return value.to(weight.device, now if is_cast else None)

    return {key: convert(key, value) for key, value in entry.items()}
