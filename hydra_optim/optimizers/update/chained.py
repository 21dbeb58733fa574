"""LAMB and NovoGrad for fp32 weights, chained from torch's multi-tensor kernels.

Where neither C nor Triton runs, this takes far fewer launches and passes than the reference.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydra_optim.kernels import foreach
from hydra_optim.optimizers.update.batches import Batch

SCRATCH = 1 << 26
"""Elements that LAMB updates together, and so the size of its scratch."""


def can_skip(optimizer: Any) -> bool:
    """Whether the chain can skip on the GPU: only if a fused kernel alone reads the gradients."""
    groups = optimizer.param_groups
    if "adam_w_mode" in optimizer.settings:
        return optimizer.settings["adam_w_mode"] and all(g["grad_averaging"] for g in groups)
    return not optimizer.settings["reg_inside_moment"] and all(g["betas"][0] > 0 for g in groups)


def lamb(batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    for part in batch.by_group():
        _lamb(part, divisor, found_inf)


def _lamb(batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    settings = vars(batch.optimizer)["settings"]
    lr, decay = float(batch.group["lr"]), batch.group["weight_decay"]
    batch.count_step(found_inf)
    if decay == 0 and not settings["use_nvlamb"]:
        _adam(batch, batch.params, lr, divisor, found_inf)
        return
    for part in _split(batch):
        updates = foreach.scaled(part.params, decay if settings["adam_w_mode"] else 0.0)
        if not settings["adam_w_mode"]:
            part.grads = foreach.scaled(part.grads, 1.0)
            foreach.add_(part.grads, part.params, decay)
        size = part.whole(foreach.norms(part.params, 2))
        _adam(part, updates, -1.0, divisor, found_inf)
        length = part.whole(foreach.norms(updates, 2))
        factors = torch.where(size * length == 0, 1.0, size / length).mul_(-lr)
        if found_inf is not None:
            factors *= 1 - found_inf
        foreach.add_scaled_(part.params, updates, factors)
        del updates  # Before the next part's are made.


def _adam(
    batch: Batch, targets: list[Tensor], lr: float, divisor: Tensor | None, found_inf: Tensor | None
) -> None:
    group, exp_avgs = batch.group, batch.moments("exp_avg")
    steps = [entry["step"] for entry in batch.entries]
    if not group["bias_correction"]:  # The correction fades as the count grows.
        steps = [torch.full_like(steps[0], math.inf)] * len(steps)
    if not group["grad_averaging"]:  # b * (m + g) + (1 - b) * g  =  b * m + g
        foreach.add_(exp_avgs, batch.grads, 1.0)
    foreach.adam_(
        targets,
        batch.grads,
        exp_avgs,
        batch.moments("exp_avg_sq"),
        steps,
        lr=lr,
        betas=group["betas"],
        eps=group["eps"],
        grad_scale=divisor,
        found_inf=found_inf,
    )


def _split(batch: Batch) -> Iterator[Batch]:
    """Runs that fit the scratch, or of one tensor. Every rank finds the same runs."""
    start, total = 0, 0
    for index, weight in enumerate(batch.weights):
        if total + weight.numel() > SCRATCH and index > start:
            yield batch.select(range(start, index))
            start, total = index, 0
        total += weight.numel()
    yield batch.select(range(start, len(batch.weights)))


def novograd(batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    for part in batch.by_group():
        _novograd(part, divisor, found_inf)


def _novograd(batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
    inside = vars(batch.optimizer)["settings"]["reg_inside_moment"]
    group, moments = batch.group, batch.moments("exp_avg")
    lr, decay, (beta1, beta2) = float(group["lr"]), group["weight_decay"], group["betas"]
    weight = 1 - beta1 if group["grad_averaging"] else 1.0
    steps = batch.count_step(found_inf)
    norms = _running_norms(batch, steps, divisor, found_inf)
    first_bias = torch.ones_like(norms)
    if group["bias_correction"]:
        first_bias = _bias(beta1, steps.to(norms.dtype))
        norms = norms * _bias(beta2, steps.to(norms.dtype)).rsqrt_()
    denominators = norms + group["eps"]

    if inside:
        foreach.multiply_(moments, beta1)
        foreach.add_scaled_(moments, batch.grads, weight / denominators)
        if decay != 0:
            foreach.add_(moments, batch.params, weight * decay)
        foreach.add_scaled_(batch.params, moments, -lr / first_bias)
        return

    foreach.momentum_step_(
        batch.params,
        batch.grads,
        moments,
        lr / denominators.mul_(first_bias),
        beta=beta1,
        weight=weight,
        decay=lr * decay,
        grad_scale=divisor,
        found_inf=found_inf,
    )


def _running_norms(
    batch: Batch, steps: Tensor, divisor: Tensor | None, found_inf: Tensor | None
) -> Tensor:
    group, beta2 = batch.group, batch.group["betas"][1]
    euclidean = group["norm_type"] == 2  # apex writes the maximum norm as 0.
    order = 2 if euclidean else math.inf
    latest = batch.whole(foreach.norms(batch.grads, order), order)
    if divisor is not None:
        latest /= divisor
    running = batch.scalars("exp_avg_norm")
    before = running if group["init_zero"] else torch.where(steps == 1, latest, running)
    if euclidean:
        blended = before.square().lerp_(latest.square_(), 1 - beta2).sqrt_()
    else:
        blended = before.lerp(latest, 1 - beta2)
    if found_inf is not None:
        blended = torch.where(found_inf != 0, running, blended)
    return running.copy_(blended)


def _bias(beta: float, steps: Tensor) -> Tensor:
    """`1 - beta ** steps`, without the cancellation that fp32 would suffer near `beta` 1."""
    return (steps * (math.log(beta) if beta else -math.inf)).expm1_().neg_()
