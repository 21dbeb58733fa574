"""The container's public form, for Lookahead."""

from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake, parse
from hydra_optim.config.schema import LookaheadConfig
from hydra_optim.optimizers.state.format import LOOKAHEAD_STEP
from hydra_optim.optimizers.step import Container
from hydra_optim.optimizers.weight_copies import SlowWeights
from hydra_optim.optimizers.zero import reaching_model
from hydra_optim.planning.rules import MAIN


def _setting(name: str) -> Any:
    return property(
        lambda self: getattr(self._slow, name), lambda self, new: setattr(self._slow, name, new)
    )


class Lookahead(Container):
    """Every `k` steps of `optimizer`: slow += alpha * (fast - slow), then fast = slow.

    Args:
        optimizer: Any torch optimizer. It stays at hand as `.optimizer`.
        k: Steps between syncs.
        alpha: How far the slow weights move at a sync.
        slow_init: With `"start"` the slow weights begin as the weights before the first step, as
            in Algorithm 1 of Zhang et al. (2019). With `"first_sync"`, at step `k`, as in timm.

    Raises:
        ConfigError: For a setting out of range, or an optimizer that already has Lookahead.

    >>> import torch
    >>> Lookahead(torch.optim.SGD([torch.ones(1)], lr=0.1), k=5).k
    5
    """

    _slow: SlowWeights
    k, alpha, slow_init = _setting("k"), _setting("alpha"), _setting("slow_init")

    def __init__(
        self, optimizer: Optimizer, k: int = 6, alpha: float = 0.5, slow_init: str = "start"
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise mistake("optimizer", optimizer, "expected a torch optimizer to wrap.")
        if k is None:
            raise mistake("lookahead.k", k, "expected a whole number of steps, such as 6.")
        if LOOKAHEAD_STEP in optimizer.param_groups[0]:
            raise mistake("lookahead.k", k, "this optimizer already has Lookahead. Use only one.")
        settings = {"k": k, "alpha": alpha, "slow_init": slow_init}
        slow = SlowWeights(parse(LookaheadConfig, settings, "lookahead"))
        super().__init__({MAIN: optimizer}, slow=slow)

    def slow_weights(self) -> AbstractContextManager[None]:
        """Inside the block the model has its slow weights; after it, training goes on unharmed."""
        return reaching_model(self, self._in_place(self._slow))
