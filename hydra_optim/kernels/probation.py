"""Uses each variant of a Triton kernel only after it has passed a check on this device."""

import importlib
import logging
import re
from collections.abc import Callable, Hashable

from torch import Tensor

from hydra_optim.config.errors import first_line, warn
from hydra_optim.kernels import agreement, self_check
from hydra_optim.kernels.reference import Reference
from hydra_optim.kernels.table import AddressTable, FastKernels
from hydra_optim.kernels.work import Kernels, Pass, Work

log = logging.getLogger(__name__)

OLDEST_TRITON = (3, 4)
COST = (
    "That is slow: for bf16 AdamW, they move about 400 bytes for each parameter, in thousands of "
    "launches, where one kernel moves 14."
)

_verdicts: dict[Hashable, bool] = {}
_warned: set[str] = set()


def triton_kernels() -> FastKernels:
    """Import our Triton kernels. Raises the error that keeps Triton from being used, if any."""
    version = importlib.import_module("triton").__version__
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_TRITON:
        raise ImportError(f"Triton {version} is too old")
    from hydra_optim.kernels.gpu import TritonKernels

    return TritonKernels


def is_installed() -> bool:
    """Whether every rank has Triton. It warns if not, so ask only for tensors that need it."""

    def find_fault() -> None:
        triton_kernels()

    return _is_trusted("installed", None, find_fault)


class OnProbation:
    """Triton for the passes that have been checked, and the reference for those that failed."""

    def __init__(self, work: Work, table: AddressTable) -> None:
        self._work, self._table = work, table
        self._kernels: dict[bool, Kernels] = {}

    def run(self, kind: Pass, factors: Tensor | None = None) -> Tensor:
        work = self._work

        def find_fault() -> str | None:
            fault = self_check.find_fault(triton_kernels(), work, kind, factors is not None)
            return fault and f"its kernel for {kind.function} {fault}"

        variant = self_check.variant_of(work, self._table, kind, factors)
        trusted = _is_trusted(variant, work.params[0].device, find_fault)
        if trusted not in self._kernels:
            made = triton_kernels()(work, self._table) if trusted else Reference(work)
            self._kernels[trusted] = made
        return self._kernels[trusted].run(kind, factors)


def _is_trusted(subject: Hashable, device: Hashable, find_fault: Callable[[], str | None]) -> bool:
    key = subject, device, agreement.has_other_ranks()
    if key not in _verdicts:
        try:
            fault = find_fault()
        except Exception as error:  # a compiler may be missing, or may refuse this GPU
            fault = f"{type(error).__name__}: {first_line(error)}"
        trusted = agreement.all_agree(repr(subject), vote=fault is None)
        if trusted and fault:
            raise RuntimeError(
                f"Triton cannot be used on this rank ({fault}), but other ranks already use it, "
                "so replicas would drift apart. Set HYDRA_OPTIM_KERNELS=torch on every rank."
            )
        _verdicts[key] = trusted
        log.info("Triton's check of %s on %s: %s", subject, device or "all devices", fault or "ok")
        if not trusted:
            warn_once(
                "triton",
                f"Triton cannot be used ({fault or 'it failed on another rank'}), so the "
                f"optimizer steps some tensors on the GPU in plain torch operators. {COST} "
                "Install Triton 3.4 or newer and a C compiler, or keep the weights in fp32, or "
                "set weight_rounding=nearest. To accept the cost without this warning, set "
                "HYDRA_OPTIM_KERNELS=torch.",
            )
    return _verdicts[key]


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warn(message)
