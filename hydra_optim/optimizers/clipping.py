"""Gradient clipping inside `step()`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import warn
from hydra_optim.config.schema import GradClip
from hydra_optim.optimizers.attachment import Closure
from hydra_optim.optimizers.fused import kernels
from hydra_optim.optimizers.placeholders import is_template_step
from hydra_optim.optimizers.wrapper import Wrapper, evaluate, leaves, parameters


class Clipped(Wrapper):
    """Clips all gradients together, and skips a step whose gradient norm is not finite."""

    grad_norm: Tensor | None
    """The last step's norm before clipping."""
    _clip: GradClip
    _alarm: "_DeviceAlarm"

    def __init__(self, optimizer: Optimizer, clip: GradClip) -> None:
        super().__init__(optimizer=optimizer, grad_norm=None, _clip=clip, _alarm=_DeviceAlarm())

    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        gradients = _gradients(self)
        if not gradients or is_template_step(self):
            self.optimizer.step()
            return loss
        with torch.no_grad():
            self.grad_norm = norm = kernels.total_norm(gradients, self._clip.norm_type)
            # As in torch's clip_grad_norm_, the 1e-6 included.
            divisor = ((norm + 1e-6) / (self._clip.norm or math.inf)).clamp(min=1).float()
        # A fused kernel divides as it reads, which saves a pass over the gradients.
        fused = [leaf for leaf in leaves(self) if not self._clip.value and _takes_grad_scale(leaf)]
        others = [leaf for leaf in leaves(self) if leaf not in fused]

        if norm.is_cuda and not others:
            found_inf = (~norm.isfinite()).float()
            self._alarm.watch(found_inf)
            with _lent(fused, grad_scale=divisor, found_inf=found_inf):
                self.optimizer.step()
        elif not self._is_finite(norm, gradients):
            _warn_of_skip()
        else:
            too_large = divisor.item() > 1
            with torch.no_grad():
                if too_large and (rest := [g for leaf in others for g in _gradients(leaf)]):
                    kernels.scale_(rest, divisor.reciprocal())
                if self._clip.value:
                    kernels.clamp_(gradients, self._clip.value)
            with _lent(fused if too_large else [], grad_scale=divisor):
                self.optimizer.step()
        return loss

    def _is_finite(self, norm: Tensor, gradients: list[Tensor]) -> bool:
        if math.isfinite(norm.item()):
            return True
        # Clipping by value can still mend finite gradients whose norm overflows.
        return not self._clip.norm and math.isfinite(kernels.total_norm(gradients, math.inf).item())


class _DeviceAlarm:
    """Reports steps that a GPU skipped, a little later, without ever waiting for it."""

    def __init__(self) -> None:
        self._unreported: Tensor | None = None
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _DeviceAlarm, ()

    def watch(self, found_inf: Tensor) -> None:
        self._unreported = found_inf if self._unreported is None else self._unreported + found_inf
        if self._in_flight is not None:
            skipped, arrived = self._in_flight
            if not arrived.query():
                return
            if skipped.item():
                _warn_of_skip()
        skipped = self._unreported.to("cpu", non_blocking=True)
        self._in_flight = skipped, torch.cuda.current_stream(found_inf.device).record_event()
        self._unreported = None


def _warn_of_skip() -> None:
    warn("The gradient norm is not finite, so an optimizer step was skipped.")


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for parameter in parameters(optimizer) if parameter.grad is not None]


def _takes_grad_scale(optimizer: Optimizer) -> bool:
    torch_fused = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and all(
        group["fused"] for group in optimizer.param_groups
    )
    return torch_fused or getattr(optimizer, "takes_grad_scale", False)


@contextlib.contextmanager
def _lent(optimizers: list[Optimizer], **attributes: Tensor) -> Iterator[None]:
    """Set attributes for one step, which is how GradScaler speaks to fused optimizers."""
    for optimizer in optimizers:
        vars(optimizer).update(attributes)
    try:
        yield
    finally:
        for optimizer in optimizers:
            for name in attributes:
                delattr(optimizer, name)
