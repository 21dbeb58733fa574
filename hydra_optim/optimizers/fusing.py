"""Chooses torch's fused kernels where they are safe, and keeps them safe."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.fused import kernels
from hydra_optim.planning.targets import Target


def kernel_arguments(target: Target, groups: list[dict[str, Any]], sparse: bool) -> dict[str, bool]:
    """What to add to the target's arguments, unless the config has made the choice."""
    settings = [target.arguments | group for group in groups]
    if any(key in each for each in settings for key in ("fused", "foreach")):
        return {}
    tensors = [tensor for group in groups for tensor in group["params"]]
    if len({kernels.is_sharded(tensor) for tensor in tensors}) > 1:
        return {"foreach": False} if "foreach" in target.signature else {}
    unsafe = any(each.get("differentiable") or each.get("dampening") for each in settings)
    # Adagrad's kernel is not on every device, and a model may be moved after this.
    if "fused" not in target.signature or sparse or unsafe or target.name == "Adagrad":
        return {}
    safe = kernels.can_fuse(tensors, "sgd" if "SGD" in target.name else "adam")
    return {"fused": True} if safe else {}


class FusedGuard(Attachment):
    """Gives a fused kernel the inputs that it takes for granted."""

    def __init__(self) -> None:
        self._checked: dict[int, list[tuple[int, ...]]] = {}

    def attach(self, optimizer: Optimizer) -> None:
        super().attach(optimizer)
        # GradScaler then unscales, and skips, before step() is called. That keeps a skipped step
        # from making state, and Lightning from refusing to clip.
        vars(optimizer)["_step_supports_amp_scaling"] = False

    def before_update(self) -> None:
        state = self.optimizer.state
        is_sgd = isinstance(self.optimizer, torch.optim.SGD)
        for index, group in enumerate(self.optimizer.param_groups):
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


def _match_layout(parameter: Tensor, entry: dict[str, Any]) -> None:
    """The CPU kernels walk raw memory, so another layout gives wrong numbers and no error."""
    strides, gradient = parameter.stride(), parameter.grad
    if gradient is None or gradient.is_sparse:
        return
    if gradient.stride() != strides:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    moment = entry.get("exp_avg", entry.get("momentum_buffer"))
    if moment is not None and moment.stride() != strides:
        for key, value in entry.items():
            if value.ndim:
                entry[key] = torch.empty_like(parameter).copy_(value)
