"""Moves state from live optimizers to others over the same tensors, whatever their groups."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.state.config_changes import state_carries
from hydra_optim.planning.targets import signature_of


def take_over(
    part: Optimizer,
    old_parts: Collection[Optimizer],
    convert: Callable[[dict[str, Any], Tensor], dict[str, Any]] = lambda entry, _: dict(entry),
) -> list[str]:
    """Give `part` its parameters' entries. Returns the names of those whose state cannot go on."""
    homes = {p: (old, g) for old in old_parts for g in old.param_groups for p in g["params"]}
    # Some classes keep running values beside their settings, as schedule-free ones and Prodigy do.
    running = part.defaults.keys() - signature_of(type(part))[0].keys()
    running -= {"decoupled_weight_decay"}  # torch's AdamW sets this for its base class
    restarted = []
    for group in part.param_groups:
        donors: list[Group] = []
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            if parameter not in homes:
                continue
            old, source = homes[parameter]
            entry = old.state.get(parameter)
            if state_carries(group, source):
                donors.append(source)
                if entry:
                    part.state[parameter] = convert(entry, parameter)
            elif entry:
                restarted.append(name)
        if donors:  # a group has one step count, and that of the furthest member is the safest
            donor = max(donors, key=lambda source: float(source.get("step", 0)))
            group |= {key: donor[key] * 1 for key in {"step"} & donor.keys()}
        else:
            alike = (old.param_groups[0] for old in old_parts if type(old) is type(part))
            donor = next(alike, {})
        group |= {key: donor[key] for key in (running - {"step"}) & donor.keys()}
    return restarted
