"""How far one optimizer step moves each weight."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import by_kind
from hydra_optim.kernels.tensors import in_memory_order, local
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.stages.stages import containers_in
from hydra_optim.planning.optimizer_wrappers import innermost
from hydra_optim.planning.traits import traits_of

_SMALL = 1 << 14  # up to here, a copy is quicker than reading the state
_CHUNK = 1 << 17  # elements whose temporaries stay in a CPU's cache
_ROOMY = ("cpu",)
_SAMPLED_ABOVE = 1 << 16
_STRIDE = 61  # a prime, so that it meets every row and column

Reader = Callable[[Tensor, dict[str, Any], Group], Tensor]


class StepNorms:
    """Made just before an optimizer step, and read just after it.

    The state of Adam and of SGD with momentum tells what the step was. Other weights are copied:
    whole, or on a GPU as a sample.
    """

    @torch.no_grad()
    def __init__(
        self, optimizer: Optimizer, weights: Iterable[Tensor], syncs: bool, sharding: Sharding
    ) -> None:
        self._optimizer, self._sharding = optimizer, sharding
        self._kinds = by_kind(list(weights))
        self._skipped = getattr(optimizer, "skipped_steps", 0)
        self._readers = {} if syncs or "found_inf" in vars(optimizer) else _readers(optimizer)
        self._weights = [_norms(list(map(local, kind))) for kind in self._kinds]
        self._copies = {
            weight: _sample(weight).clone()
            for kind in self._kinds
            for weight in kind
            if weight not in self._readers
        }
        self.read_gradients()

    @torch.no_grad()
    def read_gradients(self) -> None:
        self._gradients = [_norms(list(map(_gradient, kind))) for kind in self._kinds]
        # GradScaler leaves the unscaling to a stock fused optimizer.
        if (scale := vars(self._optimizer).get("grad_scale")) is not None:
            self._gradients = [norms / scale.to(norms.device) for norms in self._gradients]

    @torch.no_grad()
    def read(self) -> dict[Tensor, list[float]]:
        """For each weight, over all its shards: the norms of it, its gradient and its change."""
        skipped = getattr(self._optimizer, "skipped_steps", 0) != self._skipped
        found: dict[Tensor, list[float]] = {}
        for kind, weights, gradients in zip(
            self._kinds, self._weights, self._gradients, strict=True
        ):
            changes = (
                torch.zeros_like(weights) if skipped else _norms(list(map(self._change, kind)))
            )
            table = torch.stack([weights, gradients, changes], 1)
            table = self._sharding.whole_norms(table, kind, self._optimizer.param_groups)
            found |= zip(kind, table.tolist(), strict=True)
        return found

    def _change(self, weight: Tensor) -> Tensor:
        """A tensor of the weight's dtype, with the norm of its change."""
        if weight in self._copies:
            change = self._copies.pop(weight).sub_(_sample(weight))
            share = change.numel() / max(1, local(weight).numel())
            return change if share in (0, 1) else change.div_(math.sqrt(share))
        read, part, group = self._readers[weight]
        return read(local(weight), part.state[weight], group)


def will_sync(optimizer: Optimizer) -> bool:
    """Whether Lookahead will move the weights in the next step."""
    slow = [stages.slow for stages in containers_in(optimizer).values() if stages.slow]
    return any((each.steps(optimizer) + 1) % each.k == 0 for each in slow)


def _sample(weight: Tensor) -> Tensor:
    """The whole weight or, on a GPU that may have no room for a copy, a sample of it."""
    part = local(weight).detach()
    if part.device.type in _ROOMY or part.numel() <= _SAMPLED_ABOVE:
        return part
    return in_memory_order(part).reshape(-1)[::_STRIDE]


def _norms(tensors: list[Tensor]) -> Tensor:
    return foreach.norms([t.abs() if t.is_complex() else t.detach() for t in tensors], 2)


def _gradient(weight: Any) -> Tensor:
    gradient = weight.grad
    if gradient is None:
        return local(weight).new_zeros(1)
    if getattr(gradient, "placements", None) != getattr(weight, "placements", None):
        gradient = gradient.redistribute(placements=weight.placements)  # the ranks hold terms of it
    plain: Tensor = gradient.coalesce().values() if gradient.is_sparse else local(gradient)
    return plain.to(weight.dtype)


def _readers(optimizer: Optimizer) -> dict[Tensor, tuple[Reader, Optimizer, Group]]:
    """How to read the change from the state, for each weight that only its update will move."""
    return {
        weight: (reader, part, group)
        for part in innermost(optimizer)
        for group in part.param_groups
        if (reader := _reader(part, group))
        for weight in group["params"]
        # In half precision, rounding is much of the change.
        if weight.dtype in (torch.float32, torch.float64) and local(weight).numel() > _SMALL
        if weight.grad is not None and not weight.grad.is_sparse
    }


def _reader(part: Optimizer, group: Group) -> Reader | None:
    kernel = traits_of(part).kernel
    if kernel == "adam" and group["lr"] * group["weight_decay"] < 0.5:  # or decay cannot be undone
        decoupled = group.get("decoupled_weight_decay", isinstance(part, torch.optim.AdamW))
        return _adamw_change if decoupled else _adam_change
    if kernel == "sgd" and group["momentum"] and not group["nesterov"]:
        return _momentum_change
    return None


def _momentum_change(weight: Tensor, state: dict[str, Any], group: Group) -> Tensor:
    return _norms([local(state["momentum_buffer"])]) * float(group["lr"])


def _adamw_change(weight: Tensor, state: dict[str, Any], group: Group) -> Tensor:
    return _adam_change(weight, state, group, float(group["weight_decay"]))


def _adam_change(weight: Tensor, state: dict[str, Any], group: Group, decay: float = 0) -> Tensor:
    """new = old (1 - lr decay) - lr d, so old - new = lr (d + decay new) / (1 - lr decay)."""
    lr, step = float(group["lr"]), float(state["step"])
    first, second = (1 - float(beta) ** step for beta in group["betas"])
    scale = math.sqrt(second) / first  # d = scale * moment / (sqrt(square) + eps sqrt(second))
    moments = state["exp_avg"], state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    rows = max(1, _CHUNK * len(weight) // weight.numel()) if weight.is_cpu else len(weight)
    norms = []
    for new, moment, square in zip(
        *(local(t).split(rows) for t in (weight, *moments)), strict=True
    ):
        change = square.sqrt().add_(group["eps"] * math.sqrt(second))
        torch.div(moment, change, out=change)
        norms.append(torch.linalg.vector_norm(change.add_(new, alpha=decay / scale)))
    return torch.stack(norms).mul_(scale * lr / (1 - lr * decay))
