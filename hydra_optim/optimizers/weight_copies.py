"""Copies of the weights that follow them from step to step, and are saved with the state."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.schema import LookaheadConfig
from hydra_optim.kernels import foreach
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.state.format import LOOKAHEAD_STEP, SLOW_WEIGHT, StateDict


class WeightCopies:
    """One tensor for each trainable parameter."""

    key: ClassVar[str]
    """What a parameter's state calls its copy."""
    steps_key: ClassVar[str]
    """The count stands in every group, so that it is saved with them and survives regrouping."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, Tensor] = {}
        self.in_place = False
        self.in_template = False
        """From the distributed checkpoint's own step until a real one, or a load."""

    def steps(self, optimizer: Optimizer) -> int:
        return int(max(group.get(self.steps_key, 0) for group in optimizer.param_groups))

    def set_steps(self, optimizer: Optimizer, steps: int) -> None:
        for group in optimizer.param_groups:
            group[self.steps_key] = steps

    def has_started(self, optimizer: Optimizer) -> bool:
        """Until then a copy only fills a checkpoint's layout: the weights may yet be loaded."""
        return self.steps(optimizer) > 0

    def copy_of(self, weight: Tensor) -> Tensor:
        return weight.detach().clone()

    def take_missing(self, optimizer: Optimizer) -> None:
        for weight in parameters(optimizer):
            if weight not in self.tensors and weight.requires_grad:
                self.tensors[weight] = self.copy_of(weight)

    def save(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        state = state_dict["state"]
        ids = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, weight in zip(ids, parameters(optimizer), strict=True):
            # Saved before they exist too: a distributed load fills only the keys that it finds.
            if weight.requires_grad:
                saved = self.tensors[weight] if weight in self.tensors else self.copy_of(weight)
                state[index] = {**state.get(index, {}), self.key: saved}

    def take_out(self, optimizer: Optimizer, aligned: StateDict) -> dict[Tensor, Tensor]:
        found = {}
        for index, weight in enumerate(parameters(optimizer)):
            if self.key in (entry := aligned["state"].get(index, {})):
                found[weight] = entry.pop(self.key).to(weight.device, weight.dtype)
                if not entry:
                    del aligned["state"][index]
        return found

    def restore(self, optimizer: Optimizer, tensors: dict[Tensor, Tensor]) -> None:
        self.in_template = False
        self.tensors = tensors if self.has_started(optimizer) else {}

    @contextlib.contextmanager
    def put_in_place(self, optimizer: Optimizer) -> Iterator[None]:
        if self.in_place:
            yield
            return
        known = self.tensors if self.has_started(optimizer) else {}
        weights = [weight for weight in _training(optimizer) if weight in known]
        self._swap(weights)
        try:
            yield
        finally:
            self._swap(weights)

    @torch.no_grad()
    def _swap(self, weights: list[Tensor]) -> None:
        for weight in weights:
            held = weight.detach().clone()
            weight.copy_(self.tensors[weight])
            self.tensors[weight].copy_(held)
        self.in_place = not self.in_place


class SlowWeights(WeightCopies):
    """Lookahead: k steps forward, one step back (Zhang, Lucas, Hinton and Ba, 2019)."""

    key, steps_key = SLOW_WEIGHT, LOOKAHEAD_STEP

    def __init__(self, config: LookaheadConfig) -> None:
        super().__init__()
        assert config.k is not None
        self.k, self.alpha, self.slow_init = config.k, config.alpha, config.slow_init

    def has_started(self, optimizer: Optimizer) -> bool:
        return self.steps(optimizer) >= (1 if self.slow_init == "start" else self.k)

    def prepare(self, optimizer: Optimizer) -> None:
        self.in_template = False
        if not (started := self.has_started(optimizer)):
            self.tensors.clear()
        if started or self.slow_init == "start":
            self.take_missing(optimizer)

    @torch.no_grad()
    def follow(self, optimizer: Optimizer) -> None:
        """Every `k` steps: slow += alpha * (fast - slow), then fast = slow."""
        self.set_steps(optimizer, steps := self.steps(optimizer) + 1)
        if steps % self.k == 0:
            self.take_missing(optimizer)
            fast = _training(optimizer)
            foreach.pull_([self.tensors[weight] for weight in fast], fast, self.alpha)


def _training(optimizer: Optimizer) -> list[Tensor]:
    groups = (group for group in optimizer.param_groups if not group.get("frozen"))
    return [weight for group in groups for weight in group["params"] if weight.requires_grad]
