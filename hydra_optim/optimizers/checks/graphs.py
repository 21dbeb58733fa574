"""A CUDA graph replays a step's kernels, and none of its Python. So most steps are refused."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.scheduler_link import Scheduling


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refusal(fixed: str) -> RuntimeError:
    return RuntimeError(
        f"A CUDA graph would replay this optimizer step with {fixed}. Call optimizer.step() "
        "outside the graph. Only torch's own step can be captured, as with optimizer=adamw "
        "+optimizer.capturable=true, and with a tensor as each lr that is scheduled."
    )


def refuse_scheduled_values(optimizer: Optimizer, scheduler: Scheduling) -> None:
    """The scheduler writes a tensor lr in place, where a replay finds it."""
    for key in scheduler.group_schedules.moving_keys():
        if not all(isinstance(group.get(key), Tensor) for group in optimizer.param_groups):
            raise refusal("its present timed freezes" if key == "frozen" else f"its present {key}")
