"""The table of addresses that C and Triton walk, and the checks that make it safe to.

It is made anew for every step, since any tensor may have been replaced or moved.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.work import PLAIN, Column, Work

FORMATS = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
"""The dtypes that C and Triton take, and the numbers that they know them by."""

# A row has an address for each column, and then these.
SIZE, COUNTER, CHANNELS, PLACES, FIRST_CHUNK, WIDTH = range(len(Column), len(Column) + 6)


class Table(NamedTuple):
    """A tensor is `(-1, channels, places)` with its channels adjacent in memory, as in
    `channels_last`. A contiguous one has 1 of each."""

    rows: NDArray[np.int64]
    formats: tuple[int, ...]
    stochastic: bool

    def divide(self, chunk: int) -> NDArray[np.int64]:
        """Number the chunks, of at most so many elements, and return each row's count of them."""
        counts = -(-self.rows[:, SIZE] // chunk)
        self.rows[:, FIRST_CHUNK] = counts.cumsum() - counts
        return counts


def tabulate(work: Work) -> tuple[Table, list[int]]:
    """The table, and those of its rows that must not be used."""
    device = work.params[0].device
    rows = np.zeros((len(work.params), WIDTH), np.int64)
    layouts = _layouts(work.params, device)
    rows[:, [SIZE, CHANNELS, PLACES]] = [_measure(layout) for layout in layouts]
    unfit = rows[:, CHANNELS] == 0

    dtypes = {column: tensors[0].dtype for column, tensors in work.columns.items()}
    for column, tensors in work.columns.items():
        dtype = dtypes[column]
        if dtype not in FORMATS or (column == Column.AVERAGE and dtype != torch.float32):
            unfit[:] = True
        own = layouts if column == Column.PARAM else _layouts(tensors, device)
        # An address of 0 stands for any misfit.
        rows[:, column] = [
            tensor.data_ptr() if layout and layout == wanted and tensor.dtype is dtype else 0
            for tensor, layout, wanted in zip(tensors, own, layouts, strict=True)
        ]
    if (slow := dtypes.get(Column.SLOW)) and slow != dtypes[Column.PARAM]:
        unfit[:] = True

    starts = rows[:, list(dtypes)]
    widths = np.array([dtype.itemsize for dtype in dtypes.values()])
    unfit |= ((starts == 0) | (starts % widths != 0)).any(axis=1)
    if len(dtypes) > 1:  # One column alone is only read.
        unfit |= _overlapping(starts, starts + (starts != 0) * rows[:, [SIZE]] * widths)

    stochastic = work.extras.rounding is not None and any(d in HALF for d in dtypes.values())
    if stochastic:
        rows[:, COUNTER] = work.counters
    formats = tuple(FORMATS.get(dtypes.get(column), 0) for column in Column)
    return Table(rows, formats, stochastic), unfit.nonzero()[0].tolist()


def _layouts(tensors: Sequence[Tensor], device: torch.device) -> list[Hashable]:
    """Each tensor's shape, and its strides unless it is contiguous. None if it is not plain
    memory on the device."""
    strided = torch.strided
    return [
        (tensor.shape, None if tensor.is_contiguous() else tensor.stride())
        if type(tensor) in PLAIN
        and tensor.layout is strided
        and tensor.device == device
        and not tensor.is_neg()
        and tensor.untyped_storage().nbytes()
        else None
        for tensor in tensors
    ]


@cache
def _measure(layout: tuple[torch.Size, tuple[int, ...] | None] | None) -> tuple[int, int, int]:
    """Size, channels and places, or zeros for a layout that cannot be described so."""
    if layout is None:
        return 0, 0, 0
    shape, strides = layout
    if strides is None:
        return shape.numel(), 1, 1
    like = torch.empty_strided(shape, strides, device="meta")
    for axis in range(len(shape)):
        if like.movedim(axis, -1).is_contiguous():
            return shape.numel(), shape[axis], math.prod(shape[axis + 1 :])
    return 0, 0, 0


def _overlapping(starts: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which rows have a span of memory that meets another span."""
    order = starts.argsort(axis=None)
    first, last = starts.ravel()[order], ends.ravel()[order]
    meets = np.zeros(starts.size, np.bool_)
    meets[order[1:]] = first[1:] < np.maximum.accumulate(last)[:-1]
    meets[order[:-1]] |= first[1:] < last[:-1]
    return np.asarray(meets.reshape(starts.shape).any(axis=1))
