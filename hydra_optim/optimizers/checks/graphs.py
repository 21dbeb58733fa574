"""Refuses to let a CUDA graph capture a step whose Python must run every time."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.scheduler_link import Scheduling


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refusal(fixed: str) -> RuntimeError:
    return RuntimeError(
        f"A CUDA graph would replay this optimizer step with {fixed}, although that must change "
        "from step to step. Call optimizer.step() outside the graph. Only torch's own step can be "
        "captured, as with optimizer=adamw +optimizer.capturable=true, and each lr that is "
        "scheduled must then be a tensor."
    )


def refuse_scheduled_values(optimizer: Optimizer, scheduler: Scheduling) -> None:
    """A scheduled value must be a tensor, which the scheduler fills and a replay reads."""
    for key in scheduler.group_schedules.moving_keys():
        if not all(isinstance(group.get(key), Tensor) for group in optimizer.param_groups):
            raise refusal("its present timed freezes" if key == "frozen" else f"its present {key}")
