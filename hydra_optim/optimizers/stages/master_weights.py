"""`weight_rounding=master`: the update goes to fp32 copies (Micikevicius et al. 2018).

A master lives in its weight's state entry. Our kernels take it as one more column. For a class's
own step, the masters stand in for the weights.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels.layouts import Described, layouts_of, sharing_memory
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import copy_local_, laid_out, local
from hydra_optim.optimizers.groups import COUNTER_OF, MASTER, Closure, Entry, parameters
from hydra_optim.planning.optimizer_wrappers import innermost

MASTER_STEP = COUNTER_OF[MASTER]


def has_masters(optimizer: Optimizer) -> bool:
    return any(MASTER_STEP in group for group in optimizer.param_groups)


def count_steps(optimizer: Optimizer, more: int) -> None:
    """Add to the groups' count of steps. That key also tells that a checkpoint has masters."""
    steps = max((group.get(MASTER_STEP, 0) for group in optimizer.param_groups), default=0)
    for group in optimizer.param_groups:
        group[MASTER_STEP] = steps + more


def masters_for(weights: Sequence[Tensor], entries: Sequence[Entry]) -> list[Tensor]:
    """Each half-precision weight's master, laid out as it is. Makes those that are missing."""
    found: list[Any] = [entry.get(MASTER) for entry in entries]
    complete = NoneType not in set(map(type, found))
    alike = complete and layouts_of(found := Described(found)).matches(layouts_of(weights))
    if not (alike and (found[0].device, found[0].dtype) == (weights[0].device, torch.float32)):
        for entry, weight in zip(entries, weights, strict=True):
            entry[MASTER] = master_of(weight, entry)
        found = [entry[MASTER] for entry in entries]
    return found


def master_of(weight: Tensor, entry: Mapping[str, Any]) -> Tensor:
    """The master in this state entry, or a new one if the entry has none that fits."""
    master = entry.get(MASTER)
    if master is None or master.shape != weight.shape:
        return weight.detach().to(torch.float32, copy=True)
    return laid_out(master.to(weight.device, torch.float32), weight)


def tie_masters(optimizer: Optimizer) -> None:
    """Weights on one memory need masters on one memory, or each would undo the other's update."""
    first: dict[Any, Tensor] = {}
    for weight in sharing_memory(parameters(optimizer)):
        if weight.dtype in HALF:
            entry = optimizer.state[weight]
            memory = local(weight).data_ptr(), weight.shape, weight.stride()
            entry[MASTER] = first.setdefault(memory, master_of(weight, entry)).detach()


def drop_needless_masters(optimizer: Optimizer) -> None:
    """Drop the masters of weights that have been cast to fp32."""
    for weight in parameters(optimizer):
        entry = optimizer.state.get(weight, {})
        if weight.dtype not in HALF and entry.pop(MASTER, None) is not None and not entry:
            del optimizer.state[weight]


def trained_values(optimizer: Optimizer, weights: list[Tensor]) -> list[Tensor]:
    """After an update: each weight's master, or the weight itself if it has none."""
    masters: dict[int, Tensor] = {}
    for part in innermost(optimizer) if weights and has_masters(optimizer) else ():
        for weight in weights:
            if weight.dtype in HALF and MASTER in (entry := part.state.get(weight, {})):
                masters[id(weight)] = entry[MASTER] = master_of(weight, entry)
                if weight.grad is None:  # otherwise the update has read it
                    read_weight(weight, entry[MASTER])
    return [masters.get(id(weight), weight) for weight in weights]


@torch.no_grad()
def read_weight(weight: Tensor, master: Tensor) -> None:
    """Copy into the master each element of the weight that was changed since the last step."""
    ours, theirs = local(master), local(weight)
    torch.where(ours.to(theirs.dtype) == theirs, ours, theirs, out=ours)


@contextlib.contextmanager
def set_aside(state: Any) -> Iterator[None]:
    """Hide the masters inside the block, or a class would take their entries for started state."""
    entries = [entry for entry in state.values() if isinstance(entry, dict) and MASTER in entry]
    masters = [entry.pop(MASTER) for entry in entries]
    try:
        yield
    finally:
        for entry, master in zip(entries, masters, strict=True):
            entry[MASTER] = master


class MastersInPlace:
    """Inside the block, a part has masters with fp32 gradients in place of its half weights.

    Outside it the groups hold the model's own weights, which trainers look for there.
    """

    def __init__(self, part: Optimizer) -> None:
        self._part = part
        self._masters: dict[Tensor, Tensor] = {}
        self._kept: set[Tensor] = set()

    def __enter__(self) -> "MastersInPlace":
        for weight in (weight for weight in parameters(self._part) if weight.dtype in HALF):
            entry = self._part.state.get(weight, {})
            master = self._masters[weight] = master_of(weight, entry).detach()
            vars(master).update(vars(weight))  # marks that an optimizer may read
            master.requires_grad_(weight.requires_grad)
            if entry.pop(MASTER, None) is not None:
                self._kept.add(weight)
            for key, value in entry.items():  # made without masters, as Adagrad's is at its build
                if isinstance(value, Tensor) and value.dtype in HALF:
                    entry[key] = value.float()
        self._show_masters()
        return self

    def __exit__(self, *_: object) -> None:
        self._show_weights()
        for weight, master in self._masters.items():
            if weight in self._kept or weight.grad is not None or self._part.state.get(weight):
                self._part.state[weight][MASTER] = master.detach()

    def around(self, closure: Closure) -> Closure:
        """A closure that sees the model's own weights, for a class such as L-BFGS that calls it."""

        def on_the_weights() -> Any:
            self._show_weights()
            try:
                return closure()
            finally:
                self._show_masters()

        return on_the_weights

    def _show_masters(self) -> None:
        for weight, master in self._masters.items():
            read_weight(weight, master)
            master.grad = None if weight.grad is None else weight.grad.float()
        self._exchange(self._masters)

    def _show_weights(self) -> None:
        self._exchange({master: weight for weight, master in self._masters.items()})
        for weight, master in self._masters.items():
            copy_local_(weight, master)

    def _exchange(self, new: dict[Tensor, Tensor]) -> None:
        # In place, since some classes keep a reference to the list or to the state.
        for group in self._part.param_groups:
            group["params"][:] = [new.get(tensor, tensor) for tensor in group["params"]]
        entries = {new.get(key, key): entry for key, entry in self._part.state.items()}
        self._part.state.clear()
        self._part.state.update(entries)
