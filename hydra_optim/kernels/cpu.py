"""Calls the C kernels in `csrc/`."""

import ctypes
import sys
import zlib
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from hydra_optim.kernels.table import SIZE, AddressTable
from hydra_optim.kernels.threads import thread_count
from hydra_optim.kernels.work import Column, Pass, Work

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = SOURCES / "passes.abi3.so"

CHUNK = 1 << 17
"""Elements that a thread takes at a time. Norms are summed by chunk, whichever thread took it."""

_INSTRUCTIONS = {"AVX2": 1, "AVX512": 2}
_REINSTALL = "Install hydra-optim again, with a C compiler, for faster steps."


class _Job(ctypes.Structure):
    """`Job` in `csrc/job.h`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kind", "rows", "steps", "factors", "norms")),
        *((name, ctypes.c_int64) for name in ("row_count", "chunk_count", "chunk_size")),
        *((name, ctypes.c_double) for name in ("log_beta1", "log_beta2")),
        *((name, ctypes.c_int32) for name in ("threads", "instructions", "stochastic")),
        *((name, ctypes.c_int32) for name in ("nesterov", "normalize_first")),
        ("formats", ctypes.c_int32 * len(Column)),
        *((name, ctypes.c_float) for name in ("grad_scale", "eps")),
        *((name, ctypes.c_float) for name in ("beta1", "grad_weight", "beta2", "square_weight")),
        *((name, ctypes.c_float) for name in ("alpha", "average_weight")),
    )


class CKernels:
    """Runs passes in C. `tabulate` must have accepted every row of the table."""

    def __init__(self, work: Work, table: AddressTable) -> None:
        self.work, self.table = work, table
        f, extras = work.formula, work.extras
        divisor = 1.0 if extras.divisor is None else extras.divisor.item()
        self.steps = _vector(work.steps, len(table.rows))
        self.job = _Job(
            rows=table.rows.ctypes.data,
            steps=None if self.steps is None else self.steps.data_ptr(),
            row_count=len(table.rows),
            chunk_count=table.divide(CHUNK).sum(),
            chunk_size=CHUNK,
            log_beta1=f.log_betas[0],
            log_beta2=f.log_betas[1],
            threads=thread_count(table.rows[:, SIZE]),
            instructions=_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), 0),
            stochastic=table.stochastic,
            nesterov=f.nesterov,
            normalize_first=f.normalize_first,
            formats=table.formats,
            grad_scale=f.sign / divisor if divisor else f.sign * torch.inf,
            eps=f.eps,
            beta1=f.beta1,
            grad_weight=f.grad_weight,
            beta2=f.beta2,
            square_weight=1 - f.beta2,
            alpha=extras.alpha,
            average_weight=extras.average_weight,
        )

    def run(self, kind: Pass, factors: Tensor | None = None) -> Tensor:
        job, count = self.job, len(self.table.rows)
        norms = torch.zeros(kind.norm_count, count, dtype=torch.float32, device="cpu")
        if self.work.extras.skip:
            return norms
        factors = _vector(factors, count)
        job.kind, job.norms = _address_of(kind), norms.data_ptr()
        job.factors = None if factors is None else factors.data_ptr()
        if not _library().run(ctypes.byref(job)):
            raise MemoryError("No memory is left for the sums of an optimizer's norms.")
        self.work.mark_changed(kind)
        return norms


def describe() -> str:
    """How the library was built, and which instructions it will use.

    Raises:
        OSError: If it cannot be used.
    """
    threads = "OpenMP" if _library().has_openmp() else "one thread"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"C ({threads}, {capability})" if capability in _INSTRUCTIONS else f"C ({threads})"


@cache
def _library() -> ctypes.CDLL:
    if sys.platform == "win32":  # setup.py does not try, so installing again would not help.
        raise OSError("The C kernels do not build on Windows. They do under WSL.")
    if not LIBRARY.exists():
        raise OSError(f"The C kernels are not built. {_REINSTALL}")
    # torch has loaded its OpenMP runtime by now, so the library gets that one, and its threads.
    library = ctypes.CDLL(str(LIBRARY))
    library.source_digest.restype = ctypes.c_uint32
    source = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    if library.source_digest() != zlib.crc32(source):  # As setup.py computes it.
        raise OSError(f"The C kernels were built from other source. {_REINSTALL}")
    return library


@cache
def _address_of(kind: Pass) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(_library(), f"{kind.function}_pass"))


def _vector(values: Tensor | None, count: int) -> Tensor | None:
    return None if values is None else values.to("cpu", torch.float32).reshape(count).contiguous()
