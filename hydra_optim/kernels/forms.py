"""What a list of tensors is like, worked out once for all lists that look the same.

Any tensor may be replaced or cast between two steps, and asking each again in Python took as long
as a third of the update. The guards of torch's compiler ask in C++, and hold no tensor.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from hydra_optim.kernels.tensors import is_dense, kind_of

PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MOST_KEYS, _MOST_FOR_A_KEY = 1024, 16


@dataclass(frozen=True, eq=False)
class Form:
    kinds: list[list[int]]
    """The positions of each kind of tensor."""
    layouts: list[tuple[torch.Size, tuple[int, ...]]] | None
    """Each shape and strides, if all are ordinary dense tensors of one kind."""

    def matches(self, other: "Form") -> bool:
        """Whether a kernel can walk the memory of both lists side by side."""
        return self.layouts is not None and self.layouts == other.layouts


_KNOWN: dict[Hashable, deque[tuple[TensorGuards, Form]]] = {}


def form_of(tensors: Sequence[Tensor]) -> Form:
    if not tensors:
        return Form([], None)
    key = len(tensors), tensors[0].shape, tensors[-1].shape
    for guards, form in tuple(_KNOWN.get(key, ())):
        if guards.check(*tensors):
            return form

    kinds = defaultdict(list)
    for position, tensor in enumerate(tensors):
        kinds[kind_of(tensor)].append(position)
    if not all(type(t) in PLAIN and t.layout is torch.strided and not t.is_neg() for t in tensors):
        return Form(list(kinds.values()), None)
    layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
    uniform = len(kinds) == 1 and all(map(is_dense, tensors))
    form = Form(list(kinds.values()), layouts if uniform else None)
    sizes: Any = [list(shape) for shape, _ in layouts]
    strides: Any = [list(strides) for _, strides in layouts]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    if len(_KNOWN) >= _MOST_KEYS:
        _KNOWN.clear()
    _KNOWN.setdefault(key, deque(maxlen=_MOST_FOR_A_KEY)).appendleft((guards, form))
    return form


def by_kind(tensors: list[Tensor]) -> list[list[Tensor]]:
    kinds = form_of(tensors).kinds
    return [tensors] if len(kinds) == 1 else [[tensors[at] for at in kind] for kind in kinds]
