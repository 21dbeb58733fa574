"""The table of addresses that C and Triton walk, and the checks that make it safe to.

Every step reads each tensor's layout and address again, since any may have been replaced or moved.
The size of its storage is read only at a new address. Freeing or resizing a storage moves it, and
asking at every step would add half to the time that Python takes. So one fault goes unseen, as it
does in torch: a storage that is shrunk between two steps and yet ends up at its old address.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import starmap
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from hydra_optim.kernels.layouts import Layouts, layouts_of, overlapping
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import PLAIN, fits_its_storage
from hydra_optim.kernels.work import Column, Kernels, Work

FORMATS = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
"""The dtypes that C and Triton take, and the numbers that they know them by."""

Layout = tuple[torch.Size, tuple[int, ...] | None]
"""A shape, and strides unless it is contiguous."""

# A row has an address for each column, then five integers, and then its rates as float64.
SIZE, COUNTER, CHANNELS, PLACES, FIRST_CHUNK, LR, L2, DECAY, WIDTH = range(
    len(Column), len(Column) + 9
)


@dataclass(frozen=True, eq=False)
class _Description:
    """Describes a list of dense tensors of one kind. Equal lists share one, as a cheap key."""

    geometry: Hashable
    """The shapes and strides."""
    measures: NDArray[np.int64]


_Place = tuple[_Description, tuple[int, ...]]
"""A list's description and addresses."""
_Checked = tuple[NDArray[np.int64], tuple[int, ...], list[int]]
_Value = TypeVar("_Value")

_DESCRIBED: WeakKeyDictionary[Layouts, _Description] = WeakKeyDictionary()
_CHECKED: dict[Hashable, _Checked] = {}
_USABLE: dict[Hashable, NDArray[np.int64]] = {}
"""Checked addresses by column, since gradients often move while weights and state do not."""
_MOST_REMEMBERED = 256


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


FastKernels = Callable[[Work, AddressTable], Kernels]
"""Makes C or Triton kernels, for a table in which `tabulate` has accepted every row."""


def tabulate(work: Work) -> tuple[AddressTable, list[int]]:
    """The table, and the rows that C and Triton cannot take."""
    places = tuple(map(_place_of, work.columns.values()))
    if None in places:
        checked = _check(work, places)
    else:
        checked = _remember(_CHECKED, (tuple(work.columns), places), lambda: _check(work, places))
    rows, formats, unfit = checked
    rows = rows.copy()
    rows.view(np.float64)[:, LR:] = work.rates
    stochastic = work.extras.rounding is not None and max(formats) > FORMATS[torch.float32]
    if stochastic:
        rows[:, COUNTER] = work.counters
    return AddressTable(rows, formats, stochastic), unfit


def _place_of(tensors: Sequence[Tensor]) -> _Place | None:
    """A list's description and addresses. None unless all are dense tensors of one kind."""
    layouts = layouts_of(tensors)
    if not layouts.strides:
        return None
    if (description := _DESCRIBED.get(layouts)) is None:
        # Without torch's guards, `layouts` is a new object each time.
        values = tuple(layouts.kinds), tuple(layouts.shapes), tuple(layouts.strides)
        description = _DESCRIBED[layouts] = _describe(*values)
    return description, tuple(map(Tensor.data_ptr, tensors))


@lru_cache(maxsize=1024)
def _describe(
    kind: Hashable, shapes: tuple[torch.Size, ...], strides: tuple[tuple[int, ...], ...]
) -> _Description:
    """`kind` keeps lists of different dtypes or devices apart."""
    measures = np.array(list(starmap(_measure, zip(shapes, strides, strict=True))))
    return _Description((shapes, strides), measures)


def _remember(memory: dict[Hashable, _Value], key: Hashable, make: Callable[[], _Value]) -> _Value:
    if (value := memory.get(key)) is None:
        if len(memory) >= _MOST_REMEMBERED:
            memory.clear()
        value = memory[key] = make()
    return value


def _check(work: Work, places: tuple[_Place | None, ...]) -> _Checked:
    device, weights = work.params[0].device, places[0]
    rows = np.zeros((len(work.params), WIDTH), np.int64)
    rows[:, [SIZE, CHANNELS, PLACES]] = (
        weights[0].measures if weights else list(starmap(_measure, _layouts(work.params)))
    )
    unfit = rows[:, CHANNELS] == 0

    dtypes = {column: tensors[0].dtype for column, tensors in work.columns.items()}
    for (column, tensors), place in zip(work.columns.items(), places, strict=True):
        alike = weights and place and place[0].geometry == weights[0].geometry
        if place and alike and tensors[0].device == device:
            rows[:, column] = _remember(_USABLE, place, partial(_addresses_at, place, tensors))
        else:
            rows[:, column] = _addresses(tensors, _layouts(work.params), dtypes[column], device)
    unfit |= not _are_supported(dtypes)

    starts = rows[:, list(dtypes)]
    widths = np.array([dtype.itemsize for dtype in dtypes.values()])
    unfit |= ((starts == 0) | (starts % widths != 0)).any(axis=1)
    if len(dtypes) > 1:  # One column alone is only read.
        ends = starts + (starts != 0) * rows[:, [SIZE]] * widths
        unfit |= overlapping(starts.ravel(), ends.ravel()).reshape(starts.shape).any(axis=1)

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


def _addresses_at(place: _Place, tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    """Each tensor's address, or 0 unless it fits its storage."""
    description, addresses = place
    offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64, len(tensors))
    storages = map(Tensor.untyped_storage, tensors)
    room = np.fromiter(map(UntypedStorage.nbytes, storages), np.int64, len(tensors))
    ends = (offsets + description.measures[:, 0]) * tensors[0].itemsize
    return np.where(ends <= room, np.array(addresses, np.int64), 0)


def _addresses(
    tensors: Sequence[Tensor], layouts: list[Layout], dtype: torch.dtype, device: torch.device
) -> list[int]:
    """Each tensor's address, or 0 unless it is plain memory in its layout."""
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
        and fits_its_storage(tensor)
        else 0
        for tensor, (shape, strides) in zip(tensors, layouts, strict=True)
    ]


def _layouts(params: Sequence[Tensor]) -> list[Layout]:
    return [
        (p.shape, None if p.layout is not torch.strided or p.is_contiguous() else p.stride())
        for p in params
    ]


@lru_cache(maxsize=4096)
def _measure(shape: torch.Size, strides: tuple[int, ...] | None) -> tuple[int, int, int]:
    """Size, channels and places, or zeros for a layout that cannot be described so."""
    like = None if strides is None else torch.empty_strided(shape, strides, device="meta")
    if like is None or like.is_contiguous():
        return shape.numel(), 1, 1
    for axis in range(len(shape)):
        if like.movedim(axis, -1).is_contiguous():
            return shape.numel(), shape[axis], math.prod(shape[axis + 1 :])
    return 0, 0, 0
