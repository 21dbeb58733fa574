"""`weight_rounding=master`: an optimizer updates fp32 copies (Micikevicius et al. 2018)."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import Closure, parameters
from hydra_optim.optimizers.state.format import MASTER
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.weight_copies import WeightCopies


class MasterWeights(WeightCopies):
    """The groups hold the model's own weights, which trainers look for there. The masters take
    their places only while a part steps, saves or loads, so it makes fp32 state."""

    key = MASTER

    def __init__(self) -> None:
        super().__init__(wide=True)

    def covers(self, weight: Tensor) -> bool:
        return weight.dtype in HALF

    def copy_of(self, weight: Tensor) -> Tensor:
        master = super().copy_of(weight)
        vars(master).update(vars(weight))  # marks that an optimizer may read
        return master

    def widen_state(self, part: Optimizer) -> None:
        """For state that was made without masters, as Adagrad makes it when it is built."""
        for weight in filter(self.covers, parameters(part)):
            for key, value in (entry := part.state.get(weight, {})).items():
                if isinstance(value, Tensor) and value.dtype in HALF:
                    entry[key] = value.float()

    def narrow_state(self, part: Optimizer) -> None:
        """For state that goes on without masters."""
        for weight in filter(self.covers, parameters(part)):
            for key, value in (entry := part.state.get(weight, {})).items():
                if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape:
                    entry[key] = value.to(weight.dtype)

    @contextlib.contextmanager
    def standing_in(self, parts: Collection[Optimizer]) -> Iterator[None]:
        for part in parts:
            self.take_missing(part)
        for weight, master in self.tensors.items():
            master.requires_grad_(weight.requires_grad)
        _exchange(parts, self.tensors)
        # A load replaces these, and a failure restores them.
        states = [part.state for part in parts]
        try:
            yield
        finally:
            _exchange(parts, self._weights())
            for state in states:
                _rekey(state, self._weights())
            for master in self.tensors.values():
                master.requires_grad_(False).grad = None

    @contextlib.contextmanager
    def updating(self, parts: Collection[Optimizer], inputs: StepInputs) -> Iterator[None]:
        """The masters stand in with the weights' gradients, and the weights then follow them."""
        with self.standing_in(parts):
            self._read_weights()
            for copies in (inputs.slow, inputs.averages):
                copies.update({m: copies.pop(w) for w, m in self.tensors.items() if w in copies})
            yield
            self._write_weights()

    def around(self, closure: Closure, parts: Collection[Optimizer]) -> Closure:
        """For a part that moves the masters and then evaluates the model, as L-BFGS does."""

        def on_the_weights() -> Any:
            self._write_weights()
            _exchange(parts, self._weights())
            try:
                return closure()
            finally:
                _exchange(parts, self.tensors)
                self._read_weights()

        return on_the_weights

    def _weights(self) -> dict[Tensor, Tensor]:
        return {master: weight for weight, master in self.tensors.items()}

    @torch.no_grad()
    def _read_weights(self) -> None:
        for weight, master in self.tensors.items():
            # Where someone has loaded or clamped a weight since, theirs is the value.
            ours, theirs = local(master), local(weight)
            torch.where(ours.to(theirs.dtype) == theirs, ours, theirs, out=ours)
            master.grad = None if weight.grad is None else weight.grad.float()

    @torch.no_grad()
    def _write_weights(self) -> None:
        for weight, master in self.tensors.items():
            local(weight).copy_(local(master))


def _exchange(parts: Collection[Optimizer], new: dict[Tensor, Tensor]) -> None:
    for part in parts:
        for group in part.param_groups:
            group["params"][:] = [new.get(tensor, tensor) for tensor in group["params"]]
        _rekey(part.state, new)


def _rekey(state: dict[Tensor, Any], new: dict[Tensor, Tensor]) -> None:
    entries = {new.get(key, key): entry for key, entry in state.items()}
    state.clear()
    state.update(entries)
