"""Launches the Triton kernels. Nothing here waits for the device."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydra_optim.kernels import triton_passes
from hydra_optim.kernels.table import AddressTable
from hydra_optim.kernels.work import Pass, Work, on_device

CHUNK = 2048
"""Elements that one program takes."""
WARPS = 8
_OPTIONS = {"enable_fp_fusion": True}  # said outright, since Triton's default is to change


class TritonKernels:
    """Runs passes in Triton. `tabulate` must have accepted every row of the table."""

    def __init__(self, work: Work, table: AddressTable) -> None:
        self.work, self.table, self.device = work, table, work.params[0].device
        self.owners = _owners(tuple(table.divide(CHUNK).tolist()), self.device)
        rows = torch.from_numpy(table.rows)
        self.rows = on_device(
            rows.pin_memory() if self.device.type == "cuda" else rows, self.device
        )

    def run(self, kind: Pass, factors: Tensor | None = None) -> Tensor:
        row_count, chunk_count = len(self.rows), len(self.owners)
        norms = self.rows.new_empty((kind.norm_count, row_count), dtype=torch.float32)
        if not chunk_count:
            return norms.zero_()
        arguments = self.arguments(kind, factors)
        with torch.cuda.device_of(self.rows):
            triton_passes.run_chunk[(chunk_count,)](**arguments, num_warps=WARPS, **_OPTIONS)
            if kind.norm_count:  # Atomic additions would have no fixed order, and ranks would part.
                triton_passes.gather_norms[row_count, kind.norm_count](
                    self.rows,
                    arguments["partials"],
                    norms,
                    chunk_count,
                    kind.function,
                    CHUNK,
                    **_OPTIONS,
                )
        self.work.mark_changed(kind)
        return norms

    def arguments(self, kind: Pass, factors: Tensor | None) -> dict[str, Any]:
        """The arguments of `triton_passes.run_chunk`."""
        f, extras = self.work.formula, self.work.extras
        shape = kind.norm_count, len(self.owners)
        numbers = triton_passes.Numbers(
            sign=f.sign,
            eps=f.eps,
            beta1=f.beta1,
            grad_weight=f.grad_weight,
            beta2=f.beta2,
            square_weight=1 - f.beta2,
            log_beta1=max(f.log_betas[0], -1e4),
            log_beta2=max(f.log_betas[1], -1e4),
            alpha=extras.alpha,
            average_weight=extras.average_weight,
            nesterov=f.nesterov,
            normalize_first=f.normalize_first,
        )
        return {
            "rows": self.rows,
            "owners": self.owners,
            "partials": self.rows.new_empty(shape, dtype=torch.float32) if shape[0] else None,
            "steps": self._floats(self.work.steps),
            "factors": self._floats(factors),
            "divisor": self._floats(extras.divisor),
            "skip": None if extras.skip is None else on_device(extras.skip, self.device),
            "f": triton_passes.Numbers(*map(float, numbers)),
            "KIND": kind.function,
            "UPDATE": triton_passes.UPDATES.get(kind),
            "FORMATS": self.table.formats,
            "STOCHASTIC": self.table.stochastic,
            "CHUNK": CHUNK,
        }

    def _floats(self, values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        return on_device(values, self.device, torch.float32).contiguous()


@lru_cache(maxsize=1024)
def _owners(chunk_counts: tuple[int, ...], device: torch.device) -> Tensor:
    """The row of each chunk."""
    rows = np.arange(len(chunk_counts), dtype=np.int32)
    return on_device(torch.from_numpy(rows.repeat(chunk_counts)), device)
