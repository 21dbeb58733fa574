"""The exponential moving average of the weights."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.schema import Curve, WeightAverage
from hydra_optim.kernels import operators
from hydra_optim.kernels.layouts import layouts_of
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import AVERAGE, AVERAGE_DECAY, Notes
from hydra_optim.optimizers.stages.averaged_statistics import AveragedStatistics
from hydra_optim.optimizers.stages.master_weights import trained_values
from hydra_optim.optimizers.stages.weight_copies import WeightCopies
from hydra_optim.optimizers.step_inputs import DueCopies, StepInputs


class Average(WeightCopies):
    """average = decay * average + (1 - decay) * weight, from the weights before the first step."""

    key = AVERAGE

    def __init__(self, config: WeightAverage, model: nn.Module) -> None:
        super().__init__(wide=True)
        self.decay = None if isinstance(config.decay, Curve) else config.decay
        """It is None for a curve, whose value the scheduler writes into the groups."""
        self.warmup, self.every = config.warmup, config.every
        self._share = 0.0
        self.statistics = AveragedStatistics(model) if config.buffers else None

    @property
    def varies(self) -> bool:
        """Whether one step may differ from the next."""
        return self.warmup or self.decay is None or self.every > 1

    def begin_step(self, optimizer: Optimizer) -> None:
        super().begin_step(optimizer)
        decay = _scheduled_decay(optimizer) if self.decay is None else self.decay
        if self.warmup:
            decay = min(decay, (1 + self.step) / (10 + self.step))
        self._share = 0.0 if self.step % self.every else 1 - decay
        if self.statistics and not self.tensors:
            self.statistics.restart()

    def due(self, optimizer: Optimizer, weights: list[Tensor]) -> DueCopies:
        weights, averages = self.follow_weights(weights)
        if not self._share:
            return DueCopies()
        return DueCopies(weights, dict(zip(map(id, weights), averages, strict=True)), self._share)

    def move_statistics(self, inputs: StepInputs) -> None:
        """Move the averages of the norm layers' statistics. Call it once in a training step."""
        if self.statistics:
            self.statistics.follow(self.step, self.tensors)
            if self._share:
                self.statistics.move(self._share, inputs.found_inf)

    def current_statistics(
        self, optimizer: Optimizer, dropped: Collection[int]
    ) -> AveragedStatistics | None:
        """The averaged statistics, or None if the averages of all weights are to start again."""
        has_weights = any(id(weight) not in dropped for weight in self.tensors)
        return self.statistics if has_weights and self.has_started(self.steps(optimizer)) else None

    def saved_statistics(self, optimizer: Optimizer, dropped: Collection[int]) -> Notes:
        statistics = self.current_statistics(optimizer, dropped)
        return statistics.saved(self.tensors) if statistics else {}

    @contextlib.contextmanager
    def in_place(self, optimizer: Optimizer, dropped: Collection[int]) -> Iterator[None]:
        statistics = self.current_statistics(optimizer, dropped)
        with (
            statistics.in_place(self.tensors) if statistics else contextlib.nullcontext(),
            super().in_place(optimizer, dropped),
        ):
            yield

    @torch.no_grad()
    def finish(self, optimizer: Optimizer, inputs: StepInputs) -> None:
        """Move the averages that no kernel has moved in its own pass."""
        due, weights = inputs.averages, inputs.averages.left()
        trained = trained_values(optimizer, weights)
        for rows in layouts_of(trained).kinds.values():
            values = [local(trained[row]) for row in rows]
            averages = [local(due.copies[id(weights[row])]) for row in rows]
            dtype, device = values[0].dtype, values[0].device
            has_kernel = dtype == torch.float32 and kernels.has_fast_kernels(device)
            if has_kernel or dtype != averages[0].dtype:
                kernels.finish_(values, kernels.Extras(averages=averages, average_weight=due.share))
            else:
                operators.lerp_(averages, values, due.share)


def _scheduled_decay(optimizer: Optimizer) -> float:
    for group in optimizer.param_groups:
        if AVERAGE_DECAY in group:
            return float(group[AVERAGE_DECAY])
    raise ConfigError(
        "weight_average.decay is a curve, but no scheduler has given this optimizer its value. "
        "Call hydra_optim.build_scheduler(optimizer, cfg, total_steps) before the first step."
    )
