"""Lookahead (Zhang, Lucas, Hinton and Ba, 2019, arXiv:1907.08610)."""

import itertools
from collections.abc import Collection
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.config.schema import LookaheadConfig
from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import layouts_of
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import copy_local_, local
from hydra_optim.optimizers.groups import SLOW_WEIGHT, frozen_groups, random_bits_for, tensors_in
from hydra_optim.optimizers.stages.master_weights import trained_values
from hydra_optim.optimizers.stages.weight_copies import WeightCopies, trains
from hydra_optim.optimizers.step_inputs import DueCopies, StepInputs


class SlowWeights(WeightCopies):
    """Every `k` steps: slow += alpha * (fast - slow), then fast = slow."""

    key = SLOW_WEIGHT

    def __init__(self, config: LookaheadConfig, rounding: str = "auto") -> None:
        super().__init__(wide=rounding == "master")
        assert config.k is not None
        self.k, self.alpha, self.slow_init = config.k, config.alpha, config.slow_init
        self.stochastic = rounding != "nearest"

    def has_started(self, steps: int) -> bool:
        return steps >= (1 if self.slow_init == "start" else self.k)

    def in_place(
        self, optimizer: Optimizer, dropped: Collection[int]
    ) -> AbstractContextManager[None]:
        return super().in_place(optimizer, {*dropped, *_frozen(optimizer)})

    def due(self, optimizer: Optimizer, weights: list[Tensor]) -> DueCopies:
        if self.slow_init == "first_sync" and self.step <= self.k:
            return DueCopies()
        weights, slow = self.follow_weights(weights)
        if self.step % self.k:
            return DueCopies()
        copies = dict(zip(map(id, weights), slow, strict=True))
        for key in (*_frozen(optimizer), *map(id, itertools.filterfalse(trains, weights))):
            copies.pop(key, None)
        return DueCopies(weights, copies, self.alpha)

    @torch.no_grad()
    def finish(self, optimizer: Optimizer, inputs: StepInputs) -> None:
        """Sync the weights that no kernel has synced in its own pass."""
        if self.slow_init == "first_sync" and self.step == self.k:
            self.follow_weights(tensors_in(optimizer.param_groups))
        # What was frozen by hand has not moved. Its slow weight starts again when it trains.
        for weight in itertools.filterfalse(trains, inputs.slow.weights):
            del self.tensors[weight]
        weights = inputs.slow.left()
        trained = trained_values(optimizer, weights)
        pairs = list(zip(weights, trained, strict=True))
        # Each of the weights that share memory must start from the same values.
        fast = [values.clone() if id(w) in inputs.shared else values for w, values in pairs]
        for rows in layouts_of(fast).kinds.values():
            chosen = [weights[row] for row in rows]
            slow = [inputs.slow.copies[id(weight)] for weight in chosen]
            self._sync(optimizer, chosen, [fast[row] for row in rows], slow)
        for (weight, values), synced in zip(pairs, fast, strict=True):
            if synced is not values:
                values.copy_(synced)
            if values is not weight:
                copy_local_(weight, synced)

    def _sync(
        self, optimizer: Optimizer, weights: list[Tensor], fast: list[Tensor], slow: list[Tensor]
    ) -> None:
        fast, slow, rounding = list(map(local, fast)), list(map(local, slow)), None
        if self.stochastic and fast[0].dtype in HALF:
            # Negative, so that these are not the update's own bits.
            rounding = random_bits_for(weights, optimizer.param_groups, -self.step)
        has_kernel = fast[0].dtype == torch.float32 and kernels.has_fast_kernels(fast[0].device)
        if rounding or has_kernel or slow[0].dtype != fast[0].dtype:
            kernels.finish_(fast, kernels.Extras(slow=slow, alpha=self.alpha, rounding=rounding))
        else:
            foreach.pull_(slow, fast, self.alpha)


def _frozen(optimizer: Optimizer) -> list[int]:
    return list(map(id, tensors_in(frozen_groups(optimizer))))
