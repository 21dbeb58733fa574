"""A run's learning rates, worked out from the plan alone."""

import torch
from torch.optim import Optimizer

from hydra_optim.planning.plan import Plan
from hydra_optim.schedules.build import build_scheduler

_MOST_POINTS = 1000


def preview_schedule(
    plan: Plan, cfg: object, total_steps: int, steps_per_epoch: float | None = None
) -> tuple[list[int], dict[str, list[float]]]:
    """Steps across the run, and each group's lr at them. A plateau never drops here."""
    momentum = {"momentum": 0.9}  # for torch's schedulers that cycle it
    groups = [{"params": [torch.empty(0)], **group.as_param_group()} for group in plan.groups]
    scheduler = build_scheduler(Optimizer(groups, momentum), cfg, total_steps, steps_per_epoch)
    stride = -(-total_steps // _MOST_POINTS)
    steps = list(range(0, total_steps, stride))
    lrs: dict[str, list[float]] = {group.name: [] for group in plan.groups if group.lr is not None}
    for _ in steps:
        for group in groups:
            if group["lr"] is not None:
                lrs[group["name"]].append(group["lr"])
        scheduler.group_schedules.advance(stride)
        scheduler.group_schedules.apply()
    return steps, lrs
