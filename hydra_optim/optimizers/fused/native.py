"""LAMB and NovoGrad with apex's arithmetic, on torch's kernels."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hydra_optim.kernels import foreach
from hydra_optim.optimizers.fused.arguments import check_group
from hydra_optim.optimizers.fused.base import Batch, FusedOptimizer
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.kernel_choice import StepInputs

CPU_BATCH = 1 << 20
"""Elements that LAMB takes through all its passes together on the CPU, to reuse the cache."""
GPU_BATCH = 1 << 26
"""Elements that LAMB updates together on a GPU, and so the size of its scratch."""


class _Native(FusedOptimizer):
    def __init__(self, params: Any, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        self.settings = settings
        super().__init__(params, defaults)

    @property
    def whole_optimizer_settings(self) -> dict[str, Any]:
        return dict(self.settings)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "settings": self.settings}

    def add_param_group(self, param_group: Group) -> None:
        check_group(param_group, self.settings)
        super().add_param_group(param_group)

    def _advance(self, batch: Batch, found_inf: Tensor | None) -> Tensor:
        """Count this step, unless it is skipped, and return the counts."""
        return self.scalars(batch, "step").add_(1 if found_inf is None else 1 - found_inf)


class NativeLamb(_Native):
    """LAMB (You et al. 2020, arXiv:1904.00962), as apex's `FusedLAMB` computes it.

    With all gradients clipped together to `max_grad_norm`:

        update = adam(grad) + weight_decay * param
        param -= lr * |param| / |update| * update

    The ratio of norms is 1 if either is 0, and for a group with no decay unless `use_nvlamb`.
    """

    moment_keys = ("exp_avg", "exp_avg_sq")

    @property
    def takes_grad_scale(self) -> bool:
        """Only if torch's Adam kernel, which can skip a step, alone reads the gradients."""
        averaged = all(group["grad_averaging"] for group in self.param_groups)
        return averaged and self.settings["adam_w_mode"]

    @cached_property
    def _scratch(self) -> foreach.Scratch:
        return foreach.Scratch()

    def update(self, batches: list[Batch], inputs: StepInputs) -> None:
        divisor = self._divisor(batches, inputs.grad_scale)
        if divisor is not None and not self.takes_grad_scale:
            foreach.scale_([grad for batch in batches for grad in batch.grads], 1 / divisor)
            divisor = None
        for batch in batches:
            self._update(batch, _beside(divisor, batch), _beside(inputs.found_inf, batch))

    def _divisor(self, batches: list[Batch], grad_scale: Tensor | None) -> Tensor | None:
        """What the gradients are to be divided by, for the caller's clipping and then ours."""
        limit = self.settings["max_grad_norm"]
        if limit is None:
            return grad_scale
        grads: list[Any] = [param.grad for batch in batches for param in batch.owners]
        excess = foreach.total_norm(grads, 2) / limit
        divisor = excess.clamp_(min=1 if grad_scale is None else grad_scale.to(excess))
        return None if divisor.is_cpu and divisor == 1 else divisor.float()

    def _update(self, batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
        group = batch.group
        lr, decay = float(group["lr"]), group["weight_decay"]
        self._advance(batch, found_inf)
        if decay == 0 and not self.settings["use_nvlamb"]:
            self._adam(batch, batch.params, lr, divisor, found_inf)
            return
        for part in _split(batch):
            if self.settings["adam_w_mode"]:
                updates = self._scratch.scaled(part.params, decay)
            else:
                updates = self._scratch.scaled(part.params, 0.0)
                part.grads = foreach.copies(part.grads)
                foreach.add_(part.grads, part.params, decay)
            size = part.norms(part.params)
            self._adam(part, updates, -1.0, divisor, found_inf)
            length = part.norms(updates)
            factors = torch.where(size * length == 0, 1.0, size / length).mul_(-lr)
            if found_inf is not None:
                factors *= 1 - found_inf
            foreach.add_scaled_(part.params, updates, factors)
            del updates  # Before the next part's are made.

    def _adam(
        self,
        batch: Batch,
        targets: list[Tensor],
        lr: float,
        divisor: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        group, exp_avgs = batch.group, batch.moments("exp_avg")
        steps = [state["step"] for state in batch.states]
        if not group["bias_correction"]:  # The correction fades as the count grows.
            steps = [torch.full_like(steps[0], math.inf)] * len(steps)
        if not group["grad_averaging"]:  # b * (m + g) + (1 - b) * g  =  b * m + g
            foreach.add_(exp_avgs, batch.grads, 1.0)
        foreach.adam_(
            targets,
            batch.grads,
            exp_avgs,
            batch.moments("exp_avg_sq"),
            steps,
            lr=lr,
            betas=group["betas"],
            eps=group["eps"],
            grad_scale=divisor,
            found_inf=found_inf,
        )


class NativeNovoGrad(_Native):
    """NovoGrad (Ginsburg et al. 2019, arXiv:1905.11286), as apex's `FusedNovoGrad` computes it.

    With `n` a running norm of the tensor's gradient, and it and `m` corrected for bias:

        m = beta1 * m + (1 - beta1) * grad
        param -= lr * (m / (n + eps) + weight_decay * param)

    `reg_inside_moment` is the paper's form: `m` averages `grad / (n + eps) + weight_decay * param`.
    """

    moment_keys = ("exp_avg",)
    fp32_keys = ("exp_avg_norm",)

    @property
    def takes_grad_scale(self) -> bool:
        """Only if torch's SGD kernel, which can skip a step, alone reads the gradients."""
        momentum = all(group["betas"][0] > 0 for group in self.param_groups)
        return momentum and not self.settings["reg_inside_moment"]

    def update(self, batches: list[Batch], inputs: StepInputs) -> None:
        for batch in batches:
            self._update(batch, _beside(inputs.grad_scale, batch), _beside(inputs.found_inf, batch))

    def _update(self, batch: Batch, divisor: Tensor | None, found_inf: Tensor | None) -> None:
        group, moments = batch.group, batch.moments("exp_avg")
        lr, decay, (beta1, beta2) = float(group["lr"]), group["weight_decay"], group["betas"]
        weight = 1 - beta1 if group["grad_averaging"] else 1.0
        steps = self._advance(batch, found_inf)
        norms = self._running_norms(batch, steps, divisor, found_inf)
        first_bias = torch.ones_like(norms)
        if group["bias_correction"]:
            first_bias = _bias(beta1, steps.to(norms.dtype))
            norms = norms * _bias(beta2, steps.to(norms.dtype)).rsqrt_()
        denominators = norms + group["eps"]

        if self.settings["reg_inside_moment"]:
            foreach.multiply_(moments, beta1)
            foreach.add_scaled_(moments, batch.grads, weight / denominators)
            if decay != 0:
                foreach.add_(moments, batch.params, weight * decay)
            foreach.add_scaled_(batch.params, moments, -lr / first_bias)
            return

        foreach.momentum_step_(
            batch.params,
            batch.grads,
            moments,
            lr / denominators.mul_(first_bias),
            beta=beta1,
            weight=weight,
            decay=lr * decay,
            grad_scale=divisor,
            found_inf=found_inf,
        )

    def _running_norms(
        self, batch: Batch, steps: Tensor, divisor: Tensor | None, found_inf: Tensor | None
    ) -> Tensor:
        group, beta2 = batch.group, batch.group["betas"][1]
        euclidean = group["norm_type"] == 2  # apex writes the maximum norm as 0.
        latest = batch.norms(batch.grads, 2 if euclidean else math.inf)
        if divisor is not None:
            latest /= divisor
        running = self.scalars(batch, "exp_avg_norm")
        before = running if group["init_zero"] else torch.where(steps == 1, latest, running)
        if euclidean:
            blended = before.square().lerp_(latest.square_(), 1 - beta2).sqrt_()
        else:
            blended = before.lerp(latest, 1 - beta2)
        if found_inf is not None:
            blended = torch.where(found_inf != 0, running, blended)
        return running.copy_(blended)


def _bias(beta: float, steps: Tensor) -> Tensor:
    """`1 - beta ** steps`, without the cancellation that fp32 would suffer near `beta` 1."""
    return (steps * (math.log(beta) if beta else -math.inf)).expm1_().neg_()


def _beside(scalar: Tensor | None, batch: Batch) -> Tensor | None:
    return None if scalar is None else scalar.to(batch.params[0].device)


def _split(batch: Batch) -> Iterator[Batch]:
    """Runs that fit the scratch, or of one tensor. Every rank finds the same runs."""
    sizes = [param.numel() for param in batch.owners]
    limit = min(CPU_BATCH, max(sizes)) if batch.params[0].is_cpu else GPU_BATCH
    start, total = 0, 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield batch.select(range(start, index))
            start, total = index, 0
        total += size
    yield batch.select(range(start, len(sizes)))
