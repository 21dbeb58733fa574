"""Runs one variant of a fast kernel on scratch tensors, and compares it with the reference.

It uses no tensor of the training run, and no random generator but its own.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hydra_optim.kernels.reference import Reference
from hydra_optim.kernels.rounding import HALF, Rounding
from hydra_optim.kernels.table import AddressTable, FastKernels, tabulate
from hydra_optim.kernels.work import Column, Pass, Work

GUARD = 2048
"""Elements before and after each tensor, which no kernel may change. As many as Triton's chunk."""

# Each row's shape, how far it is from an aligned address, and whether it is channels_last.
_ROWS = (
    ((2 * GUARD,), 0, False),  # whole chunks
    ((GUARD + 77,), 0, False),  # and a tail
    ((GUARD + 5,), 1, False),  # a view, as of DDP's bucket
    ((3, 37, 5, 7), 0, True),
    ((1,), 0, False),
)
_MOST_ROUNDED_OTHERWISE = 0.02


def variant_of(work: Work, table: AddressTable, kind: Pass, factors: Tensor | None) -> Hashable:
    """Everything that decides which code runs. Its `repr` is the same on every rank."""
    f, extras = work.formula, work.extras
    given = [each is not None for each in (work.steps, factors, extras.divisor, extras.skip)]
    switches = (table.stochastic, f.nesterov, f.normalize_first, f.bias_correction, *given)
    return kind.function, table.formats, tuple(map(bool, switches))


def find_fault(fast: FastKernels, like: Work, kind: Pass, has_factors: bool) -> str | None:
    """What is wrong with the variant that `like` needs, on its device. Exceptions pass through."""
    for skips in (False, True) if like.extras.skip is not None else (False,):
        (memory, work), (expected, twin) = _scratch(like, skips), _scratch(like, skips)
        factors = _numbers(work, 0.5) if has_factors else None
        table, unfit = tabulate(work)
        assert not unfit
        norms = fast(work, table).run(kind, factors)
        expected_norms = Reference(twin).run(kind, factors)
        if not (skips or torch.allclose(norms, expected_norms, rtol=1e-4, atol=0)):
            return "gave wrong norms"
        for column in work.columns:
            if fault := _compare(column, memory, expected):
                return f"{fault} in a skipped step" if skips else fault
    return None


def _scratch(like: Work, skips: bool) -> tuple[dict[Column, Tensor], Work]:
    """A step like `like` on a few awkward tensors, and the memory that each column lies in."""
    generator, device = torch.Generator().manual_seed(0), like.params[0].device
    memory: dict[Column, Tensor] = {}
    for column, tensors in sorted(like.columns.items()):
        values = torch.randn(_starts()[-1], generator=generator, dtype=torch.float32, device="cpu")
        if column in (Column.SQUARE, Column.MAX_SQUARE):
            values = values.abs() + 0.1
        if column == Column.MASTER:  # most round to their weight, and some do not
            values = memory[Column.PARAM].cpu().float() * (1 + values / 2000)
        memory[column] = values.to(device, tensors[0].dtype)

    def scalar(value: float, given: Tensor | None) -> Tensor | None:
        return None if given is None else torch.full((), value, dtype=given.dtype, device=device)

    extras = replace(
        like.extras,
        divisor=scalar(2.5, like.extras.divisor),
        skip=scalar(skips, like.extras.skip),
        alpha=0.4,
        average_weight=0.3,
        rounding=like.extras.rounding and Rounding(range(len(_ROWS)), 7, range(len(_ROWS))),
    )
    formula = like.formula._replace(beta1=0.8, grad_weight=0.3, beta2=0.9, eps=1e-3)
    rates = np.outer(1 + np.arange(len(_ROWS)) / 10, [0.1, 0.05, 0.2])
    work = Work({c: _rows_in(memory[c]) for c in like.columns}, formula, rates, None, extras)
    return memory, replace(work, steps=None if like.steps is None else _numbers(work, 1))


def _numbers(work: Work, first: float) -> Tensor:
    return first + torch.arange(len(_ROWS), dtype=torch.float32, device=work.params[0].device)


def _starts() -> list[int]:
    """Where each row starts in a column's memory, and lastly where that memory ends."""
    rooms = [GUARD * (int(np.prod(shape)) // GUARD + 2) for shape, _, _ in _ROWS]
    return [GUARD + sum(rooms[:row]) for row in range(len(rooms) + 1)]


def _rows_in(memory: Tensor) -> list[Tensor]:
    rows = []
    for start, (shape, shift, channels_last) in zip(_starts(), _ROWS, strict=False):
        flat = memory[start + shift :][: int(np.prod(shape))]
        last = (shape[0], *shape[2:], *shape[1:2])
        rows.append(flat.view(last).movedim(-1, 1) if channels_last else flat.view(shape))
    return rows


def _compare(
    column: Column, memory: dict[Column, Tensor], expected: dict[Column, Tensor]
) -> str | None:
    found, wanted = memory[column].cpu().float(), expected[column].cpu().float()
    inside = torch.zeros_like(found, dtype=torch.bool)
    for row in _rows_in(inside):
        row.fill_(True)
    if not torch.equal(found[~inside], wanted[~inside]):
        return f"wrote outside a tensor of {column.name.lower()}s"

    # fp32 arithmetic in another order may round to the other neighbour, and the average follows.
    rounded_as = memory[Column.PARAM if column == Column.AVERAGE else column].dtype
    error, size = (found - wanted)[inside].abs(), wanted[inside].abs()
    is_off = ~(error <= 2e-5 * (1 + size))
    if rounded_as in HALF:
        spacing = torch.finfo(rounded_as).eps * (size + (column == Column.AVERAGE) * 2)
        is_rare = is_off.float().mean() <= _MOST_ROUNDED_OTHERWISE
        is_off = ~(error <= spacing + 2e-5) if is_rare else is_off
    return f"gave wrong values for the {column.name.lower()}s" if is_off.any() else None
