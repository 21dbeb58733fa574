"""Stochastic rounding to bf16 and fp16, and the random bits that every set of kernels uses for it.

An element's counter is a hash of its tensor's key and the step, plus its index in the whole tensor
in row-major order. Its word is a hash of the counter. Its weight and each of its moments take their
16 bits from the word with a multiplier of their own.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HALF = (torch.bfloat16, torch.float16)

GOLDEN = 0x9E3779B9
MULTIPLIER = 0x915F77F5
"""Stream `k` multiplies by its power `k + 1`. The products are successive outputs of a congruential
generator (Steele and Vigna 2021, arXiv:2001.05304), so their high bits are jointly uniform."""

_SMALLEST_NORMAL_FP16 = 2.0**-14


@dataclass(frozen=True)
class Rounding:
    """Asks for stochastic rounding, and fixes its random bits.

    Args:
        keys: `name_key` of each tensor's name.
        step: A number that differs from step to step.
        offsets: How many elements of the whole tensor come before each shard. Empty means none.
    """

    keys: Sequence[int]
    step: int
    offsets: Sequence[int] = ()

    def counters(self) -> NDArray[np.int32]:
        """The counter of each tensor's first element."""
        words = (np.array(self.keys, np.int64) ^ (self.step * GOLDEN % 2**32)).astype(np.uint32)
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):  # Wellons's lowbias32 hash.
            words = (words ^ words >> shift) * np.uint32(factor)
        counters = (words ^ words >> 16).astype(np.int32)
        if self.offsets:
            counters += np.array(self.offsets, np.int64).astype(np.int32)
        return counters


@cache
def name_key(name: str) -> int:
    """A parameter's key, which is the same in every process."""
    return zlib.crc32(name.encode())


def widened(dtype: torch.dtype) -> torch.dtype:
    """fp32 for bf16 and fp16. A wider dtype stays as it is."""
    return torch.promote_types(dtype, torch.float32)


def moment_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for the moments of such weights. In fp16, a gradient of 1e-4 squares to 0."""
    return torch.bfloat16 if dtype in HALF else dtype


def words_of(counters: Tensor) -> Tensor:
    """Turn int32 counters into random words, in place.

    A light hash will do. A counter is already random from step to step, so this has only to part
    an element from its neighbours.
    """
    counters *= _signed(GOLDEN)
    return counters.bitwise_xor_((counters >> 15).bitwise_and_(0x1FFFF))  # An unsigned shift.


def round_stochastically(values: Tensor, dtype: torch.dtype, words: Tensor, stream: int) -> Tensor:
    """Round fp32 values to either neighbour in `dtype`, so that on average nothing is lost."""
    noise = words * _signed(MULTIPLIER ** (stream + 1))
    if dtype == torch.bfloat16:
        return _drop_bits(values, noise, 16).to(dtype)
    # Below its normal numbers, fp16 has the spacing that it has just above them.
    size = values.abs()
    lift = (size < _SMALLEST_NORMAL_FP16) * _SMALLEST_NORMAL_FP16
    size = _drop_bits(size.add_(lift), noise, 13).sub_(lift)
    return size.copysign_(values).to(dtype)


def _drop_bits(values: Tensor, noise: Tensor, count: int) -> Tensor:
    """Add noise to the last `count` bits, which may carry, and then clear them."""
    mask = (1 << count) - 1
    bits = noise.bitwise_right_shift_(32 - count).bitwise_and_(mask).add_(values.view(torch.int32))
    rounded = bits.bitwise_and_(~mask).view(torch.float32)
    # Brings back a NaN, whose bits may have carried into the sign. Nothing else is changed.
    return rounded.add_(values.clamp(0, 0))


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
