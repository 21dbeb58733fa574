"""The table of addresses that C and Triton walk, and the checks that make it safe to.

Every step reads each tensor's form and address again, since any may have been replaced or moved.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from itertools import chain, starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hydra_optim.kernels.layouts import PLAIN, Layouts, layouts_of
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.work import Column, Work

FORMATS = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
"""The dtypes that C and Triton take, and the numbers that they know them by."""

Layout = tuple[torch.Size, tuple[int, ...] | None]
"""A shape, and strides unless it is contiguous."""

# A row has an address for each column, then five integers, and then its rates as float64.
SIZE, COUNTER, CHANNELS, PLACES, FIRST_CHUNK, LR, L2, DECAY, WIDTH = range(
    len(Column), len(Column) + 9
)

_Checked = tuple[NDArray[np.int64], tuple[int, ...], list[int]]
_CHECKED: dict[Hashable, _Checked] = {}
"""By forms and addresses, which are all that the checks depend on."""
_MOST_CHECKED = 256


class AddressTable(NamedTuple):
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


def tabulate(work: Work) -> tuple[AddressTable, list[int]]:
    """The table, and those of its rows that must not be used."""
    forms = tuple(map(layouts_of, work.columns.values()))
    if all(form.strides for form in forms):
        addresses = tuple(map(Tensor.data_ptr, chain(*work.columns.values())))
        if (checked := _CHECKED.get(key := (tuple(work.columns), forms, addresses))) is None:
            if len(_CHECKED) >= _MOST_CHECKED:
                _CHECKED.clear()
            checked = _CHECKED[key] = _check(work, forms)
    else:
        checked = _check(work, forms)
    rows, formats, unfit = checked
    rows = rows.copy()
    rows.view(np.float64)[:, LR:] = work.rates
    stochastic = work.extras.rounding is not None and max(formats) > FORMATS[torch.float32]
    if stochastic:
        rows[:, COUNTER] = work.counters
    return AddressTable(rows, formats, stochastic), unfit


def _check(work: Work, forms: tuple[Layouts, ...]) -> _Checked:
    device = work.params[0].device
    rows = np.zeros((len(work.params), WIDTH), np.int64)
    form = forms[0]
    rows[:, [SIZE, CHANNELS, PLACES]] = (
        _measures(form) if form.strides else list(starmap(_measure, _layouts(work.params)))
    )
    unfit = rows[:, CHANNELS] == 0

    dtypes = {column: tensors[0].dtype for column, tensors in work.columns.items()}
    for (column, tensors), alike in zip(work.columns.items(), forms, strict=True):
        if alike.matches(form) and tensors[0].device == device:
            rows[:, column] = _addresses_of_alike(tensors)
        else:
            rows[:, column] = _addresses(tensors, _layouts(work.params), dtypes[column], device)
    unfit |= not _are_supported(dtypes)

    starts = rows[:, list(dtypes)]
    widths = np.array([dtype.itemsize for dtype in dtypes.values()])
    unfit |= ((starts == 0) | (starts % widths != 0)).any(axis=1)
    if len(dtypes) > 1:  # One column alone is only read.
        unfit |= _overlapping(starts, starts + (starts != 0) * rows[:, [SIZE]] * widths)

    formats = tuple(FORMATS.get(dtypes.get(column), 0) for column in Column)
    return rows, formats, unfit.nonzero()[0].tolist()


def _are_supported(dtypes: dict[Column, torch.dtype]) -> bool:
    exact = dtypes.get(Column.MASTER, dtypes[Column.PARAM])
    if Column.MASTER in dtypes and (exact != torch.float32 or dtypes[Column.PARAM] not in HALF):
        return False
    return (
        all(dtype in FORMATS for dtype in dtypes.values())
        and dtypes.get(Column.SLOW, exact) == exact
        and dtypes.get(Column.AVERAGE, torch.float32) == torch.float32
    )


def _addresses_of_alike(tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    """Each tensor's address, or 0 if its memory has been freed, which leaves only the offset."""
    addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64, len(tensors))
    return np.where(addresses > offsets * tensors[0].itemsize, addresses, 0)


def _addresses(
    tensors: Sequence[Tensor], layouts: list[Layout], dtype: torch.dtype, device: torch.device
) -> list[int]:
    """Each tensor's address, or 0 unless it is plain memory in this form."""
    strided, on_cpu = torch.strided, device.type == "cpu"
    return [
        tensor.data_ptr()
        if type(tensor) in PLAIN
        and tensor.dtype is dtype
        and tensor.layout is strided
        and (tensor.is_cpu if on_cpu else tensor.device == device)
        and tensor.shape == shape
        and (tensor.stride() == strides if strides else tensor.is_contiguous())
        and not tensor.is_neg()
        and tensor.untyped_storage().nbytes()
        else 0
        for tensor, (shape, strides) in zip(tensors, layouts, strict=True)
    ]


def _layouts(params: Sequence[Tensor]) -> list[Layout]:
    return [
        (p.shape, None if p.layout is not torch.strided or p.is_contiguous() else p.stride())
        for p in params
    ]


@lru_cache(maxsize=1024)
def _measures(form: Layouts) -> NDArray[np.int64]:
    return np.array(list(starmap(_measure, zip(form.shapes, form.strides or (), strict=True))))


@cache
def _measure(shape: torch.Size, strides: tuple[int, ...] | None) -> tuple[int, int, int]:
    """Size, channels and places, or zeros for a layout that cannot be described so."""
    like = None if strides is None else torch.empty_strided(shape, strides, device="meta")
    if like is None or like.is_contiguous():
        return shape.numel(), 1, 1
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
