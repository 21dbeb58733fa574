"""Which set of kernels takes which tensors."""

import importlib.util
import logging
import os
from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.kernels import cpu
from hydra_optim.kernels.reference import Reference
from hydra_optim.kernels.table import AddressTable, tabulate
from hydra_optim.kernels.work import Kernels, Pass, Work, on_device

log = logging.getLogger(__name__)

VARIABLE = "HYDRA_OPTIM_KERNELS"
SETTINGS = ("auto", "torch", "triton")

FastKernels = Callable[[Work, AddressTable], Kernels]


def has_fast_kernels(device: torch.device) -> bool:
    """Whether C or Triton, rather than the reference, takes ordinary tensors on this device.

    Raises:
        ConfigError: If HYDRA_OPTIM_KERNELS has an unknown value, or asks for a missing Triton.
    """
    return _fast_kernels(device) is not None


def backend_on(device: torch.device) -> Literal["c", "triton", "reference"]:
    """Which set takes ordinary tensors on this device. It raises as `has_fast_kernels` does."""
    fast = _fast_kernels(device)
    if fast is None:
        return "reference"
    return "c" if fast is cpu.CKernels else "triton"


def choose(work: Work) -> Kernels:
    """The fast kernels for the rows that they can take, and the reference for the rest."""
    fast = _fast_kernels(work.params[0].device) if work.params else None
    if fast is None:
        return Reference(work)
    table, unfit = tabulate(work)
    if not unfit:
        return fast(work, table)
    if len(unfit) == len(work.params):
        return Reference(work)
    return _Divided(work, fast, table, unfit)


class _Divided:
    """Two sets that act as one, so that ranks which divide differently still exchange alike."""

    def __init__(
        self, work: Work, fast: FastKernels, table: AddressTable, unfit: list[int]
    ) -> None:
        fit = sorted(set(range(len(work.params))).difference(unfit))
        order = on_device(torch.tensor(fit + unfit), work.params[0].device)
        first, second = order.split([len(fit), len(unfit)])
        self.parts: list[tuple[Kernels, Tensor]] = [
            (fast(work.select(fit, first), table._replace(rows=table.rows[fit])), first),
            (Reference(work.select(unfit, second)), second),
        ]
        self.places = order.argsort()

    def run(self, kind: Pass, factors: Tensor | None = None) -> Tensor:
        norms = [
            kernels.run(kind, None if factors is None else factors[index])
            for kernels, index in self.parts
        ]
        return torch.cat(norms, dim=1)[:, self.places]


def _fast_kernels(device: torch.device) -> FastKernels | None:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return _decide(os.environ.get(VARIABLE) or "auto", device.type, interpreted)


@cache
def _decide(setting: str, device_type: str, interpreted: bool) -> FastKernels | None:
    if setting not in SETTINGS:
        raise ConfigError(f"{VARIABLE}={setting!r} is not known. {suggest(setting, SETTINGS)}")
    fast: FastKernels | None = None
    if setting == "torch":
        name = f"torch operators, as {VARIABLE} asks"
    elif setting == "triton" and device_type == ("cpu" if interpreted else "cuda"):
        if importlib.util.find_spec("triton") is None:
            raise ConfigError(
                f"{VARIABLE}='triton', but Triton is not installed. "
                f"Run `pip install triton`, or unset {VARIABLE}."
            )
        from hydra_optim.kernels.gpu import TritonKernels

        fast, name = TritonKernels, "Triton"
    elif device_type == "cpu":
        try:
            fast, name = cpu.CKernels, cpu.describe()
        except OSError as error:
            name = f"torch operators. {error}"
    else:
        name = "torch operators"
    log.info("Optimizer kernels on %s: %s", device_type, name)
    return fast
