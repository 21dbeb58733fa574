"""Adam and SGD on torch's fused kernels, called as their classes call them.

The batch has already been read and checked. The class would read every tensor again, in Python.
"""

import torch
from torch import Tensor

from hydra_optim.kernels import operators
from hydra_optim.optimizers.update.batches import Batch


def adam(batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    is_adamw = isinstance(batch.optimizer, torch.optim.AdamW)
    batch.count_step(found_inf)
    for part in batch.by_group():
        group = part.group
        operators.fused("adamw" if group.get("decoupled_weight_decay", is_adamw) else "adam")(
            part.params,
            part.grads,
            part.moments("exp_avg"),
            part.moments("exp_avg_sq"),
            part.moments("max_exp_avg_sq") if group["amsgrad"] else [],
            [entry["step"] for entry in part.entries],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
            grad_scale=divisor,
            found_inf=found_inf,
        )


def sgd(batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    """SGD without dampening. Only then does a momentum of 0 give the usual first step."""
    for part in batch.by_group():
        group = part.group
        operators.fused("sgd")(
            part.params,
            part.grads,
            part.moments("momentum_buffer") if group["momentum"] else [],
            **{key: group[key] for key in ("lr", "weight_decay", "momentum", "nesterov")},
            maximize=group["maximize"],
            dampening=0.0,
            is_first_step=False,
            grad_scale=divisor,
            found_inf=found_inf,
        )
