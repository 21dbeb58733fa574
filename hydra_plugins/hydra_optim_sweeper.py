"""`hydra/sweeper=lr_ratios`, from hydra_optim.

Hydra imports this file in every app, so it imports nothing of hydra_optim until it is chosen.
"""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class LrRatios(Sweeper):
    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._app = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        from hydra_optim.tuning.sweeper import Sweep

        Sweep(*self._app, arguments).run(**self._options)


@dataclass
class LrRatiosConfig:
    _target_: str = f"{__name__}.LrRatios"
    budget: int = 16
    """How many jobs the search may run."""
    mode: str | None = None
    """Which scores are better, `min` or `max`. The default is `min`, but `max` for train.py."""
    keys: Any = None
    """The keys to search. By default `optimizer.lr`, and each lr that the rules set."""
    batch: int | None = None
    """Jobs to launch together. By default all that can run, up to a quarter of the budget."""
    bounds: Any = None
    """The lowest and highest value of any searched key, as in `{optimizer.lr: [1e-5, 1e-2]}`."""


ConfigStore.instance().store("lr_ratios", LrRatiosConfig, "hydra/sweeper", provider="hydra_optim")
