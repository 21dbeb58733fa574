"""When a pass on the CPU may use threads.

Once a process has used OpenMP's threads, a fork of it waits for ever if it asks for them. torch
asks only for a large tensor, so it steps any number of small ones in such a child. So must we.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

GRAIN = 32768
"""torch takes up to so many elements on one thread."""

_FORKED_WITHOUT_EXEC = 0x40
_IMPORTED_BY = os.getpid()


def thread_count(sizes: NDArray[np.int64]) -> int:
    """How many threads a pass may use, for tensors with these numbers of elements."""
    threads = torch.get_num_threads()
    if threads == 1 or sizes.sum() <= GRAIN:
        return 1
    return 1 if _is_a_fork(os.getpid()) and sizes.max() <= GRAIN else threads


@contextlib.contextmanager
def safe_to_join(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keeps torch from asking for threads in a fork, only because small tensors were joined."""
    threads = torch.get_num_threads()
    at_risk = threads > 1 and tensors[0].is_cpu and _is_a_fork(os.getpid())
    if not at_risk or max(map(Tensor.numel, tensors)) > GRAIN:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
def _is_a_fork(pid: int) -> bool:
    """Whether this process is a fork. Linux also knows of a fork before this import."""
    if pid != _IMPORTED_BY:
        return True
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return False
    flags = int(after_name.split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)
