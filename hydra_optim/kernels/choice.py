"""Which set of kernels takes which tensors."""

import importlib.util
import logging
import os
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.kernels import cpu, probation
from hydra_optim.kernels.reference import Reference
from hydra_optim.kernels.table import AddressTable, FastKernels, tabulate
from hydra_optim.kernels.work import Kernels, Pass, Work, on_device

log = logging.getLogger(__name__)

VARIABLE = "HYDRA_OPTIM_KERNELS"
SETTINGS = ("auto", "torch", "triton")
GPU = "cuda"

# More than this on the reference is worth a warning: some hundred launches, or megabytes.
_FEW_TENSORS, _FEW_ELEMENTS = 8, 1 << 20


def has_fast_kernels(device: torch.device) -> bool:
    """Whether C or Triton should also take what torch has kernels of its own for, such as fp32.

    Raises:
        ConfigError: If HYDRA_OPTIM_KERNELS has an unknown value, or asks for a missing Triton.
    """
    return _fast_kernels(device) not in (None, probation.OnProbation)


def backend_on(device: torch.device) -> Literal["c", "triton", "reference"]:
    """Which set of kernels takes ordinary tensors on this device.

    Under `auto` on a GPU it warns if that is the reference. So ask only about tensors that need our
    kernels.
    """
    fast = _usable_kernels(device)
    if fast is None:
        return "reference"
    return "c" if fast is cpu.CKernels else "triton"


def choose(work: Work) -> Kernels:
    """The fast kernels for the rows that they can take, and the reference for the rest."""
    fast = _usable_kernels(work.params[0].device) if work.params else None
    if fast is None:
        return Reference(work)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A CUDA graph cannot hold our kernels, whose table of addresses is made anew at each "
            "step. Call optimizer.step() outside the graph."
        )
    table, unfit = tabulate(work)
    if not unfit:
        return fast(work, table)
    if work.params[0].device.type == GPU:
        _warn_of_unfit([work.params[row] for row in unfit if work.params[row].numel()])
    if len(unfit) == len(work.params):
        return Reference(work)
    return _Divided(work, fast, table, unfit)


def _usable_kernels(device: torch.device) -> FastKernels | None:
    fast = _fast_kernels(device)
    return None if fast is probation.OnProbation and not probation.is_installed() else fast


def _warn_of_unfit(weights: list[Tensor]) -> None:
    if len(weights) > _FEW_TENSORS or sum(map(Tensor.numel, weights)) > _FEW_ELEMENTS:
        probation.warn_once(
            "unfit",
            f"Triton cannot take {len(weights)} of the optimizer's tensors, the first of shape "
            f"{list(weights[0].shape)}, so they are stepped in plain torch operators. "
            f"{probation.COST} Triton takes fp32, bf16 and fp16 tensors that are not of a "
            "subclass, have no gaps in memory, and share no memory. To accept the cost without "
            f"this warning, set {VARIABLE}=torch.",
        )


class _Divided:
    """Runs the fast kernels on some rows and the reference on the others.

    To the caller they are one set, so ranks that divide their rows differently still make the same
    collective calls.
    """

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
                f"Install it, which works only on Linux, or unset {VARIABLE}."
            )
        from hydra_optim.kernels.gpu import TritonKernels

        fast, name = TritonKernels, "Triton"
    elif device_type == GPU:
        fast, name = probation.OnProbation, "torch's for fp32, and otherwise Triton if it passes"
    elif device_type == "cpu":
        try:
            fast, name = cpu.CKernels, cpu.describe()
        except OSError as error:
            name = f"torch operators. {error}"
    else:
        name = "torch operators"
    log.info("Optimizer kernels on %s: %s", device_type, name)
    return fast
