"""Shows Muon each matrix whole and alone: gathered from its shards, or cut from a stack of experts.

The update is the class's own. A twin of the optimizer takes it on stand-ins, for one parameter at a
time, so that no more than one is ever gathered.
"""

import copy
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.kernels.tensors import is_sharded, local
from hydra_optim.optimizers.groups import Group, names_in, own_attributes
from hydra_optim.selection.model.inventory import Inventory

_NARROWEST = 4  # timm's Muon leaves a narrower matrix to AdamW


def stacked_names(model: nn.Module) -> frozenset[str]:
    """The parameters that are a stack of matrices: three dimensions, and no convolution's."""
    return frozenset(
        info.name
        for info in Inventory(model).parameters
        if len(info.shape) == 3
        and info.shape[0] > 1
        and min(info.shape[1:]) >= _NARROWEST
        and not any(map(_is_convolution, info.owners))
    )


def _is_convolution(module: nn.Module) -> bool:
    return hasattr(module, "kernel_size") or "conv" in type(module).__name__.lower()


def step_matrices(optimizer: Optimizer, stacked: Collection[str]) -> dict[Tensor, Tensor]:
    """Update the sharded and the stacked parameters. Returns their gradients, which it takes."""
    taken = {}
    for group in optimizer.param_groups:
        names = names_in(group)
        for weight in group["params"]:
            is_stack = weight.ndim == 3 and names[id(weight)] in stacked
            if weight.grad is not None and (is_stack or is_sharded(weight)):
                _step(optimizer, group, weight, is_stack)
                taken[weight], weight.grad = weight.grad, None
    return taken


def _step(optimizer: Optimizer, group: Group, weight: Any, is_stack: bool) -> None:
    gathers = is_sharded(weight) and not (is_stack and _has_whole_experts(weight))
    entry = optimizer.state[weight]

    def matrices(tensor: Any) -> Tensor:
        whole: Tensor = tensor.full_tensor() if gathers else local(tensor)
        return whole.detach() if is_stack else whole.detach()[None]

    def store(stack: Tensor, tensor: Tensor) -> None:
        whole = stack if is_stack else stack[0]
        local(tensor).copy_(_own_shard(whole, weight) if gathers else whole)

    weights, grads = matrices(weight), matrices(weight.grad)
    moments = {key: matrices(value) for key, value in entry.items() if _fits(value, weight)}
    stand_ins, state = list(weights), defaultdict[Tensor, Any](dict)
    for index, stand_in in enumerate(stand_ins):
        stand_in.grad = grads[index]
        for key, value in entry.items():
            state[stand_in][key] = moments[key][index] if key in moments else copy.deepcopy(value)

    twin = type(optimizer).__new__(type(optimizer))
    only_these = {"param_groups": [group | {"params": stand_ins}], "state": state}
    twin.__setstate__(own_attributes(optimizer) | only_these)
    twin.step()

    store(weights, weight)
    for key, value in state[stand_ins[0]].items():
        if not _fits(value, stand_ins[0]):
            entry[key] = value
            continue
        if key not in moments:
            entry[key] = torch.empty_like(weight, dtype=value.dtype)
        store(torch.stack([state[stand_in][key] for stand_in in stand_ins]), entry[key])


def _fits(value: object, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == weight.shape


def _has_whole_experts(weight: Any) -> bool:
    """Whether every rank has some experts of its own, and needs nothing from the others."""
    by_expert = all(place.is_replicate() or place.is_shard(0) for place in weight.placements)
    return by_expert and len(weight) % weight.device_mesh.size() == 0


def _own_shard(whole: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    everywhere = DTensor.from_local(whole, like.device_mesh)
    return local(everywhere.redistribute(placements=like.placements))
