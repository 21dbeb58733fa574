"""The exponential moving average of the weights."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.config.schema import WeightAverage
from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import layouts_of
from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.groups import AVERAGE
from hydra_optim.optimizers.stages.master_weights import trained_values
from hydra_optim.optimizers.stages.weight_copies import WeightCopies
from hydra_optim.optimizers.step_inputs import DueCopies, StepInputs


class Average(WeightCopies):
    """average = decay * average + (1 - decay) * weight, from the weights before the first step."""

    key = AVERAGE

    def __init__(self, config: WeightAverage) -> None:
        super().__init__(wide=True)
        assert config.decay is not None
        self.decay, self.warmup = config.decay, config.warmup

    def due(self, optimizer: Optimizer, weights: list[Tensor]) -> DueCopies:
        weights, averages = self.follow_weights(weights)
        decay = min(self.decay, (1 + self.step) / (10 + self.step)) if self.warmup else self.decay
        return DueCopies(weights, dict(zip(map(id, weights), averages, strict=True)), 1 - decay)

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
                foreach.lerp_(averages, values, due.share)
