"""The adapter for Lightning."""

# Pickled modules name all of these here.
from hydra_optim.integrations.lightning.callback import OptimCallback as OptimCallback
from hydra_optim.integrations.lightning.mixin import OptimMixin
from hydra_optim.integrations.lightning.mixin import _configure_callbacks as _configure_callbacks
from hydra_optim.integrations.lightning.mixin import _on_save_checkpoint as _on_save_checkpoint

__all__ = ["OptimMixin"]
