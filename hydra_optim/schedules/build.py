"""Builds the scheduler that a config describes."""

from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.parsing import mistake
from hydra_optim.config.validation import read_rules_functions, read_schedules
from hydra_optim.planning.planned import Planned
from hydra_optim.schedules.lr_scheduler import Scheduler
from hydra_optim.schedules.span import read_span


def build_scheduler(
    optimizer: Optimizer,
    cfg: object,
    total_steps: float | None = None,
    steps_per_epoch: float | None = None,
) -> Scheduler:
    """The scheduler that `cfg` describes. Call its `step()` after each optimizer step.

    Args:
        optimizer: What `build_optimizer` gave.
        cfg: A config, of which the schedules and curves are read.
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
    schedules, run = read_schedules(cfg), read_span(total_steps, steps_per_epoch)
    plans = [Planned.of(group) or Planned() for group in optimizer.param_groups]
    functions = (
        read_rules_functions(cfg) if any(plan.names_a_given_function for plan in plans) else {}
    )
    private_api.check("accelerate_scheduler")
    return Scheduler(optimizer, schedules._replace(functions=functions), run)
