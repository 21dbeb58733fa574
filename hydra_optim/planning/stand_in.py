"""An optimizer that holds no weights, for a scheduler to run on."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.targets import Target, sample_of


class _StandIn(Optimizer):
    def __init__(self, groups: list[dict[str, Any]], samples: dict[str, Optimizer]) -> None:
        first, *others = (sample.defaults for sample in samples.values())
        super().__init__(groups, {k: v for k, v in first.items() if all(k in o for o in others)})
        self.optimizers = samples


def stand_in_for(plans: Sequence[GroupPlan], targets: Mapping[str, Target]) -> Optimizer:
    """An optimizer with the plan's groups. Each group also belongs to an instance of its class."""
    samples = {name: sample_of(target) for name, target in targets.items()}
    groups = [
        samples[plan.optimizer].param_groups[0]
        | plan.as_param_group()
        | {"params": [torch.empty(0)]}
        for plan in plans
    ]
    for name, sample in samples.items():
        sample.param_groups = [g for g, p in zip(groups, plans, strict=True) if p.optimizer == name]
    return _StandIn(groups, samples)


def stand_in_like(optimizer: Optimizer) -> Optimizer:
    """With copies of its groups as they are now. No instance of the user's classes is made."""
    parts = {}
    no_weights: dict[str, Any] = {"params": [], "param_names": []}
    for index, part in enumerate(innermost(optimizer)):
        if groups := [copy.deepcopy(group | no_weights) for group in part.param_groups]:
            parts[str(index)] = Optimizer(groups, dict(part.defaults))
    return _StandIn([group for part in parts.values() for group in part.param_groups], parts)
