"""Shows Muon each matrix whole and alone: gathered from its shards, or cut from a stack of experts.

The update is the class's own. A twin of the optimizer takes it on stand-ins, for one parameter at a
time, so that no more than one is ever gathered.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.optimizers.groups import Entry, own_attributes
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.step_hooks import call_class
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.planning.muon import is_stack
from hydra_optim.selection.model.inventory import Inventory


def stacked_names(model: nn.Module) -> frozenset[str]:
    """The parameters that are a stack of matrices: three dimensions, and no convolution's."""
    return frozenset(info.name for info in Inventory(model).parameters if is_stack(info))


def step_matrices(batch: Batch, sharding: Sharding) -> None:
    for weight, entry in zip(batch.weights, batch.entries, strict=True):
        _step(batch, weight, entry, sharding, batch.are_stacks)


def _step(batch: Batch, weight: Any, entry: Entry, sharding: Sharding, is_stack: bool) -> None:
    def matrices(tensor: Tensor) -> Tensor:
        whole = sharding.gathered(tensor, by_matrix=is_stack).detach()
        return whole if is_stack else whole[None]

    def store(stack: Tensor, tensor: Tensor) -> None:
        sharding.store_gathered(stack if is_stack else stack[0], tensor, by_matrix=is_stack)

    weights, grads = matrices(weight), matrices(weight.grad)
    moments = {key: matrices(value) for key, value in entry.items() if _fits(value, weight)}
    stand_ins, state = list(weights), defaultdict[Tensor, Any](dict)
    for index, stand_in in enumerate(stand_ins):
        stand_in.grad = grads[index]
        for key, value in entry.items():
            state[stand_in][key] = moments[key][index] if key in moments else copy.deepcopy(value)

    cls = type(batch.optimizer)
    twin = cls.__new__(cls)
    only_these = {"param_groups": [batch.group | {"params": stand_ins}], "state": state}
    twin.__setstate__(own_attributes(batch.optimizer) | only_these)
    call_class(twin)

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
