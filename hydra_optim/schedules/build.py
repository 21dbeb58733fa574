"""Builds the scheduler that a config describes."""

from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.validation import read_schedules
from hydra_optim.schedules.foreign import ForeignScheduler
from hydra_optim.schedules.scheduler import CONSTANT, Scheduler


def build_scheduler(optimizer: Optimizer, cfg: object, total_steps: int) -> Scheduler:
    """The scheduler for a run of `total_steps`. Call its `step()` after each optimizer step."""
    if not isinstance(optimizer, Optimizer):
        raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
    schedule, decay_schedule = read_schedules(cfg)
    if not (steps := number(total_steps, "total_steps", {"min": 1})).is_integer():
        raise mistake("total_steps", total_steps, "expected a whole number of optimizer steps.")
    if isinstance(schedule, dict):
        return ForeignScheduler(optimizer, schedule, decay_schedule, int(steps))
    return Scheduler(optimizer, schedule or CONSTANT, decay_schedule, int(steps))
