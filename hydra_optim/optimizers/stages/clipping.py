"""The norm of all gradients, and what it means for the step: skip it, or scale them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import warn
from hydra_optim.config.schema import GradClip
from hydra_optim.kernels import foreach
from hydra_optim.optimizers.groups import gradients
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.optimizers.step_inputs import StepInputs


class Clipping:
    def __init__(self, config: GradClip) -> None:
        self.config = config
        self.norm: Tensor | None = None
        self._skipped = 0
        self._skipped_on_device = DeviceCount()

    def count_skipped(self) -> int:
        return self._skipped + self._skipped_on_device.read()

    @torch.no_grad()
    def measure(
        self, optimizer: Optimizer, sharding: Sharding, can_skip: Callable[[], bool]
    ) -> StepInputs:
        """Only clipping by value changes gradients here: a kernel divides them as it reads.

        `can_skip` says whether the update can be skipped on the device, with no wait for the norm.
        """
        sharding.check_clipping(self.config)
        groups = optimizer.param_groups
        if (norm := sharding.gradient_norm(groups, self.config.norm_type)) is None:
            return StepInputs()
        self.norm = norm
        # As in torch's clip_grad_norm_, the 1e-6 included.
        divisor = ((norm + 1e-6) / (self.config.norm or math.inf)).clamp(min=1).float()

        if norm.is_cuda and not self.config.value and can_skip():
            found_inf = (~norm.isfinite()).float()
            self._skipped_on_device.add(found_inf)
            return StepInputs(grad_scale=divisor, found_inf=found_inf)
        if not self._is_finite(norm, lambda: sharding.gradient_norm(groups, math.inf)):
            self._skipped += 1
            _warn_of_skip()
            return StepInputs(skip=True)
        too_large = divisor.item() > 1
        if not self.config.value:
            return StepInputs(grad_scale=divisor if too_large else None)
        grads = gradients(optimizer)
        if too_large:
            foreach.scale_(grads, divisor.reciprocal())
        foreach.clamp_(grads, self.config.value)
        return StepInputs()

    def _is_finite(self, norm: Tensor, largest: Callable[[], Any]) -> bool:
        if math.isfinite(norm.item()):
            return True
        # Clipping by value can still mend finite gradients whose norm overflows.
        return not self.config.norm and math.isfinite(largest().item())


class DeviceCount:
    """Counts the steps that a GPU skipped, and warns a little later, without waiting for it."""

    def __init__(self, total: Tensor | None = None) -> None:
        self._total, self._reported = total, 0 if total is None else int(total)
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCount, (self._total,)  # an event cannot be copied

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
