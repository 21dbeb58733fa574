"""Steps a Muon that `muon.py` cannot replace: a subclass, or one with an option that it lacks.

The class's own step must still see each matrix whole and alone. So a shallow copy of the optimizer
steps the matrices of one parameter at a time. Under FSDP2, every rank gathers and steps every
matrix.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers.groups import Entry, Group, own_attributes
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.step_hooks import call_class
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.optimizers.update.matrices import Cut, cuts_in


def step(batch: Batch, sharding: Sharding) -> None:
    cuts = cuts_in(batch.optimizer, batch.groups)
    for (weight, _, index), entry in zip(batch.rows(), batch.entries, strict=True):
        _step(batch, batch.groups[index], weight, entry, sharding, cuts[id(weight)])


def _step(
    batch: Batch, group: Group, weight: Any, entry: Entry, sharding: Sharding, cut: Cut
) -> None:
    def gathered(tensor: Tensor) -> Tensor:
        return sharding.gathered(tensor, by_matrix=cut.is_stack).detach()

    def pieces(whole: Tensor) -> list[Tensor]:
        boxes = cut.boxes(whole.shape)
        views = [whole[tuple(slice(axis.start, axis.stop) for axis in box)] for box in boxes]
        return [view[0] for view in views] if cut.is_stack else views

    whole = gathered(weight)
    moments = {key: gathered(value) for key, value in entry.items() if _fits(value, weight)}
    views = {key: pieces(moment) for key, moment in moments.items()}
    stand_ins, state = pieces(whole), defaultdict[Tensor, Any](dict)
    for index, grad in enumerate(pieces(gathered(weight.grad))):
        stand_ins[index].grad = grad
        state[stand_ins[index]] = {
            key: views[key][index] if key in views else copy.deepcopy(value)
            for key, value in entry.items()
        }

    cls = type(batch.optimizer)
    twin = cls.__new__(cls)
    only_these = {"param_groups": [group | {"params": stand_ins}], "state": state}
    twin.__setstate__(own_attributes(batch.optimizer) | only_these)
    call_class(twin)

    sharding.store_gathered(whole, weight, by_matrix=cut.is_stack)
    for key, value in state[stand_ins[0]].items():
        if not _fits(value, stand_ins[0]):
            entry[key] = value
            continue
        if key not in moments:
            entry[key] = torch.empty_like(weight, dtype=value.dtype)
            moments[key] = torch.empty_like(whole, dtype=value.dtype)
        for view, stand_in in zip(pieces(moments[key]), stand_ins, strict=True):
            view.copy_(state[stand_in][key])
        sharding.store_gathered(moments[key], entry[key], by_matrix=cut.is_stack)


def _fits(value: object, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == weight.shape
