"""Lists of tensors of any layout, seen as a few flat vectors.

So the reference launches a few operators for many small tensors, and needs little memory for a
large one.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hydra_optim.kernels import operators
from hydra_optim.kernels.rounding import HALF, round_stochastically, widened, words_of
from hydra_optim.kernels.tensors import PLAIN
from hydra_optim.kernels.work import Column, Work, on_device

CPU_BUCKET = 1 << 17
"""Elements in a bucket on the CPU, where its temporaries should stay in the cache."""
GPU_BUCKET = 1 << 22
"""Elements in a bucket on other devices, where it should be worth the launches."""


class Segment(NamedTuple):
    """A run of one row's elements, in row-major order."""

    row: int
    start: int
    tensors: dict[Column, Tensor]


class Bucket:
    """Segments of successive rows, which have the same dtypes and rates."""

    def __init__(self, work: Work, segments: list[Segment], factors: Tensor | None) -> None:
        self.work, self.segments, self._factors = work, segments, factors
        self.rows = slice(segments[0].row, segments[-1].row + 1)
        self.sizes = [segment.tensors[Column.PARAM].numel() for segment in segments]
        self.lr, self.l2, self.decay = map(float, work.rates[self.rows.start])
        param = segments[0].tensors[Column.PARAM]
        self.device, self.dtype = param.device, widened(param.dtype)
        self.stored_dtype = param.dtype

    def __contains__(self, column: Column) -> bool:
        return column in self.work.columns

    def load(self, column: Column) -> Tensor:
        """A column's elements, in fp32 or wider. The result may be a view of the tensor."""
        flat = [segment.tensors[column].reshape(-1) for segment in self.segments]
        return (torch.cat(flat) if len(flat) > 1 else flat[0]).to(self.dtype)

    def store(self, column: Column, values: Tensor) -> Tensor:
        """Round and write a column's elements, unless the step is skipped. Returns them rounded."""
        targets = [segment.tensors[column] for segment in self.segments]
        dtype, extras = targets[0].dtype, self.work.extras
        if extras.skip is not None:
            skip = on_device(extras.skip, self.device) != 0
            values = torch.where(skip, self.load(column), values)
        if extras.rounding and dtype in HALF:
            values = round_stochastically(values.float(), dtype, self._words, column)
        values = values.to(dtype)
        parts = zip(values.split(self.sizes), targets, strict=True)
        operators.copy_(targets, [part.view(target.shape) for part, target in parts])
        return values

    @property
    def factor(self) -> Tensor:
        """For each element, the factor that the pass was given for the element's tensor."""
        assert self._factors is not None
        return self.spread(self._factors.to(self.dtype))

    def spread(self, each_row: Tensor) -> Tensor:
        """For each element, its row's entry in a vector."""
        return self._spread(each_row[self.rows])

    def norms(self, values: Tensor, order: float = 2) -> Tensor:
        """The norm of each segment of `values`."""
        parts = values.split(self.sizes)
        if values.is_cpu and order == 2:  # There torch's sum is accurate, and its norm is not.
            return torch.stack([part.square().sum() for part in parts]).sqrt_()
        return torch.stack(operators.norm(parts, order))

    def _spread(self, values: Tensor) -> Tensor:
        return values if len(self.segments) == 1 else values.index_select(0, self._owners)

    @cached_property
    def _owners(self) -> Tensor:
        sizes = on_device(torch.tensor(self.sizes, dtype=torch.int32), self.device)
        return torch.repeat_interleave(sizes, output_size=sum(self.sizes))

    @cached_property
    def _words(self) -> Tensor:
        places = np.cumsum(self.sizes) - self.sizes
        shifts = self.work.counters[self.rows] + [each.start for each in self.segments] - places
        counters = torch.arange(sum(self.sizes), dtype=torch.int32, device=self.device)
        counters += self._spread(on_device(torch.from_numpy(shifts.astype(np.int32)), self.device))
        return words_of(counters)


def buckets(work: Work, factors: Tensor | None) -> Iterator[Bucket]:
    """Buckets that hold every element of the work once, in order."""
    limit = CPU_BUCKET if work.params[0].is_cpu else GPU_BUCKET
    segments: list[Segment] = []
    memories: set[int] = set()
    size, expected, rates = 0, None, work.rates.tolist()
    for segment in _segments(work, limit):
        param = segment.tensors[Column.PARAM]
        kind = [tensor.dtype for tensor in segment.tensors.values()], rates[segment.row]
        # Weights that share memory take their updates one after the other, as they do in torch.
        memory = param.untyped_storage().data_ptr() if type(param) in PLAIN else 0
        fits = size + param.numel() <= limit and memory not in memories
        if segments and not (fits and (segment.row, kind) == expected):
            yield Bucket(work, segments, factors)
            segments, memories, size = [], set(), 0
        segments.append(segment)
        memories.add(memory)
        size, expected = size + param.numel(), (segment.row + 1, kind)
    if segments:
        yield Bucket(work, segments, factors)


def _segments(work: Work, limit: int) -> Iterator[Segment]:
    for row, tensors in enumerate(zip(*work.columns.values(), strict=True)):
        start = 0
        for parts in zip(*(_cut(tensor.to_dense(), limit) for tensor in tensors), strict=True):
            yield Segment(row, start, dict(zip(work.columns, parts, strict=True)))
            start += parts[0].numel()


def _cut(tensor: Tensor, limit: int) -> Sequence[Tensor]:
    """Views of at most `limit` elements, none of them empty."""
    if tensor.numel() <= limit:
        return [tensor] if tensor.numel() else []
    if slices := limit // (tensor.numel() // len(tensor)):
        return list(tensor.split(slices))
    return [view for inner in tensor for view in _cut(inner, limit)]
