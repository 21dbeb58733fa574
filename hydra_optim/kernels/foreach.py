"""Arithmetic on many tensors at once, chained from torch's multi-tensor operators.

On a GPU the costs are launches and waiting for the device, so these functions use multi-tensor
kernels and never read a result. On the CPU the cost is memory traffic, so they go tensor by tensor
and make no temporaries.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hydra_optim.kernels.tensors import (
    by_kind,
    in_memory_order,
    is_dense,
    is_sharded,
    kind_of,
    local,
)

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)

# The CPU adds up in a few fp32 registers, which is 0.25% off after 40M elements. So we take the
# norms of short rows, which also uses every thread. Half precision is first copied, in pieces.
_ROW = 1 << 12
_LONG = 1 << 15
_PIECE = 1 << 17


def can_fuse(params: Iterable[Tensor], kind: str) -> bool:
    """Whether torch's fused kernel of this kind gives right results for these parameters."""
    params = list(params)
    sharded = {is_sharded(param) for param in params}
    if True in sharded and (kind == "sgd" or False in sharded):
        return False
    return all(_can_fuse(local(param), kind) for param in params)


def _can_fuse(tensor: Tensor, kind: str) -> bool:
    if kind == "sgd" and tensor.is_cpu and tensor.dtype in HALF:
        return False  # Before 2.14, torch silently leaves these unchanged.
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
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
    for alike in by_kind(map(_summed, tensors)):
        plain = [local(tensor) for tensor in alike] if is_sharded(alike[0]) else _joined(alike)
        each = norms(plain, norm_type)
        parts.append(across_shards(each, alike[0], norm_type).to(device))
    total: Tensor = torch.linalg.vector_norm(
        torch.cat(parts) if len(parts) > 1 else parts[0], norm_type
    )
    return total


def norms(tensors: list[Tensor], norm_type: float) -> Tensor:
    """A vector of each tensor's norm, fp32 or wider. The tensors are plain and of one kind."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    if _on_host(tensors[0]):
        tensors = [t if t.numel() <= _LONG else _row_norms(t, norm_type, dtype) for t in tensors]
    if norm_type == math.inf:  # An empty shard has no largest element.
        tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    return torch.stack(torch._foreach_norm(tensors, norm_type, dtype=dtype))


def _joined(tensors: list[Tensor]) -> list[Tensor]:
    """The same elements in fewer tensors. A bias costs less to copy than to take the norm of."""
    short: list[Tensor] = []
    rest: list[Tensor] = []
    for tensor in tensors:
        (short if tensor.ndim == 1 and tensor.numel() <= _ROW else rest).append(tensor)
    return [*rest, torch.cat(short)] if len(short) > 1 else tensors


def _row_norms(tensor: Tensor, norm_type: float, dtype: torch.dtype) -> Tensor:
    """A short vector with the same norm as `tensor`."""
    flat = (tensor if tensor.is_contiguous() else in_memory_order(tensor)).reshape(-1)
    if tensor.dtype != dtype:
        rows = torch.cat([_row_norms(p.to(dtype), norm_type, dtype) for p in flat.split(_PIECE)])
    elif spare := flat.numel() % _ROW:
        rows = torch.cat([_row_norms(flat[spare:], norm_type, dtype), flat[:spare]])
    else:
        rows = torch.linalg.vector_norm(flat.view(-1, _ROW), norm_type, dim=1)
    return rows if rows.numel() <= _LONG else _row_norms(rows, norm_type, dtype)


def across_shards(local_norms: Tensor, like: Tensor, norm_type: float) -> Tensor:
    """Turn norms of this rank's shards into norms of the whole tensors, all sharded as `like`."""
    if not is_sharded(like):
        return local_norms
    sharded: Any = like
    for axis, placement in enumerate(sharded.placements):
        if not placement.is_replicate():
            # Gathered, not reduced: a reduction by maximum may drop a NaN.
            ranks = [torch.empty_like(local_norms) for _ in range(sharded.device_mesh.size(axis))]
            torch.distributed.all_gather(ranks, local_norms, sharded.device_mesh.get_group(axis))
            local_norms = torch.linalg.vector_norm(torch.stack(ranks), norm_type, dim=0)
    return local_norms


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
            torch._foreach_mul_(alike, scalar.to(alike[0].dtype))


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
            local(tensor).copy_(local(share))
    for alike in by_kind(plain):
        bound = min(limit, torch.finfo(alike[0].dtype).max)
        if _on_host(alike[0]):
            for tensor in alike:
                tensor.clamp_(-bound, bound)
        else:
            torch._foreach_clamp_min_(alike, -bound)
            torch._foreach_clamp_max_(alike, bound)


@torch.no_grad()
def pull_(slow: Sequence[Tensor], fast: Sequence[Tensor], alpha: float) -> None:
    """Move each slow tensor `alpha` of the way to its fast one, and the fast one back to it."""
    pairs: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for behind, ahead in zip(slow, fast, strict=True):
        behind, ahead = local(behind), local(ahead)
        if _on_host(ahead):
            ahead.copy_(behind.lerp_(ahead, alpha))  # Copied while it is still in the cache.
        else:
            slows, fasts = pairs[kind_of(ahead)]
            slows.append(behind)
            fasts.append(ahead)
    for slows, fasts in pairs.values():
        torch._foreach_lerp_(slows, fasts, alpha)
        torch._foreach_copy_(fasts, slows)


def multiply_(tensors: list[Tensor], factor: float) -> None:
    if tensors[0].is_cpu:  # Here the multi-tensor form rounds the factor to the tensors' dtype.
        for tensor in tensors:
            tensor.mul_(factor)
    else:
        torch._foreach_mul_(tensors, factor)


def add_(tensors: list[Tensor], others: list[Tensor], alpha: float) -> None:
    torch._foreach_add_(tensors, others, alpha=alpha)


def copies(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1.0))


def adam_(
    targets: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """Update the moments and subtract `lr` times Adam's direction from `targets`, in one pass.

    `steps` count this step already. The gradients are left divided by `grad_scale`.
    """
    torch._fused_adam_(
        targets,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        steps,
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
    dtype = tensors[0].dtype
    if _on_host(tensors[0]):
        one = tensors[0].new_ones(())
        for tensor, other, factor in zip(tensors, others, factors.tolist(), strict=True):
            if dtype in HALF:  # `alpha` would be rounded to half precision.
                tensor.addcmul_(other, one, value=factor)
            else:
                tensor.add_(other, alpha=factor)
    elif dtype == torch.float16:  # See `scale_`.
        wide = [factor.expand_as(tensor) for factor, tensor in zip(factors, tensors, strict=True)]
        torch._foreach_addcmul_(tensors, others, wide)
    else:
        torch._foreach_addcmul_(tensors, others, factors.to(dtype).unbind())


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

    def sgd_(part: slice, lr: float) -> None:
        torch._fused_sgd_(
            params[part],
            grads[part],
            moments[part],
            weight_decay=0.0,
            momentum=beta,
            lr=lr,
            dampening=1 - weight,
            nesterov=False,
            maximize=False,
            is_first_step=False,
            grad_scale=grad_scale,
            found_inf=found_inf,
        )

    fusable = beta > 0 and _can_fuse(moments[0], "sgd")
    if found_inf is not None and (_on_host(params[0]) or not fusable):
        if found_inf:  # A GPU is waited for only with `beta` 0.
            return
        found_inf = None
    if fusable and _on_host(params[0]):
        for index, rate in enumerate(rates.tolist()):
            if decay:
                params[index].mul_(1 - decay)  # Also fetches it into the cache.
            sgd_(slice(index, index + 1), rate)
        return

    if fusable and (grad_scale is not None or found_inf is not None):
        sgd_(slice(None), 0.0)
    else:
        if grad_scale is not None:
            scale_(grads, grad_scale.reciprocal())
        if weight == 1 - beta:
            torch._foreach_lerp_(moments, grads, weight)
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


class Scratch:
    """Memory for a temporary result. On the CPU it is kept from step to step."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()  # A copy starts empty.

    def scaled(self, tensors: list[Tensor], factor: float) -> list[Tensor]:
        """`factor` times each tensor, in its own dense layout. Valid until the next call."""
        if not _on_host(tensors[0]):
            return list(torch._foreach_mul(tensors, factor))
        # Fresh memory would cost a page fault for every 4 kB, and never be in the cache.
        size = sum(tensor.nbytes for tensor in tensors)
        if self._bytes.numel() < size:
            del self._bytes  # First, so that the two never exist together.
            self._bytes = torch.empty(size, dtype=torch.uint8, device=tensors[0].device)
        scratch = self._bytes[:size].view(tensors[0].dtype)
        results, start = [], 0
        for tensor in tensors:
            result = scratch.as_strided(tensor.shape, tensor.stride(), start)
            results.append(torch.mul(tensor, factor, out=result))
            start += tensor.numel()
        return results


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
    axes = [axis for axis, place in enumerate(partial.placements) if place.is_partial("sum")]
    return math.prod(partial.device_mesh.size(axis) for axis in axes)


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
