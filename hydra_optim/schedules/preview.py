"""A run's scheduled values, worked out from the plan alone."""

from typing import NamedTuple

from hydra_optim.planning.plan import Plan
from hydra_optim.planning.stand_in import stand_in_for
from hydra_optim.schedules.build import build_scheduler

_MOST_POINTS = 1000


class Preview(NamedTuple):
    steps: list[int]
    values: dict[str, dict[str, list[float]]]
    """The values, by what is scheduled (such as `lr` or `beta1`) and then by group."""


def preview_schedule(
    plan: Plan, cfg: object, total_steps: int, steps_per_epoch: float | None = None
) -> Preview:
    """Steps across the run, and each group's values at them. A plateau never drops here."""
    stand_in = stand_in_for(plan.groups, plan._targets)
    schedules = build_scheduler(stand_in, cfg, total_steps, steps_per_epoch).group_schedules
    stride = -(-total_steps // _MOST_POINTS)
    preview = Preview(list(range(0, total_steps, stride)), {"lr": {}})
    for _ in preview.steps:
        for group, values in zip(plan.groups, schedules.values(), strict=True):
            for slot, value in values.items():
                preview.values.setdefault(slot.name, {}).setdefault(group.name, []).append(value)
        schedules.advance(stride)
    return preview
