"""The shapes, strides and kinds of a list of tensors, cached for lists that look the same.

Any tensor may be replaced or cast between two steps, and asking each again in Python takes as long
as a third of the update. The guards of torch's compiler ask in C++, and hold no tensor.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hydra_optim import private_api
from hydra_optim.kernels.tensors import PLAIN, is_dense, kind_of, local

_MOST_KEYS, _MOST_FOR_A_KEY = 1024, 16


@dataclass(frozen=True, eq=False)
class Layouts:
    kinds: dict[Hashable, list[int]]
    """The positions of each kind of tensor."""
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]] | None
    """None unless all are ordinary dense tensors of one kind."""

    @functools.cached_property
    def _geometry(self) -> tuple[Any, ...]:
        return _first_seen((tuple(self.shapes), tuple(self.strides or ())))

    def matches(self, other: "Layouts") -> bool:
        """Whether a kernel can walk the memory of both lists side by side."""
        same = self._geometry is other._geometry or self._geometry == other._geometry
        return same and self.strides is not None

    def equals(self, other: "Layouts") -> bool:
        return self is other or (self.kinds, self._geometry) == (other.kinds, other._geometry)


@functools.lru_cache(maxsize=256)
def _first_seen(geometry: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return one shared object for equal geometries, so that `is` can compare them."""
    return geometry


class Described(list[Tensor]):
    """A list of tensors with its layouts, read once. It must not outlive the step that made it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__(tensors)
        self.layouts = _read(self)


_KNOWN: dict[Hashable, deque[tuple[Any, Layouts]]] = {}


def layouts_of(tensors: Sequence[Tensor]) -> Layouts:
    return tensors.layouts if isinstance(tensors, Described) else _read(tensors)


def _read(tensors: Sequence[Tensor]) -> Layouts:
    if not tensors:
        return Layouts({}, [], None)
    key = len(tensors), tensors[0].shape, tensors[-1].shape
    for guards, layouts in tuple(_KNOWN.get(key, ())):
        if guards.check(*tensors):
            return layouts

    kinds = defaultdict(list)
    for position, tensor in enumerate(tensors):
        kinds[kind_of(tensor)].append(position)
    shapes = [tensor.shape for tensor in tensors]
    if not all(type(t) in PLAIN and t.layout is torch.strided and not t.is_neg() for t in tensors):
        return Layouts(dict(kinds), shapes, None)
    strides = [tensor.stride() for tensor in tensors]
    uniform = len(kinds) == 1 and all(map(is_dense, tensors))
    layouts = Layouts(dict(kinds), shapes, strides if uniform else None)
    if guards_class := private_api.optional("torch._C._dynamo.guards:TensorGuards"):
        guards = guards_class(
            *tensors,
            dynamic_dims_sizes=list(map(list, shapes)),
            dynamic_dims_strides=list(map(list, strides)),
        )
        if len(_KNOWN) >= _MOST_KEYS:
            _KNOWN.clear()
        _KNOWN.setdefault(key, deque(maxlen=_MOST_FOR_A_KEY)).appendleft((guards, layouts))
    return layouts


def by_kind(tensors: list[Tensor]) -> list[list[Tensor]]:
    kinds = layouts_of(tensors).kinds.values()
    return [tensors] if len(kinds) == 1 else [[tensors[at] for at in kind] for kind in kinds]


def sharing_memory(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose memory may overlap another's, as that of tied weights can."""
    if len(tensors) < 2:
        return []
    parts = tensors if layouts_of(tensors).strides else list(map(_memory, tensors))
    starts = np.fromiter(map(Tensor.data_ptr, parts), np.int64, len(parts))
    sizes = np.fromiter([part.nbytes for part in parts], np.int64, len(parts))
    rows = np.flatnonzero((starts != 0) & (sizes != 0))
    return [tensors[row] for row in rows[overlapping(starts[rows], starts[rows] + sizes[rows])]]


def overlapping(starts: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each span of memory, whether it meets another."""
    order = starts.argsort()
    first, last = starts[order], ends[order]
    meets = np.zeros(len(starts), np.bool_)
    meets[order[1:]] = first[1:] < np.maximum.accumulate(last)[:-1]
    meets[order[:-1]] |= first[1:] < last[:-1]
    return meets


def _memory(tensor: Tensor) -> Tensor:
    """This rank's part, or nothing for a tensor whose memory we cannot know."""
    part = local(tensor)
    return part if type(part) in PLAIN and part.layout is torch.strided else torch.empty(0)
