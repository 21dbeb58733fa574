"""apex's optimizers, on apex where it works and natively everywhere else."""

from hydra_optim.optimizers.fused.apex import adapt_target
from hydra_optim.optimizers.fused.factories import fused_adam, fused_lamb, fused_novograd, fused_sgd

__all__ = [
    "adapt_target",
    "fused_adam",
    "fused_lamb",
    "fused_novograd",
    "fused_sgd",
]
