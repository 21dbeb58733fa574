"""Moves state from live optimizers to others over the same tensors, whatever their groups."""

from collections.abc import Collection

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.state.config_changes import state_carries
from hydra_optim.optimizers.state.format import COUNTER_OF, SCHEDULED_STEP
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import BACKEND_KEYS, signature_of
from hydra_optim.planning.traits import traits_of

_NOT_THE_CLASSES = {
    *("lr", "weight_decay", "decoupled_weight_decay", "step", *BACKEND_KEYS),
    *("frozen", SCHEDULED_STEP, *COUNTER_OF.values()),  # ours
    *("lr_scale", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"),  # schedulers'
}


def take_over(part: Optimizer, old_parts: Collection[Optimizer]) -> list[str]:
    """Give `part` its parameters' entries. Returns the names of those whose state cannot go on."""
    homes = {p: (old, g) for old in old_parts for g in old.param_groups for p in g["params"]}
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
                    part.state[parameter] = dict(entry)
            elif entry:
                restarted.append(name)
        group |= running_values(part, donors, old_parts)
    return restarted


def running_values(part: Optimizer, donors: list[Group], old_parts: Collection[Optimizer]) -> Group:
    """What a group of `part` takes from the groups that its members were in."""
    # Some classes keep running values beside their settings, as schedule-free ones and Prodigy do.
    keys = part.defaults.keys() - signature_of(type(part))[0].keys()
    keys -= {"decoupled_weight_decay", "step"}  # torch's AdamW sets the first for its base class
    if donors:  # a group has one step count, and that of the furthest member is the safest
        donor = max(donors, key=lambda source: float(source.get("step", 0)))
        count = {key: donor[key] * 1 for key in {"step"} & donor.keys()}
    else:
        alike = (old.param_groups[0] for old in old_parts if type(old) is type(part))
        donor, count = next(alike, {}), {}
    if traits_of(part).sets_own_step_size or (donors and Planned.of(donor) is None):
        keys |= _made_by_steps(part, donor)
    return count | {key: donor[key] for key in keys & donor.keys()}


def _made_by_steps(part: Optimizer, group: Group) -> set[str]:
    """Numbers that appear in a group only with the first step, as Prodigy's `d_numerator` does."""
    known = {*_NOT_THE_CLASSES, *signature_of(type(part))[0], *traits_of(part).group_options}
    return {
        key
        for key, value in group.items()
        if isinstance(value, int | float | Tensor)
        and not (key in known or key.startswith(("initial_", "lookahead_")))
    }
