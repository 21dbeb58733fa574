"""Arithmetic on many tensors at once, chained from torch's multi-tensor operators.

No result is read, so a GPU is never waited for.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hydra_optim.kernels import has_fast_kernels, operators, steps
from hydra_optim.kernels.layouts import by_kind, layouts_of
from hydra_optim.kernels.rounding import HALF, widened
from hydra_optim.kernels.tensors import (
    PLAIN,
    across_shards,
    copy_local_,
    in_memory_order,
    is_dense,
    is_sharded,
    local,
)

FLOATS = (*HALF, torch.float32, torch.float64)
_SHORT = 1 << 12


def has_fused_operators() -> bool:
    """Whether torch still has the private operators that take a whole step of Adam or SGD."""
    return all(map(operators.fused, ("adam", "adamw", "sgd")))


def can_fuse(params: Iterable[Tensor], kind: str) -> bool:
    """Whether torch's fused kernel of this kind gives right results for these parameters."""
    if not all(map(operators.fused, ("adam", "adamw") if kind == "adam" else (kind,))):
        return False
    params = list(params)
    sharded = {is_sharded(param) for param in params}
    if True in sharded and (kind == "sgd" or False in sharded):
        return False
    return all(_can_fuse(local(param), kind) for param in params)


def _can_fuse(tensor: Tensor, kind: str) -> bool:
    if kind == "sgd" and tensor.is_cpu and tensor.dtype in HALF:
        return False  # Before 2.14, torch silently leaves these unchanged.
    devices = ("cpu", "cuda", "xpu", "mps") if kind == "adam" else ("cpu", "cuda")
    return (
        type(tensor) in PLAIN
        and tensor.device.type in devices
        and tensor.dtype in FLOATS
        and is_dense(tensor)
    )


@torch.no_grad()
def total_norm(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """The norm of all elements together: a plain scalar, fp32 or wider, on the first's device."""
    if not tensors:
        return torch.zeros(())
    device = tensors[0].device
    parts = []
    ordinary = layouts_of(tensors).strides is not None
    for alike in [list(tensors)] if ordinary else by_kind(list(map(_summed, tensors))):
        if is_sharded(alike[0]):
            plain = list(map(local, alike))
        else:
            plain = alike if _on_host(alike[0]) else _joined(alike)
        each = norms(plain, norm_type)
        parts.append(across_shards(each, alike[0], norm_type).to(device))
    total: Tensor = torch.linalg.vector_norm(
        torch.cat(parts) if len(parts) > 1 else parts[0], norm_type
    )
    return total


def norms(tensors: list[Tensor], norm_type: float) -> Tensor:
    """A vector of each tensor's norm, fp32 or wider. The tensors are plain and of one kind."""
    dtype = widened(tensors[0].dtype)
    if _on_host(tensors[0]):
        if norm_type in (2, math.inf) and has_fast_kernels(tensors[0].device):
            return steps.norms(tensors, max_norm=norm_type == math.inf)
        tensors = [_shortened(tensor, norm_type, dtype) for tensor in tensors]
    if norm_type == math.inf:  # An empty shard has no largest element.
        tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    return torch.stack(operators.norm(tensors, norm_type, dtype=dtype))


def _shortened(tensor: Tensor, norm_type: float, dtype: torch.dtype) -> Tensor:
    """A vector with the same norm. Taken at once, the CPU's is 0.25% off after 40M elements."""
    if tensor.numel() <= 8 * _SHORT:
        return tensor
    flat = in_memory_order(tensor).reshape(-1)
    spare = flat.numel() % _SHORT
    rows = torch.linalg.vector_norm(flat[spare:].view(-1, _SHORT), norm_type, dim=1, dtype=dtype)
    return torch.cat([rows, flat[:spare]])


def _joined(tensors: list[Tensor]) -> list[Tensor]:
    """The same elements in fewer tensors. A bias costs less to copy than to take the norm of."""
    short: list[Tensor] = []
    rest: list[Tensor] = []
    for tensor in tensors:
        (short if tensor.ndim == 1 and tensor.numel() <= _SHORT else rest).append(tensor)
    return [*rest, torch.cat(short)] if len(short) > 1 else tensors


@torch.no_grad()
def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply every tensor by a scalar tensor."""
    for alike in by_kind([t._values() if t.is_sparse else local(t) for t in tensors]):
        scalar = factor.to(alike[0].device)
        if _on_host(alike[0]):
            if scalar != 1:
                multiply_(alike, scalar.item())
        elif alike[0].dtype == torch.float16:
            # With a dimension the factor stays fp32. In fp16, a small one would round to 0.
            for tensor in alike:
                tensor.mul_(scalar.expand_as(tensor))
        else:
            operators.mul_(alike, scalar.to(alike[0].dtype))


@torch.no_grad()
def clamp_(tensors: Sequence[Tensor], limit: float) -> None:
    """Clamp every element to `[-limit, limit]`."""
    plain = []
    for tensor in tensors:
        # The limit holds for the sum of repeated sparse entries, and of the ranks' terms.
        if tensor.is_sparse:
            plain.append(tensor.copy_(tensor.coalesce())._values())
        elif (whole := _summed(tensor)) is tensor:
            plain.append(local(tensor))
        else:
            share = whole.clamp(-limit, limit) / _terms(tensor)
            copy_local_(tensor, share)
    for alike in by_kind(plain):
        bound = min(limit, torch.finfo(alike[0].dtype).max)
        if _on_host(alike[0]):
            for tensor in alike:
                tensor.clamp_(-bound, bound)
        else:
            operators.clamp_min_(alike, -bound)
            operators.clamp_max_(alike, bound)


def pull_(slow: list[Tensor], fast: list[Tensor], alpha: float) -> None:
    """Move each slow tensor `alpha` of the way to its fast one, and the fast one back to it."""
    operators.lerp_(slow, fast, alpha)
    operators.copy_(fast, slow)


def multiply_(tensors: list[Tensor], factor: float) -> None:
    if tensors[0].is_cpu:  # Here the multi-tensor form rounds the factor to the tensors' dtype.
        for tensor in tensors:
            tensor.mul_(factor)
    else:
        operators.mul_(tensors, factor)


def add_(tensors: list[Tensor], others: list[Tensor], alpha: float) -> None:
    operators.add_(tensors, others, alpha=alpha)


def scaled(tensors: list[Tensor], factor: float) -> list[Tensor]:
    return list(operators.mul(tensors, factor))


def adam_(
    targets: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    counts: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """Update the moments and subtract `lr` times Adam's direction from `targets`, in one pass.

    `counts` count this step already. The gradients are left divided by `grad_scale`.
    """
    operators.fused("adam")(
        targets,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        counts,
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=0.0,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def add_scaled_(tensors: list[Tensor], others: list[Tensor], factors: Tensor) -> None:
    """`tensors[i] += factors[i] * others[i]`"""
    operators.addcmul_(tensors, others, factors.unbind())


def momentum_step_(
    params: list[Tensor],
    grads: list[Tensor],
    moments: list[Tensor],
    rates: Tensor,
    *,
    beta: float,
    weight: float,
    decay: float,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """`moment = beta * moment + weight * grad / grad_scale`, then
    `param -= decay * param + rate * moment`; or nothing at all, if `found_inf`.
    """
    if grad_scale is not None or found_inf is not None:
        operators.fused("sgd")(
            params,
            grads,
            moments,
            weight_decay=0.0,
            momentum=beta,
            lr=0.0,
            dampening=1 - weight,
            nesterov=False,
            maximize=False,
            is_first_step=False,
            grad_scale=grad_scale,
            found_inf=found_inf,
        )
    elif weight == 1 - beta:
        operators.lerp_(moments, grads, weight)
    else:
        multiply_(moments, beta)
        add_(moments, grads, weight)
    if found_inf is not None:
        rates = rates.masked_fill(found_inf != 0, 0.0)
        if decay:
            scale_(params, 1 - decay * (1 - found_inf.to(rates.dtype)))
    elif decay:
        multiply_(params, 1 - decay)
    add_scaled_(params, moments, -rates)


def _summed(grad: Tensor) -> Tensor:
    """Add up the entries of a sparse gradient, or the ranks' terms of a partial one."""
    if grad.is_sparse:
        return grad.coalesce().values()
    if type(grad) is not Tensor and is_sharded(grad):
        from torch.distributed.tensor import Replicate

        sharded: Any = grad
        if any(placement.is_partial() for placement in sharded.placements):
            whole = [Replicate() if p.is_partial() else p for p in sharded.placements]
            grad = sharded.redistribute(placements=whole)
    return grad


def _terms(partial: Any) -> int:
    """How many ranks' values are added up in a partial DTensor."""
    reductions = [getattr(place, "reduce_op", None) for place in partial.placements]
    axes = [axis for axis, reduction in enumerate(reductions) if reduction == "sum"]
    return math.prod(partial.device_mesh.size(axis) for axis in axes)


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
