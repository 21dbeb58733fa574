"""Copies of the weights that follow them from step to step, and are saved with the state."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.config.schema import LookaheadConfig, WeightAverage
from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import by_kind
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.batches import widened
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.one_pass import rounding_for
from hydra_optim.optimizers.state.format import AVERAGE, COUNTER_OF, SLOW_WEIGHT, StateDict
from hydra_optim.optimizers.step_inputs import StepInputs


class WeightCopies:
    """One tensor for each trainable parameter.

    Their count of steps stands in every group, so that it is saved and survives regrouping.
    """

    key: ClassVar[str]
    """What a parameter's state calls its copy."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        """Whether the copy of a bf16 or fp16 weight is fp32."""
        self.tensors: dict[Tensor, Tensor] = {}
        self.in_template = False
        """From the distributed checkpoint's own step until a real one, or a load."""

    def covers(self, weight: Tensor) -> bool:
        return weight.requires_grad

    def steps(self, optimizer: Optimizer) -> int:
        return int(max(group.get(COUNTER_OF[self.key], 0) for group in optimizer.param_groups))

    def set_steps(self, optimizer: Optimizer, steps: int) -> None:
        for group in optimizer.param_groups:
            group[COUNTER_OF[self.key]] = steps

    def has_started(self, optimizer: Optimizer) -> bool:
        """Until then a copy only fills a checkpoint's layout: the weights may yet be loaded."""
        return self.steps(optimizer) > 0

    def fitted(self, tensor: Tensor, weight: Tensor) -> Tensor:
        return tensor.to(weight.device, widened(weight.dtype) if self.wide else weight.dtype)

    def copy_of(self, weight: Tensor) -> Tensor:
        return self.fitted(weight.detach().clone(), weight)

    def take_missing(self, optimizer: Optimizer) -> None:
        for weight in parameters(optimizer):
            if weight not in self.tensors and self.covers(weight):
                self.tensors[weight] = self.copy_of(weight)

    def begin_step(self, optimizer: Optimizer) -> int:
        """Count a step, and return the count."""
        if not self.has_started(optimizer):
            self.tensors.clear()
        self.in_template = False
        self.set_steps(optimizer, steps := self.steps(optimizer) + 1)
        return steps

    def before_update(self, optimizer: Optimizer, inputs: StepInputs) -> None:
        """Count the step, and tell the update which copies are due."""
        self.begin_step(optimizer)

    def save(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        state = state_dict["state"]
        ids = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, weight in zip(ids, parameters(optimizer), strict=True):
            # Saved before they exist too: a distributed load fills only the keys that it finds.
            if self.covers(weight):
                saved = self.tensors[weight] if weight in self.tensors else self.copy_of(weight)
                state[index] = {**state.get(index, {}), self.key: saved}

    def take_out(self, optimizer: Optimizer, aligned: StateDict) -> dict[Tensor, Tensor]:
        found = {}
        for index, weight in enumerate(parameters(optimizer)):
            if self.key in (entry := aligned["state"].get(index, {})):
                found[weight] = self.fitted(entry.pop(self.key), weight)
                if not entry:
                    del aligned["state"][index]
        return {weight: copy for weight, copy in found.items() if self.covers(weight)}

    def restore(self, optimizer: Optimizer, tensors: dict[Tensor, Tensor]) -> None:
        self.in_template = False
        self.tensors = tensors if self.has_started(optimizer) else {}

    def following(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        """The copies that follow their weights now."""
        known = self.tensors if self.has_started(optimizer) else {}
        return {w: known[w] for w in parameters(optimizer) if w in known and w.requires_grad}

    @contextlib.contextmanager
    def put_in_place(self, optimizer: Optimizer) -> Iterator[None]:
        copies, held = self.following(optimizer), {}
        with torch.no_grad():
            for weight, copy in copies.items():
                if copy.dtype == weight.dtype:
                    _swap(weight, copy)  # which needs no memory for another model
                else:
                    held[weight] = weight.detach().clone()
                    weight.copy_(copy)
        try:
            yield
        finally:
            with torch.no_grad():
                for weight, copy in copies.items():
                    weight.copy_(held[weight]) if weight in held else _swap(weight, copy)


def _swap(first: Tensor, second: Tensor) -> None:
    held = first.detach().clone()
    first.copy_(second)
    second.copy_(held)


class SlowWeights(WeightCopies):
    """Lookahead (Zhang, Lucas, Hinton and Ba, 2019): every `k` steps,

    slow += alpha * (fast - slow), then fast = slow.
    """

    key = SLOW_WEIGHT

    def __init__(self, config: LookaheadConfig, rounding: str = "auto") -> None:
        super().__init__(wide=rounding == "master")
        assert config.k is not None
        self.k, self.alpha, self.slow_init = config.k, config.alpha, config.slow_init
        self.stochastic = rounding != "nearest"

    def has_started(self, optimizer: Optimizer) -> bool:
        return self.steps(optimizer) >= (1 if self.slow_init == "start" else self.k)

    def following(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        frozen = {w for g in optimizer.param_groups if g.get("frozen") for w in g["params"]}
        return {w: slow for w, slow in super().following(optimizer).items() if w not in frozen}

    def before_update(self, optimizer: Optimizer, inputs: StepInputs) -> None:
        due = self.slow_init == "start" or self.has_started(optimizer)
        steps = self.begin_step(optimizer)
        if due:
            self.take_missing(optimizer)
            if steps % self.k == 0:
                inputs.slow, inputs.alpha = self.following(optimizer), self.alpha

    def after_update(self, optimizer: Optimizer) -> None:
        if self.slow_init == "first_sync" and self.steps(optimizer) == self.k:
            self.take_missing(optimizer)


class Average(WeightCopies):
    """average = decay * average + (1 - decay) * weight, from the weights before the first step."""

    key = AVERAGE

    def __init__(self, config: WeightAverage) -> None:
        super().__init__(wide=True)
        assert config.decay is not None
        self.decay, self.warmup = config.decay, config.warmup

    def before_update(self, optimizer: Optimizer, inputs: StepInputs) -> None:
        steps = self.begin_step(optimizer)
        self.take_missing(optimizer)
        decay = min(self.decay, (1 + steps) / (10 + steps)) if self.warmup else self.decay
        inputs.averages, inputs.average_weight = self.following(optimizer), 1 - decay


@torch.no_grad()
def follow(optimizer: Optimizer, inputs: StepInputs, rounding_step: int | None) -> None:
    """Move the copies that no kernel has moved in its own pass: the sync, then the average."""
    for weights in by_kind(list(inputs.slow)):
        fast, slow = _locals(weights, inputs.slow)
        rounding = None
        if rounding_step is not None and weights[0].dtype in HALF:
            # Negative, so that these are not the update's own bits.
            rounding = rounding_for(weights, optimizer.param_groups, -rounding_step)
        if rounding or _has_kernel(fast[0]):
            kernels.finish_(fast, kernels.Extras(slow=slow, alpha=inputs.alpha, rounding=rounding))
        else:
            foreach.pull_(slow, fast, inputs.alpha)
    for weights in by_kind(list(inputs.averages)):
        fast, averages = _locals(weights, inputs.averages)
        if fast[0].dtype != averages[0].dtype or _has_kernel(fast[0]):
            extras = kernels.Extras(averages=averages, average_weight=inputs.average_weight)
            kernels.finish_(fast, extras)
        else:
            foreach.lerp_(averages, fast, inputs.average_weight)


def _has_kernel(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and kernels.has_fast_kernels(weight.device)


def _locals(
    weights: list[Tensor], copies: dict[Tensor, Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    return list(map(local, weights)), [local(copies[weight]) for weight in weights]
