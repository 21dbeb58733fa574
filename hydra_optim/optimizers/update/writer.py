"""Changes weights and moments as `weight_rounding` asks, for an algorithm written in torch."""

import torch
from torch import Tensor

from hydra_optim import kernels
from hydra_optim.kernels import Column, Extras, Formula, Pass
from hydra_optim.kernels.steps import Each
from hydra_optim.kernels.tensors import copy_local_, laid_out
from hydra_optim.optimizers.stages.master_weights import read_weight
from hydra_optim.optimizers.update.batches import Batch

ByRow = dict[int, Tensor]
"""A tensor for some weights of a batch, by their rows. Each is this rank's shard."""


class Writer:
    """Writes with our kernels under stochastic rounding, and otherwise with torch's operators."""

    def __init__(self, batch: Batch, extras: Extras) -> None:
        self._batch, self._rounding, self._masters = batch, extras.rounding, extras.masters
        self.lrs, self.decays = batch.each("lr"), batch.each("weight_decay")
        self.state_dtype = kernels.moment_dtype(batch.dtype) if extras.rounding else batch.dtype
        self.state_dtype = torch.float32 if extras.masters else self.state_dtype

    def moments(self, key: str) -> list[Tensor]:
        return self._batch.moments(key, self.state_dtype)

    def lerp_(self, key: str, ends: ByRow, share: float) -> ByRow:
        """Move these moments a share of the way, and return them."""
        every = self.moments(key)
        moments = {row: every[row] for row in ends}
        if self._rounding:
            self._rounded(moments, ends, lr=-share, decay=-1.0, salt=kernels.name_key(key))
        else:
            for row, moment in moments.items():
                moment.lerp_(ends[row].to(moment.dtype), share)
        return moments

    def descend_(self, updates: ByRow, scales: dict[int, float]) -> None:
        """W ← (1 - lr decay) W - lr scale update"""
        weights, rows = self._batch.params, list(updates)
        if self._rounding:
            factors = [scales[row] for row in rows]
            lrs, decays = self.lrs[rows] * factors, self.decays[rows] / factors
            self._rounded({row: weights[row] for row in rows}, updates, lrs, decays, salt=0)
            return
        for row, update in updates.items():
            exact, lr = (self._masters or weights)[row], float(self.lrs[row])
            if self._masters:
                read_weight(weights[row], exact)
            if decay := float(self.decays[row]):
                exact.mul_(1 - lr * decay)
            exact.add_(update, alpha=-lr * scales[row])
            if self._masters:
                copy_local_(weights[row], exact)

    def _rounded(self, targets: ByRow, terms: ByRow, lr: Each, decay: Each, salt: int) -> None:
        """target ← (1 - lr decay) target - lr term, which is a step of SGD with decoupled decay."""
        assert self._rounding is not None
        keys, offsets = self._rounding.keys, self._rounding.offsets
        rounding = kernels.Rounding(
            [keys[row] ^ salt for row in targets],
            self._rounding.step,
            [offsets[row] for row in targets] if offsets else (),
        )
        given = [laid_out(terms[row], target) for row, target in targets.items()]
        if len({term.dtype for term in given}) > 1:  # a kernel's column has one
            given = [term.float() for term in given]
        kernels.elementwise_(
            Pass.SGD,
            {Column.PARAM: list(targets.values()), Column.GRAD: given},
            Formula(),
            lr=lr,
            weight_decay=decay,
            decoupled=True,
            extras=Extras(rounding=rounding),
        )
