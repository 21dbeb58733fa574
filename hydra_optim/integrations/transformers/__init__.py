"""The adapter for the Hugging Face Trainer."""

from hydra_optim.integrations.transformers.checkpoints import TRAINING_WEIGHTS as TRAINING_WEIGHTS
from hydra_optim.integrations.transformers.mixin import OptimMixin, Trainer

__all__ = ["OptimMixin", "Trainer"]
