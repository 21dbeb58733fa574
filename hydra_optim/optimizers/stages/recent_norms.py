"""`skip_above_sigma`: the gradient norms of the last steps, against which the next is judged."""

import math

import torch
from torch import Tensor

from hydra_optim.kernels.work import on_device
from hydra_optim.optimizers.groups import Notes

WINDOW = 128
FIRST_JUDGED_STEP = 64


class RecentNorms:
    """The norms of the last steps taken. Skipped spikes are left out, or the next would pass."""

    _norms: Tensor

    def __init__(self, sigmas: float, norm_type: float) -> None:
        self._sigmas, self._norm_type = sigmas, norm_type
        self.load({})

    def admit(self, norm: Tensor) -> Tensor:
        """Whether to take the step with this norm.

        On a GPU, the host does not wait for the answer.
        """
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
        """Load the norms, unless they have another `norm_type`. NaN fills the empty places."""
        norms = saved["norms"] if saved and float(saved["norm_type"]) == self._norm_type else []
        padded = [math.nan] * (WINDOW - len(norms)) + norms
        self._norms = torch.tensor(padded, dtype=torch.float64, device="cpu")
