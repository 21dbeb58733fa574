"""An optimizer's groups and state, as the parallel lists that a kernel takes."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels.layouts import Layouts, layouts_of
from hydra_optim.kernels.tensors import (
    across_shards,
    is_dense,
    is_sharded,
    laid_out,
    local,
)
from hydra_optim.optimizers.groups import Group


@dataclass
class Batch:
    """Parameters of one kind that all have a gradient, with their state.

    `params` and `grads` are this rank's parts of `owners` and of their gradients. Fast kernels walk
    memory without looking at strides, so these and the moments are dense and laid out alike.
    """

    optimizer: Optimizer
    groups: list[Group]
    homes: NDArray[np.intp]
    """Which of the groups each parameter is in."""
    owners: list[Tensor]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Any]]

    @property
    def group(self) -> Group:
        """For the settings that its groups share."""
        return self.groups[0]

    def each(self, key: str) -> NDArray[np.float64]:
        """A setting, for each parameter. torch allows a tensor for some."""
        return np.array([float(group[key]) for group in self.groups])[self.homes]

    @functools.cached_property
    def form(self) -> Layouts:
        return layouts_of(self.params)

    def moments(self, key: str, dtype: torch.dtype | None = None) -> list[Tensor]:
        """State of the parameters' shape, at first 0. Unless given, in the parameters' dtype."""
        dtype = dtype or self.params[0].dtype
        found: list[Any] = [state.get(key) for state in self.states]
        started = not any(map(operator.is_, found, itertools.repeat(None)))
        if started and layouts_of(found).matches(self.form) and found[0].dtype is dtype:
            return found
        found = []
        for owner, param, state in zip(self.owners, self.params, self.states, strict=True):
            if (moment := state.get(key)) is None:
                moment = state[key] = torch.zeros_like(owner, dtype=dtype)
            elif moment.dtype is not dtype or moment.is_sparse or _differ(local(moment), param):
                moment = state[key] = torch.empty_like(owner, dtype=dtype).copy_(moment.to_dense())
            found.append(local(moment))
        return found

    def scalars(self, key: str, device: torch.device | None = None) -> Tensor:
        """One scalar of each parameter's state, at first 0, as a vector to update in place.

        The entries in the state are views of it, so a batch's arithmetic on them is one launch.
        """
        owner, vectors = self.owners[0], vars(self.optimizer).setdefault("_vectors", _Vectors())
        device = device or owner.device
        current = [state.get(key) for state in self.states]
        vector: Tensor | None
        vector, views = vectors.get((id(owner), key), (None, ()))
        if (
            vector is None
            or vector.device != device
            or len(views) != len(current)
            or not all(map(operator.is_, views, current))
        ):
            dtype = torch.float32 if key == "step" else widened(owner.dtype)
            zero = torch.zeros((), dtype=dtype, device=device)
            vector = torch.stack(
                [zero if value is None else torch.as_tensor(value).to(zero) for value in current]
            )
            views = vector.unbind()
            for state, view in zip(self.states, views, strict=True):
                state[key] = view
            vectors[id(owner), key] = vector, views
        return vector

    def count_step(self, found_inf: Tensor | None) -> Tensor:
        """Count this step, unless it is skipped, and return each parameter's count."""
        return self.scalars("step").add_(1 if found_inf is None else 1 - self.beside(found_inf))

    def beside(self, scalar: Any) -> Any:
        return None if scalar is None else scalar.to(self.params[0].device)

    def whole(self, local_norms: Tensor, norm_type: float = 2) -> Tensor:
        """From norms of this rank's shards to those of the whole tensors."""
        return across_shards(local_norms, self.owners[0], norm_type)

    def write_back(self) -> None:
        """Update the owners for which `params` has a dense copy."""
        if self.params is not self.owners:
            for owner, param in zip(map(local, self.owners), self.params, strict=True):
                if param is not owner:
                    owner.copy_(param)

    def select(self, indices: Sequence[int]) -> "Batch":
        columns: list[list[Any]] = [self.owners, self.params, self.grads, self.states]
        chosen = ([column[index] for index in indices] for column in columns)
        return Batch(self.optimizer, self.groups, self.homes[list(indices)], *chosen)


def gather(
    optimizer: Optimizer, shared: Sequence[str] | None = None, takes_sparse: bool = False
) -> list[Batch]:
    """Given `shared`, a batch spans the groups that agree in those settings. Else it has one."""
    batches = []
    for groups in _agreeing(optimizer.param_groups, shared):
        found = [[p for p in group["params"] if p.grad is not None] for group in groups]
        homes = np.arange(len(groups)).repeat(list(map(len, found)))
        owners = list(itertools.chain(*found))
        for rows in layouts_of(owners).kinds.values():
            chosen = list(map(owners.__getitem__, rows))
            batches.append(_batch(optimizer, groups, homes[rows], chosen, takes_sparse))
    return batches


def _agreeing(groups: list[Group], shared: Sequence[str] | None) -> list[list[Group]]:
    if shared is None:
        return [[group] for group in groups]
    known: list[list[Any]] = []  # A setting may be a list or a tensor, which a dict cannot compare.
    sets: list[list[Group]] = []
    for group in groups:
        if (settings := list(map(group.get, shared))) not in known:
            known.append(settings)
            sets.append([])
        sets[known.index(settings)].append(group)
    return sets


def _batch(
    optimizer: Optimizer,
    groups: list[Group],
    homes: NDArray[np.intp],
    owners: list[Any],
    takes_sparse: bool,
) -> Batch:
    params, grads = owners, [param.grad for param in owners]
    states = list(map(optimizer.state.__getitem__, owners))
    if layouts_of(grads).matches(layouts_of(params)):
        return Batch(optimizer, groups, homes, owners, params, grads, states)
    if any(grad.is_sparse for grad in grads):
        if not takes_sparse:
            raise ConfigError(
                f"optimizer: {type(optimizer).__name__} cannot take sparse gradients. "
                "Build the embedding with sparse=False, or give it optimizer=sgd with no decay."
            )
        grads = [grad.to_dense() for grad in grads]
    if is_sharded(owners[0]):
        params = [local(param) for param in owners]
        grads = [local(p.grad.redistribute(placements=p.placements)) for p in owners]
    if not all(map(is_dense, params)):
        params = [param if is_dense(param) else param.clone() for param in params]
    if any(map(_differ, grads, params)):
        grads = list(map(laid_out, grads, params))
    return Batch(optimizer, groups, homes, owners, params, grads, states)


def _differ(tensor: Tensor, param: Tensor) -> bool:
    return tensor.stride() != param.stride()


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Vectors(dict[Hashable, tuple[Tensor, tuple[Tensor, ...]]]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Vectors, ()  # A copy starts empty: pickling would part the views from their vector.
