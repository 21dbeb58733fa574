"""`skip_above_sigma`: the gradient norms of the last steps, against which the next is judged."""

import math

import torch
from torch import Tensor

from hydra_optim.kernels.work import on_device
from hydra_optim.optimizers.groups import Notes

WINDOW = 128
FIRST_JUDGED_STEP = 64


class RecentNorms:
    """Only those of steps that were taken, so that one spike does not let the next one pass."""

    _norms: Tensor

    def __init__(self, sigmas: float, norm_type: float) -> None:
        self._sigmas, self._norm_type = sigmas, norm_type
        self.load({})

    def admit(self, norm: Tensor) -> Tensor:
        """Whether its step is to be taken. A GPU works that out by itself."""
        # In float64 the mean of equal norms is exact. Some devices have no such dtype.
        norm = (norm if norm.is_cuda else norm.cpu()).double()
        norms = on_device(self._norms, norm.device)
        count = norms.isfinite().sum()
        mean = norms.nansum() / count
        deviation = ((norms - mean).square().nansum() / (count - 1)).sqrt()
        is_spike = (count >= FIRST_JUDGED_STEP - 1) & (norm > mean + self._sigmas * deviation)
        is_taken = norm.isfinite() & ~is_spike
        self._norms = torch.where(is_taken, torch.cat([norms[1:], norm.view(1)]), norms)
        return is_taken

    def saved(self) -> Notes:
        norms = list(filter(math.isfinite, self._norms.cpu().tolist()))
        return {"norm_type": str(self._norm_type), "norms": norms} if norms else {}

    def load(self, saved: Notes) -> None:
        """Norms of another order say nothing about these. NaN stands where there is none yet."""
        norms = saved["norms"] if saved and float(saved["norm_type"]) == self._norm_type else []
        padded = [math.nan] * (WINDOW - len(norms)) + norms
        self._norms = torch.tensor(padded, dtype=torch.float64, device="cpu")
