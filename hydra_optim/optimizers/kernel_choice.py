"""Chooses the kernel that updates an optimizer's parameters, and hands it its inputs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels import foreach, has_fast_kernels
from hydra_optim.kernels.layouts import by_kind
from hydra_optim.kernels.tensors import is_sharded, laid_out
from hydra_optim.optimizers import chained, one_pass
from hydra_optim.optimizers.groups import Closure, Group, gradients, parameters
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.planning.targets import signature_of
from hydra_optim.planning.traits import traits_of

_CHAINED = {"apex_lamb": chained.lamb, "apex_novograd": chained.novograd}
# With torch's hooks around it, as the class's own step has them.
_hooked_one_pass = Optimizer.profile_hook_step(one_pass.step)


def update(optimizer: Any, closure: Closure | None, inputs: StepInputs) -> Any:
    """One part's step. With nothing to do in the same pass, that is the class's own."""
    if inputs.grad_scale is not None and not takes_grad_scale(optimizer):
        foreach.scale_(gradients(optimizer), inputs.grad_scale.reciprocal())
        inputs = dataclasses.replace(inputs, grad_scale=None)
    kernel = traits_of(optimizer).kernel
    if kernel in _CHAINED or one_pass.rounds_stochastically(optimizer):
        return optimizer.step(closure, inputs=inputs)
    if inputs.has_work and _is_torch_fused(optimizer) and _has_fast_kernels(optimizer):
        return _hooked_one_pass(optimizer, closure, inputs=inputs)
    if inputs.grad_scale is None:
        return optimizer.step() if closure is None else optimizer.step(closure)
    # torch's fused steps take these two only as attributes, which is how GradScaler gives them.
    vars(optimizer).update(grad_scale=inputs.grad_scale, found_inf=inputs.found_inf)
    try:
        return optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def native_step(optimizer: Optimizer, closure: Closure | None, inputs: StepInputs | None) -> Any:
    """The step of our LAMB and NovoGrad."""
    if _is_chained(optimizer):
        return one_pass.run(_CHAINED[str(traits_of(optimizer).kernel)], optimizer, closure, inputs)
    return one_pass.step(optimizer, closure, inputs)


def takes_grad_scale(optimizer: Optimizer) -> bool:
    """Whether its kernel can divide the gradients as it reads them, and can skip a step."""
    kernel = traits_of(optimizer).kernel
    if kernel in _CHAINED:
        return not _is_chained(optimizer) or chained.can_skip(optimizer)
    if one_pass.rounds_stochastically(optimizer):  # timm's count their steps on the host
        return kernel in ("adam", "sgd") or all(weight.is_cpu for weight in parameters(optimizer))
    # Older kernels for MPS take grad_scale and ignore it.
    return _is_torch_fused(optimizer) and all(w.is_cpu or w.is_cuda for w in parameters(optimizer))


def _is_torch_fused(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return traits_of(optimizer).kernel in ("adam", "sgd") and all(g["fused"] for g in groups)


def _has_fast_kernels(optimizer: Optimizer) -> bool:
    """For fp32: with half precision and no stochastic rounding, torch's behaviour was asked for."""
    kinds = _kinds(optimizer)
    return all(dtype == torch.float32 and has_fast_kernels(device) for device, dtype in kinds)


def _is_chained(optimizer: Optimizer) -> bool:
    kinds = _kinds(optimizer)
    return all(dtype == torch.float32 and _wants_chained(device) for device, dtype in kinds)


def _kinds(optimizer: Optimizer) -> list[tuple[torch.device, torch.dtype]]:
    kinds = (kind for group in optimizer.param_groups for kind in by_kind(group["params"]))
    return [(kind[0].device, kind[0].dtype) for kind in kinds]


def _wants_chained(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and not has_fast_kernels(device)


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
