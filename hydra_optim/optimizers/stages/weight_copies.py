"""Copies of the weights that follow them from step to step, and are saved with the state."""

import contextlib
from collections.abc import Collection, Iterator
from types import NoneType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels.layouts import layouts_of
from hydra_optim.kernels.rounding import widened
from hydra_optim.kernels.tensors import laid_out, local
from hydra_optim.optimizers.groups import COUNTER_OF, StateDict, parameters
from hydra_optim.optimizers.step_inputs import DueCopies, StepInputs


class WeightCopies:
    """One tensor for each parameter that trains or has trained.

    Their count of steps stands in every group, so that it is saved and survives regrouping.
    """

    key: ClassVar[str]
    """What a parameter's state calls its copy."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        """Whether the copy of a bf16 or fp16 weight is fp32."""
        self.tensors: dict[Tensor, Tensor] = {}
        self.step = 0
        """The number of the step that is under way, counting from 1."""

    def steps(self, optimizer: Optimizer) -> int:
        counts = (group.get(COUNTER_OF[self.key], 0) for group in optimizer.param_groups)
        return int(max(counts, default=0))

    def set_steps(self, optimizer: Optimizer, steps: int) -> None:
        for group in optimizer.param_groups:
            group[COUNTER_OF[self.key]] = steps

    def has_started(self, steps: int) -> bool:
        """Whether the copies count.

        Before that they are placeholders, as weights may yet be loaded.
        """
        return steps > 0

    def begin_step(self, optimizer: Optimizer) -> None:
        self.step = self.steps(optimizer) + 1
        if not self.has_started(self.step - 1):
            self.tensors.clear()

    def due(self, optimizer: Optimizer, weights: list[Tensor]) -> DueCopies:
        """Before the update: the copies that must move in this step."""
        raise NotImplementedError

    def finish(self, optimizer: Optimizer, inputs: StepInputs) -> None:
        """After the update: move the due copies that no kernel has moved."""
        raise NotImplementedError

    def follow_weights(self, weights: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Make or refit the copies of these weights. Gives those that have one, and the copies."""
        copies: list[Any] = list(map(self.tensors.get, weights))
        if weights and NoneType not in set(map(type, copies)):
            kind = weights[0].device, self._dtype(weights[0])
            alike = layouts_of(copies).matches(layouts_of(weights))
            if alike and (copies[0].device, copies[0].dtype) == kind:
                return weights, copies
        found = {
            weight: self.fitted(copy, weight)
            for weight, copy in zip(weights, copies, strict=True)
            if copy is not None or trains(weight)
        }
        self.tensors |= found
        return list(found), list(found.values())

    def fitted(self, copy: Tensor | None, weight: Tensor) -> Tensor:
        """The copy, with the weight's device and layout. A resized weight gets a new copy."""
        if copy is None or copy.shape != weight.shape:
            return weight.detach().to(self._dtype(weight), copy=True)
        return laid_out(copy.to(weight.device, self._dtype(weight)), weight)

    def _dtype(self, weight: Tensor) -> torch.dtype:
        return widened(weight.dtype) if self.wide else weight.dtype

    def current(self, optimizer: Optimizer, dropped: Collection[int]) -> dict[Tensor, Tensor]:
        """The copies that still fit their weights. `dropped` has the ids of weights to omit."""
        known = self.tensors if self.has_started(self.steps(optimizer)) else {}
        weights = (w for w in parameters(optimizer) if w in known and id(w) not in dropped)
        return {weight: known[weight] for weight in weights if known[weight].shape == weight.shape}

    def in_place(
        self, optimizer: Optimizer, dropped: Collection[int]
    ) -> contextlib.AbstractContextManager[None]:
        """Inside the block, the model has the values of these copies."""
        return _put_in_place(self.current(optimizer, dropped))

    def save(self, optimizer: Optimizer, state_dict: StateDict, dropped: Collection[int]) -> None:
        state, current = state_dict["state"], self.current(optimizer, dropped)
        unused = {} if self.has_started(self.steps(optimizer)) else self.tensors
        ids = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, weight in zip(ids, parameters(optimizer), strict=True):
            # Saved before they exist too: a distributed load fills only the keys that it finds.
            if weight in current or trains(weight):
                copy = current.get(weight, unused.get(weight))
                copy = self.fitted(None, weight) if copy is None else copy
                state[index] = {**state.get(index, {}), self.key: copy}

    def take_out(self, optimizer: Optimizer, aligned: StateDict) -> dict[Tensor, Tensor]:
        found = {}
        for index, weight in enumerate(parameters(optimizer)):
            if self.key in (entry := aligned["state"].get(index, {})):
                found[weight] = self.fitted(entry.pop(self.key), weight)
                if not entry:
                    del aligned["state"][index]
        return found

    def restore(self, optimizer: Optimizer, tensors: dict[Tensor, Tensor]) -> None:
        self.tensors = tensors if self.has_started(self.steps(optimizer)) else {}


def trains(weight: Tensor) -> bool:
    """Whether it trains. GAN loops turn `requires_grad` off between backward and the step."""
    return weight.requires_grad or weight.grad is not None


@contextlib.contextmanager
def _put_in_place(copies: dict[Tensor, Tensor]) -> Iterator[None]:
    """Give each weight its copy's values for a while."""
    # Undone in reverse, which is exact also for weights that share memory.
    with contextlib.ExitStack() as undo:
        for weight, copy in copies.items():
            if (copy.device, copy.dtype) == (weight.device, weight.dtype):
                _swap(weight, copy)  # which needs no memory for another model
                undo.callback(_swap, weight, copy)
                # A state dict from before the block has this very tensor, and may be saved in it.
                undo.callback(setattr, local(copy), "data", local(copy).data)
                local(copy).data = local(weight).data
            else:
                undo.callback(_assign, weight, weight.detach().clone())
                _assign(weight, copy)
        yield


@torch.no_grad()
def _assign(weight: Tensor, values: Tensor) -> None:
    weight.copy_(values)


@torch.no_grad()
def _swap(first: Tensor, second: Tensor) -> None:
    held = first.detach().clone()
    first.copy_(second)
    second.copy_(held)
