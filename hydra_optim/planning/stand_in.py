"""A plan's groups in an optimizer that holds no weights, for a scheduler to run on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.planning.groups import GroupPlan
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
