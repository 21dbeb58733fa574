"""Builds the scheduler that a config describes."""

import math

from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.parsing import mistake, number
from hydra_optim.config.validation import read_schedules
from hydra_optim.schedules.lr_scheduler import Scheduler
from hydra_optim.schedules.span import Span

_UNKNOWN = (None, -1, math.inf)  # trainers give the last two for a run or a loader with no end


def build_scheduler(
    optimizer: Optimizer,
    cfg: object,
    total_steps: float | None = None,
    steps_per_epoch: float | None = None,
) -> Scheduler:
    """The scheduler that `cfg` describes. Call its `step()` after each optimizer step.

    Args:
        optimizer: What `build_optimizer` gave.
        cfg: A config, of which `schedule` and `weight_decay_schedule` are read.
        total_steps: The run's length in optimizer steps; None, -1 or inf if it has none. Shares
            of the run need it, and so do kinds that decay to its end, such as `cosine`.
        steps_per_epoch: Optimizer steps in an epoch, for durations such as "5 epochs".

    Raises:
        ConfigError: The schedule is wrong, does not fit, or needs a number that was not given.

    Example:
        >>> import torch, hydra_optim
        >>> cfg = hydra_optim.compose("schedule=inverse_sqrt", "schedule.warmup=2 epochs")
        >>> optimizer = hydra_optim.build_optimizer(torch.nn.Linear(4, 2), cfg)
        >>> hydra_optim.build_scheduler(optimizer, cfg, steps_per_epoch=50).get_last_lr()
        [0.0, 0.0]
    """
    if not isinstance(optimizer, Optimizer):
        raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
    schedule, decay_schedule = read_schedules(cfg)
    length, epoch = math.inf, None
    if total_steps not in _UNKNOWN:
        if not (length := number(total_steps, "total_steps", {"min": 1})).is_integer():
            raise mistake("total_steps", total_steps, "expected a whole number of optimizer steps.")
        length = int(length)
    if steps_per_epoch not in _UNKNOWN:
        epoch = number(steps_per_epoch, "steps_per_epoch", {"above": 0})
    private_api.check("accelerate_scheduler")
    return Scheduler(optimizer, schedule, decay_schedule, Span(length, epoch))
