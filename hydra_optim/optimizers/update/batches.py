"""An optimizer's groups and state, as the parallel lists that a back end takes."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels.layouts import Described, Layouts, layouts_of
from hydra_optim.kernels.rounding import widened
from hydra_optim.kernels.tensors import across_shards, is_sharded, laid_out, local
from hydra_optim.optimizers.groups import Entry, Group, names_in, tensors_in
from hydra_optim.optimizers.members import resized_error


@dataclass
class Batch:
    """Weights of one device, dtype and sharding that have a gradient, from groups that agree.

    It lasts for one step. Fast kernels walk memory without looking at shapes or strides, so all
    that it gives out has been checked against `params`, and is laid out as they are.
    """

    optimizer: Optimizer
    groups: list[Group]
    group_index: NDArray[np.intp]
    """Which of the groups each weight is in."""
    weights: list[Tensor]
    given_grads: list[Any]
    """The weights' `.grad`, unchanged. `grads` has them as a kernel needs them."""
    is_cut: bool = False
    """For Muon: whether some weight is several matrices, which its class would take for one."""
    falls_back: bool = False
    """For timm's Muon: whether these go to its own AdamW."""
    may_cast: bool = True
    """Whether state of another dtype or device is converted, and not refused."""
    started: dict[str, list[bool]] = field(default_factory=dict)
    """For a moment that some weights lacked until this step, which of them had it."""
    _moments: dict[str, list[Tensor]] = field(default_factory=dict)

    @property
    def group(self) -> Group:
        """The first group, from which to read the settings that all its groups share."""
        return self.groups[0]

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype

    @functools.cached_property
    def params(self) -> list[Tensor]:
        """This rank's parts of the weights."""
        return Described(map(local, self.weights)) if is_sharded(self.weights[0]) else self.weights

    @functools.cached_property
    def layouts(self) -> Layouts:
        return layouts_of(self.params)

    @property
    def is_dense(self) -> bool:
        """Whether `params` are all ordinary tensors without gaps."""
        return self.layouts.strides is not None

    @functools.cached_property
    def has_usual_grads(self) -> bool:
        if self.params is not self.weights:
            return False
        self.given_grads = Described(self.given_grads)
        return self._fit(self.given_grads, self.dtype)

    @property
    def has_alike_grads(self) -> bool:
        """Whether `grads` are of the weights' own kind and layout."""
        usual = self.has_usual_grads
        return usual or (not self.has_sparse_grads and self._fit(self.grads, self.dtype))

    @property
    def has_sparse_grads(self) -> bool:
        return not self.has_usual_grads and any(grad.is_sparse for grad in self.given_grads)

    @functools.cached_property
    def grads(self) -> list[Tensor]:
        """This rank's parts of the gradients, or dense copies of them."""
        if self.has_usual_grads:
            return self.given_grads
        self.check_grad_shapes()
        grads = [grad.to_dense() if grad.is_sparse else grad for grad in self.given_grads]
        if self.params is not self.weights:  # a gradient may be a sum that is spread over the ranks
            pairs: Any = zip(grads, self.weights, strict=True)
            grads = [local(grad.redistribute(placements=w.placements)) for grad, w in pairs]
        return list(map(laid_out, grads, self.params)) if self.is_dense else grads

    def check_grad_shapes(self) -> None:
        for weight, grad in zip(self.weights, self.given_grads, strict=True):
            if grad.shape != weight.shape:
                raise resized_error(self.name(weight), "gradient", grad.shape, weight.shape)

    def refuse_sparse_grads(self) -> None:
        if self.has_sparse_grads:
            raise ConfigError(
                f"optimizer: {type(self.optimizer).__name__} cannot take sparse gradients. "
                "Build the embedding with sparse=False, or give it optimizer=sgd with no decay."
            )

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return list(map(self.optimizer.state.__getitem__, self.weights))

    def rows(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Each weight, its given gradient, and the index of its group."""
        return zip(self.weights, self.given_grads, self.group_index.tolist(), strict=True)

    def name(self, weight: Tensor) -> str:
        return next(filter(None, (names_in(group).get(id(weight)) for group in self.groups)))

    def each(self, key: str) -> NDArray[np.float64]:
        """The value of a group setting for each weight, as floats, since torch allows tensors."""
        return np.array([float(group[key]) for group in self.groups])[self.group_index]

    def moments(self, key: str, dtype: torch.dtype | None = None) -> list[Tensor]:
        """State of the weights' shape, at first 0. Unless given, in the weights' dtype."""
        if key not in self._moments:
            found = self.fit_moments(key, dtype or self.dtype)
            if found is None:
                self.started[key] = [entry.get(key) is not None for entry in self.entries]
                for weight, entry in zip(self.weights, self.entries, strict=True):
                    if entry.get(key) is None:
                        entry[key] = torch.zeros_like(weight, dtype=dtype)
                found = [local(entry[key]) for entry in self.entries]
            self._moments[key] = found
        return self._moments[key]

    def fit_moments(self, key: str, dtype: torch.dtype) -> list[Tensor] | None:
        """Make the existing moments fit their weights. Returns them, or None if one is missing."""
        found: list[Any] = [entry.get(key) for entry in self.entries]
        if self.params is not self.weights:
            found = list(map(local, found))
        complete = NoneType not in set(map(type, found))
        if complete and self._fit(found := Described(found), dtype):
            return found
        for weight, entry in zip(self.weights, self.entries, strict=True):
            if (moment := entry.get(key)) is not None:
                entry[key] = self._fitted(key, moment, weight, dtype)
        return [local(entry[key]) for entry in self.entries] if complete else None

    def _fit(self, tensors: list[Tensor], dtype: torch.dtype) -> bool:
        alike = layouts_of(tensors).matches(self.layouts)
        return alike and tensors[0].dtype is dtype and tensors[0].device == self.device

    def _fitted(self, key: str, moment: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if moment.shape != weight.shape:
            raise resized_error(self.name(weight), key, moment.shape, weight.shape)
        if moment.dtype is dtype and moment.device == weight.device and not moment.is_sparse:
            return laid_out(moment, weight) if self.is_dense else moment
        if not (self.may_cast or moment.is_sparse):
            raise RuntimeError(
                f"{self.name(weight)} is now {weight.dtype} on {weight.device}, but its {key} is "
                f"{moment.dtype} on {moment.device}. To convert the state too, call "
                "hydra_optim.replan(optimizer, model, cfg)."
            )
        return torch.empty_like(weight, dtype=dtype).copy_(moment.to_dense())

    def scalars(self, key: str, device: torch.device | None = None) -> Tensor:
        """One scalar of each weight's state, at first 0, as a vector to update in place.

        The entries in the state are views of it, so a batch's arithmetic on them is one launch.
        """
        device = device or self.device
        dtype = torch.float32 if key == "step" else widened(self.dtype)
        found: list[Any] = [entry.get(key) for entry in self.entries]
        if _are_side_by_side(found) and (found[0].device, found[0].dtype) == (device, dtype):
            return found[0].as_strided((len(found),), (1,))  # type: ignore[no-any-return]
        zero = torch.zeros((), dtype=dtype, device=device)
        values = [zero if value is None else torch.as_tensor(value).to(zero) for value in found]
        vector = torch.stack([value.reshape(()) for value in values])
        for entry, view in zip(self.entries, vector.unbind(), strict=True):
            entry[key] = view
        return vector

    def count_step(self, found_inf: Tensor | None) -> Tensor:
        """Count this step, unless it is skipped, and return each weight's count."""
        return self.scalars("step").add_(1 if found_inf is None else 1 - self.on_device(found_inf))

    def on_device(self, scalar: Any) -> Any:
        return None if scalar is None else scalar.to(self.device)

    def whole(self, local_norms: Tensor, norm_type: float = 2) -> Tensor:
        """From norms of this rank's shards to those of the whole tensors."""
        return across_shards(local_norms, self.weights[0], norm_type)

    def by_group(self) -> list["Batch"]:
        """One batch for each group, for a back end that takes one lr and one weight decay."""
        if len(self.groups) == 1:
            return [self]
        ends = np.bincount(self.group_index).cumsum().tolist()
        parts = []
        for group, start, end in zip(self.groups, [0, *ends], ends, strict=False):
            if start < end:
                parts.append(part := self._part(operator.itemgetter(slice(start, end))))
                part.groups, part.group_index = [group], np.zeros(end - start, np.intp)
        return parts

    def select(self, rows: Sequence[int]) -> "Batch":
        part = self._part(lambda each: [each[row] for row in rows])
        part.group_index = self.group_index[list(rows)]
        return part

    def _part(self, pick: Callable[[list[Any]], list[Any]]) -> "Batch":
        """Some of the rows, with what has been worked out for them."""
        moments = {key: pick(each) for key, each in self._moments.items()}
        weights, grads = pick(self.weights), pick(self.given_grads)
        part = replace(self, weights=weights, given_grads=grads, started={}, _moments=moments)
        for name in vars(self).keys() & {"grads", "entries"}:
            vars(part)[name] = pick(vars(self)[name])
        return part


def gather(optimizer: Optimizer, shared: Sequence[str] | None = None) -> list[Batch]:
    """The batches of all parameters that have a gradient.

    Args:
        shared: A batch spans the groups that agree in these settings. With None it has one group.
    """
    batches: list[Batch] = []
    for groups in _agreeing(optimizer.param_groups, shared):
        weights = tensors_in(groups)
        group_index = np.arange(len(groups)).repeat([len(group["params"]) for group in groups])
        batch = Batch(optimizer, groups, group_index, weights, [w.grad for w in weights])
        if NoneType in set(map(type, batch.given_grads)):
            batch = batch.select([i for i, g in enumerate(batch.given_grads) if g is not None])
        batch.weights = Described(batch.weights)
        kinds = list(layouts_of(batch.weights).kinds.values())
        batches += [batch] if len(kinds) == 1 else map(batch.select, kinds)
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


def _are_side_by_side(scalars: list[Any]) -> bool:
    """Whether the scalars lie next to each other in memory. Only their addresses can tell."""
    if not set(map(type, scalars)) <= {Tensor}:
        return False
    start, width = scalars[0].data_ptr(), scalars[0].itemsize
    wanted = range(start, start + width * len(scalars), width)
    return list(map(Tensor.data_ptr, scalars)) == list(wanted)
