"""The keys that we add to torch's state dict, and reading each parameter back out of one."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.optimizers.groups import (
    AVERAGE,
    COUNTER_OF,
    SKIPS,
    SLOW_WEIGHT,
    Entry,
    Group,
    Notes,
    parameters,
)
from hydra_optim.planning.diff.settings import hyperparameters
from hydra_optim.planning.planned import FORMAT, Planned
from hydra_optim.planning.traits import algorithm

UNSTARTED = "unstarted"
ROUNDING_STEP = "rounding_step"
GENERATOR = "generator"

_FORMAT_WITH_NOTES = 1.1
_FORMAT_WITH_STAGES_NOTES = 1.2
_STAGES = "stages"
_TIMM_SLOW_WEIGHT = "lookahead_slow_buff"


def describe(group: Group, optimizer: Optimizer, common: Planned) -> None:
    """Record in a new group what the config said, which a later load compares with its own."""
    options = hyperparameters(group, optimizer)
    rates = {"lr": options.pop("lr", None), "weight_decay": options.pop("weight_decay", 0.0)}
    planned = Planned.of(group) or dataclasses.replace(common, **rates)
    options = {key: value for key, value in options.items() if _is_plain(value)}
    group |= planned.as_entry(run=common.run, algorithm=algorithm(optimizer), options=options)
    group["param_shapes"] = [tuple(parameter.shape) for parameter in group["params"]]
    group[UNSTARTED] = []  # filled in state dicts; a flattened load reads only keys seen here


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def write_notes(saved: Group, unstarted: list[str], rounding_step: int) -> None:
    """Save the names that have no state yet, and the rounding step, as one JSON text.

    A distributed load fails on a key that the checkpoint lacks, so the text goes under a key that
    format 1 has too. Format 1 has a list of names there. A full distributed load lays the saved
    list over its own, item by item, so our list is padded to have room for them.
    """
    notes = json.dumps({UNSTARTED: unstarted, ROUNDING_STEP: rounding_step})
    saved[UNSTARTED] = [notes, *[""] * (len(saved["params"]) - 1)]
    version = _FORMAT_WITH_NOTES if unstarted or rounding_step else FORMAT
    saved |= (Planned.of(saved) or Planned()).as_entry(format=version)


def add_stages_notes(saved: list[Group], notes: Notes) -> None:
    """Add the notes to the first group's text, so that they add no key to the checkpoint."""
    if not notes:
        return
    first = saved[0]
    text = json.dumps(json.loads(first[UNSTARTED][0]) | {_STAGES: notes})
    first[UNSTARTED] = [text, *first[UNSTARTED][1:]]
    # An earlier release must refuse a checkpoint from which it would go on with other results.
    version = _FORMAT_WITH_STAGES_NOTES if notes.keys() - {SKIPS} else _FORMAT_WITH_NOTES
    first |= (Planned.of(first) or Planned()).as_entry(format=version)


def read_stages_notes(saved: list[Group]) -> Notes:
    return next(filter(None, (read_notes(group).get(_STAGES) for group in saved)), {})


def read_notes(saved: Group) -> Notes:
    version = (Planned.of(saved) or Planned()).format
    if version > _FORMAT_WITH_STAGES_NOTES:
        raise ConfigError(f"This optimizer state has format {version}. Upgrade hydra_optim.")
    listed = list(saved.get(UNSTARTED, ()))
    if version >= _FORMAT_WITH_NOTES:
        return dict(json.loads(listed[0]))
    # Format 1 lists the names themselves. Any other text there is the loader's own.
    return {UNSTARTED: listed, ROUNDING_STEP: 0}


def saved_generator(optimizer: Optimizer) -> Group:
    """Adahessian's random state, which the class does not save, as an entry for a saved group."""
    generator = getattr(optimizer, GENERATOR, None)
    if not isinstance(generator, torch.Generator):
        return {}
    return {GENERATOR: f"{generator.device.type}:{bytes(generator.get_state().tolist()).hex()}"}


def restore_generator(optimizer: Optimizer, groups: list[Group]) -> None:
    """Restore Adahessian's random state, and take it out of the groups."""
    saved = next(filter(None, [group.pop(GENERATOR, None) for group in groups]), "")
    device_type, _, random_state = saved.partition(":")
    if saved and device_type == (device := parameters(optimizer)[0].device).type:
        generator = torch.Generator(device)
        generator.set_state(torch.tensor(list(bytes.fromhex(random_state)), dtype=torch.uint8))
        vars(optimizer)[GENERATOR] = generator


@dataclass
class Saved:
    """One parameter in a checkpoint, or in the optimizer that `adopt` or `replan` takes over."""

    name: str | None
    state: Entry
    group: Group
    shape: tuple[int, ...] | None
    rounding_step: int


def is_distributed(saved: Group) -> bool:
    """torch.distributed.checkpoint uses names as ids, and regroups without the other lists."""
    return all(isinstance(index, str) for index in saved["params"])


def read_saved(state_dict: Mapping[str, Any], our_name: Mapping[str, str]) -> Iterator[Saved]:
    """Each parameter of a state dict. `our_name` translates a distributed checkpoint's ids."""
    groups = state_dict["param_groups"]
    unstarted = {name for group in groups for name in read_notes(group)[UNSTARTED]}
    for group in groups:
        ids, distributed = group["params"], is_distributed(group)
        names = group.get("param_names", [None] * len(ids))
        names = [our_name.get(index, index) for index in ids] if distributed else names
        shapes = [] if distributed else group.get("param_shapes", [])
        shape_of = {name: tuple(shape) for name, shape in zip(names, shapes, strict=False)}
        rounding_step = read_notes(group)[ROUNDING_STEP]
        stateless = unstarted.issuperset(names) and not group.get("frozen")
        for index, name in zip(ids, names, strict=True):
            entry = dict(state_dict["state"].get(index, {}))
            if _TIMM_SLOW_WEIGHT in entry:
                entry[SLOW_WEIGHT] = entry.pop(_TIMM_SLOW_WEIGHT)
            if distributed and UNSTARTED in group:
                _check_complete(name, entry, group, name not in unstarted, stateless)
            if name in unstarted:
                entry = {key: value for key, value in entry.items() if key in COUNTER_OF}
            yield Saved(name, entry, group, shape_of.get(name), rounding_step)


def _check_complete(
    name: str, entry: dict[str, Any], group: Group, started: bool, stateless: bool
) -> None:
    copies = {key for key in (SLOW_WEIGHT, AVERAGE) if group.get(COUNTER_OF[key])}
    # An unstarted weight still equals its copies, unless its optimizer keeps no state at all.
    lacks_copies = (started or stateless) and copies - entry.keys()
    if lacks_copies or (started and not entry.keys() - COUNTER_OF.keys()):
        raise ConfigError(
            f"The distributed checkpoint has state for {name} that was not read. Load it into a "
            "new optimizer, and call optimizer.zero_grad() before get_state_dict()."
        )
