"""What our LAMB and NovoGrad and our subclasses of apex have in common: torch's kind of state."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels import foreach
from hydra_optim.kernels.tensors import is_dense, is_sharded, kind_of, laid_out, local
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.kernel_choice import StepInputs
from hydra_optim.optimizers.state.apex_checkpoints import to_torch_format

State = dict[str, Any]


@dataclass
class Batch:
    """Parameters of one group and one kind that all have a gradient, with their state.

    `params` and `grads` are this rank's parts of `owners` and of their gradients. The kernels walk
    memory without looking at strides, so these and the moments are dense and laid out alike.
    """

    group: Group
    owners: list[Tensor]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]

    def moments(self, key: str) -> list[Tensor]:
        if is_sharded(self.owners[0]):
            return [local(state[key]) for state in self.states]
        return [state[key] for state in self.states]

    def norms(self, tensors: list[Tensor], norm_type: float = 2) -> Tensor:
        """The norm, over all ranks, of one tensor for each parameter."""
        return foreach.across_shards(foreach.norms(tensors, norm_type), self.owners[0], norm_type)

    def write_back(self) -> None:
        """Update the owners for which `params` has a dense copy."""
        if self.params is not self.owners:
            for owner, param in zip(map(local, self.owners), self.params, strict=True):
                if param is not owner:
                    owner.copy_(param)

    def select(self, indices: Sequence[int]) -> "Batch":
        columns: list[list[Any]] = [self.owners, self.params, self.grads, self.states]
        return Batch(self.group, *([column[index] for index in indices] for column in columns))


class FusedOptimizer(Optimizer):
    """Keeps everything that it learns per parameter, so that a checkpoint can follow names."""

    moment_keys: ClassVar[tuple[str, ...]] = ()
    """State shaped like the parameter, which starts at zero."""
    fp32_keys: ClassVar[tuple[str, ...]] = ()
    """State that is fp32 also for a half-precision parameter."""

    def update(self, batches: list[Batch], inputs: StepInputs) -> None:
        raise NotImplementedError

    def step(
        self, closure: Callable[[], Any] | None = None, inputs: StepInputs | None = None
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if batches := [batch for group in self.param_groups for batch in self._gather(group)]:
                self.update(batches, inputs or StepInputs())
                for batch in batches:
                    batch.write_back()
        return loss

    def _gather(self, group: Group) -> Iterable[Batch]:
        kinds = defaultdict(list)
        for param in group["params"]:
            if param.grad is not None:
                kinds[kind_of(param)].append(param)
        return [self._batch(group, owners) for owners in kinds.values()]

    def _batch(self, group: Group, owners: list[Any]) -> Batch:
        params, grads = owners, [param.grad for param in owners]
        if any(grad.is_sparse for grad in grads):
            raise ConfigError(
                f"optimizer: {type(self).__name__} cannot take sparse gradients. "
                "Build the embedding with sparse=False, or give it optimizer=sgd with no decay."
            )
        if is_sharded(owners[0]):
            params = [local(param) for param in owners]
            grads = [local(p.grad.redistribute(placements=p.placements)) for p in owners]
        batch = Batch(group, owners, params, grads, [self.state[param] for param in owners])
        strides = [param.stride() for param in params]
        for key in self.moment_keys:
            if not all(key in state for state in batch.states):
                for owner, state in zip(owners, batch.states, strict=True):
                    if key not in state:
                        state[key] = torch.zeros_like(owner, dtype=self._dtype(owner, key))
            if [moment.stride() for moment in batch.moments(key)] != strides:
                for owner, state in zip(owners, batch.states, strict=True):
                    state[key] = laid_out(state[key], owner)
                batch.params = [p if is_dense(p) else p.clone() for p in params]
                strides = [param.stride() for param in batch.params]
        if [grad.stride() for grad in grads] != strides:
            batch.grads = [laid_out(*pair) for pair in zip(grads, batch.params, strict=True)]
        return batch

    def _dtype(self, param: Tensor, key: str) -> torch.dtype:
        wide = key in self.fp32_keys
        return torch.promote_types(param.dtype, torch.float32) if wide else param.dtype

    def scalars(self, batch: Batch, key: str, device: torch.device | None = None) -> Tensor:
        """One scalar of each parameter's state, at first 0, as a vector to update in place.

        The entries in the state are views of it, so a batch's arithmetic on them is one launch.
        """
        owner = batch.owners[0]
        device = device or owner.device
        current = [state.get(key) for state in batch.states]
        vector, views = self._vectors.get((id(owner), key), (None, ()))
        if (
            vector is None
            or vector.device != device
            or len(views) != len(current)
            or not all(map(operator.is_, views, current))
        ):
            dtype = torch.float32 if key == "step" else self._dtype(owner, key)
            zero = torch.zeros((), dtype=dtype, device=device)
            vector = torch.stack(
                [zero if value is None else torch.as_tensor(value).to(zero) for value in current]
            )
            views = vector.unbind()
            for state, view in zip(batch.states, views, strict=True):
                state[key] = view
            self._vectors[id(owner), key] = vector, views
        return vector

    @cached_property
    def _vectors(self) -> "_Vectors":
        return _Vectors()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch loads, which would round all state to the parameter's dtype."""
        final: dict[str, Any] = {}

        def restore_precision(_: Optimizer) -> None:
            for saved, group in zip(final["param_groups"], self.param_groups, strict=True):
                for index, param in zip(saved["params"], group["params"], strict=True):
                    state = final["state"].get(index, {})
                    for key in state.keys() & self.fp32_keys:
                        exact = state[key].to(param.device, self._dtype(param, key), copy=True)
                        self.state[param][key] = exact
                for key, default in self.defaults.items():
                    group.setdefault(key, default)  # Another back end's groups have other keys.

        # Innermost, so that we see what other hooks made of the checkpoint, and they our result.
        with (
            self.register_load_state_dict_pre_hook(lambda _, loaded: final.update(loaded)),
            self.register_load_state_dict_post_hook(restore_precision, prepend=True),
        ):
            # Not `super()`: that may be apex's loader, which expects state in the groups.
            Optimizer.load_state_dict(self, to_torch_format(state_dict))


class _Vectors(dict[Hashable, tuple[Tensor, tuple[Tensor, ...]]]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Vectors, ()  # A copy starts empty: pickling would part the views from their vector.
