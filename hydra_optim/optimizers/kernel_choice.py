"""Chooses the kernel that updates an optimizer's parameters, and hands it its inputs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels import foreach
from hydra_optim.kernels.tensors import is_sharded, laid_out
from hydra_optim.optimizers.groups import Group, gradients
from hydra_optim.planning.targets import signature_of
from hydra_optim.planning.traits import traits_of

Closure = Callable[[], Any]


@dataclass(frozen=True)
class StepInputs:
    """What the stages before the update have decided."""

    skip: bool = False
    grad_scale: Tensor | None = None
    """The gradients are to be divided by this."""
    found_inf: Tensor | None = None
    """1 if the step must change nothing; for a GPU, which the host does not wait for."""


def update(optimizer: Optimizer, closure: Closure | None, inputs: StepInputs) -> Any:
    if inputs.grad_scale is None:
        return optimizer.step() if closure is None else optimizer.step(closure)
    if not takes_grad_scale(optimizer):
        foreach.scale_(gradients(optimizer), inputs.grad_scale.reciprocal())
        return optimizer.step()
    if traits_of(optimizer).kernel in ("lamb", "novograd"):
        return optimizer.step(inputs=inputs)  # type: ignore[call-overload]
    # torch's fused steps take these two only as attributes, which is how GradScaler gives them.
    vars(optimizer).update(grad_scale=inputs.grad_scale, found_inf=inputs.found_inf)
    try:
        return optimizer.step()
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


def takes_grad_scale(optimizer: Optimizer) -> bool:
    """Whether its kernel can divide the gradients as it reads them, and can skip a step."""
    if traits_of(optimizer).kernel in ("adam", "sgd"):
        return all(group["fused"] for group in optimizer.param_groups)
    return bool(getattr(optimizer, "takes_grad_scale", False))


def torch_flags(
    factory: Callable[..., Any],
    arguments: Mapping[str, Any],
    groups: Iterable[Group],
    tensors: list[Tensor],
    sparse: bool = False,
) -> dict[str, Any]:
    """The `fused` or `foreach` to give `factory`, unless the config has made the choice."""
    settings, takes = [{**arguments, **group} for group in groups], signature_of(factory)[0]
    if any(key in each for each in settings for key in ("fused", "foreach")):
        return {}
    if len(set(map(is_sharded, tensors))) > 1:  # torch's multi-tensor code fails on a mixture
        return {"foreach": False} if "foreach" in takes else {}
    # The SGD kernel starts a whole group's momentum at once, and with dampening that shows.
    unsafe = sparse or any(each.get("differentiable") or each.get("dampening") for each in settings)
    kind = traits_of(factory).fused_flag
    if "fused" not in takes or unsafe or kind is None:
        return {}
    return {"fused": True} if foreach.can_fuse(tensors, kind) else {}


class FusedInputs:
    """Gives torch's fused kernels what they take for granted."""

    def __init__(self) -> None:
        self._checked: dict[int, list[tuple[int, ...]]] = {}

    def prepare(self, optimizer: Optimizer) -> None:
        state, is_sgd = optimizer.state, isinstance(optimizer, torch.optim.SGD)
        for index, group in enumerate(optimizer.param_groups):
            if not group.get("fused"):
                continue
            weights = [weight for weight in group["params"] if weight.grad is not None]
            # The SGD kernel wants momentum for all of a group or for none. Without dampening,
            # zeros give the first step's usual result.
            if is_sgd and group["momentum"] and not group["dampening"]:
                for weight in weights:
                    if "momentum_buffer" not in state[weight]:
                        state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            # A GPU's step waits on Python, so the usual case must be quick.
            strides = [weight.stride() for weight in weights]
            unchanged = len(weights) == len(group["params"]) and strides == self._checked.get(index)
            if not unchanged or strides != [weight.grad.stride() for weight in weights]:
                for weight in weights:
                    _match_layout(weight, state.get(weight, {}))
                self._checked[index] = strides


def _match_layout(weight: Any, entry: dict[str, Any]) -> None:
    """The CPU kernels walk raw memory, so another layout gives wrong numbers and no error."""
    if not weight.grad.is_sparse:
        weight.grad = laid_out(weight.grad, weight)
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape:
                entry[key] = laid_out(value, weight)
