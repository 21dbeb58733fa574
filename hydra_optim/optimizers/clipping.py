"""The norm of all gradients, and what it means for the step: skip it, or scale them."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import warn
from hydra_optim.config.schema import GradClip
from hydra_optim.kernels import foreach
from hydra_optim.optimizers import flat_shards
from hydra_optim.optimizers.groups import gradients
from hydra_optim.optimizers.kernel_choice import takes_grad_scale
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.selection.model.models import WeakModel


class Clipping:
    def __init__(self, config: GradClip) -> None:
        self.config = config
        self.norm: Tensor | None = None
        self._skipped = 0
        self._skipped_on_device = _DeviceCount()

    def count_skipped(self) -> int:
        return self._skipped + self._skipped_on_device.read()

    @torch.no_grad()
    def measure(self, parts: Collection[Optimizer], model: WeakModel) -> StepInputs:
        """Only clipping by value changes gradients here: a kernel divides them as it reads."""
        grads = [gradient for part in parts for gradient in gradients(part)]
        total_norm = functools.partial(foreach.total_norm, grads)
        if flat_shards.are_in(parts):  # the other ranks wait for this one, gradients or not
            total_norm = functools.partial(flat_shards.total_norm, parts, model())
        elif not grads:
            return StepInputs()
        self.norm = norm = total_norm(self.config.norm_type)
        # As in torch's clip_grad_norm_, the 1e-6 included.
        divisor = ((norm + 1e-6) / (self.config.norm or math.inf)).clamp(min=1).float()

        if norm.is_cuda and not self.config.value and all(map(takes_grad_scale, parts)):
            found_inf = (~norm.isfinite()).float()
            self._skipped_on_device.add(found_inf)
            return StepInputs(grad_scale=divisor, found_inf=found_inf)
        if not self._is_finite(norm, total_norm):
            self._skipped += 1
            _warn_of_skip()
            return StepInputs(skip=True)
        too_large = divisor.item() > 1
        if not self.config.value:
            return StepInputs(grad_scale=divisor if too_large else None)
        if too_large:
            foreach.scale_(grads, divisor.reciprocal())
        foreach.clamp_(grads, self.config.value)
        return StepInputs()

    def _is_finite(self, norm: Tensor, total_norm: Callable[[float], Tensor]) -> bool:
        if math.isfinite(norm.item()):
            return True
        # Clipping by value can still mend finite gradients whose norm overflows.
        return not self.config.norm and math.isfinite(total_norm(math.inf).item())


class _DeviceCount:
    """Counts the steps that a GPU skipped, and warns a little later, without waiting for it."""

    def __init__(self, total: Tensor | None = None) -> None:
        self._total, self._reported = total, 0 if total is None else int(total)
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _DeviceCount, (self._total,)  # an event cannot be copied

    def read(self) -> int:
        return 0 if self._total is None else int(self._total)

    def add(self, found_inf: Tensor) -> None:
        self._total = found_inf if self._total is None else self._total + found_inf
        if self._in_flight is not None:
            total, arrived = self._in_flight
            if not arrived.query():
                return
            if int(total) > self._reported:
                self._reported = int(total)
                _warn_of_skip()
        total = self._total.to("cpu", non_blocking=True)
        self._in_flight = total, torch.cuda.current_stream(found_inf.device).record_event()


def _warn_of_skip() -> None:
    warn("The gradient norm is not finite, so an optimizer step was skipped.")
