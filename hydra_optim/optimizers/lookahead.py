"""Lookahead: k steps forward, one step back (Zhang, Lucas, Hinton and Ba, 2019)."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.parsing import mistake, parse
from hydra_optim.config.schema import LookaheadConfig
from hydra_optim.optimizers.attachment import Closure
from hydra_optim.optimizers.fused import kernels
from hydra_optim.optimizers.named_state import Aligned
from hydra_optim.optimizers.placeholders import is_template_step
from hydra_optim.optimizers.saved_state import LOOKAHEAD_STEP, SLOW_WEIGHT, StateDict
from hydra_optim.optimizers.wrapper import Wrapper, parameters


class Lookahead(Wrapper):
    """Every `k` steps of `optimizer`: slow += alpha * (fast - slow), then fast = slow.

    With `slow_init="start"` the slow weights begin as the weights before the first step, as in
    the paper's Algorithm 1. With `"first_sync"` they begin at step `k`, as in timm.
    """

    k: int
    alpha: float
    slow_init: str
    _slow: dict[Tensor, Tensor]
    _swapped: bool

    def __init__(
        self, optimizer: Optimizer, k: int = 6, alpha: float = 0.5, slow_init: str = "start"
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise mistake("optimizer", optimizer, "expected a torch optimizer to wrap.")
        if k is None:
            raise mistake("lookahead.k", k, "expected a whole number of steps, such as 6.")
        if LOOKAHEAD_STEP in optimizer.param_groups[0]:
            raise mistake("lookahead.k", k, "this optimizer already has Lookahead. Use only one.")
        config = parse(
            LookaheadConfig, {"k": k, "alpha": alpha, "slow_init": slow_init}, "lookahead"
        )
        super().__init__(optimizer=optimizer, _slow={}, _swapped=False, **vars(config))
        self._count(0)

    def step(self, closure: Closure | None = None) -> Any:
        self._require_fast_weights("step()")
        if is_template_step(self):
            return self.optimizer.step(closure)
        steps = self.param_groups[0][LOOKAHEAD_STEP] + 1
        # Taken only now, so that weights loaded after construction are the starting point.
        if self.slow_init == "start" or self._slow:
            self._take_missing_slow_weights()
        loss = self.optimizer.step(closure)
        self._count(steps)
        if steps % self.k == 0:
            self._take_missing_slow_weights()
            fast = self._unfrozen()
            with torch.no_grad():
                kernels.pull_([self._slow[weight] for weight in fast], fast, self.alpha)
        return loss

    @contextlib.contextmanager
    def slow_weights(self) -> Iterator[None]:
        """Inside the block the model has its slow weights; after it, training goes on unharmed."""
        if self._swapped:
            yield
            return
        weights = [weight for weight in self._unfrozen() if weight in self._slow]
        self._swap(weights)
        try:
            yield
        finally:
            self._swap(weights)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._count(self.param_groups[0][LOOKAHEAD_STEP])

    def _count(self, steps: int) -> None:
        # In every group, so that it is saved with them and survives any regrouping.
        for group in self.param_groups:
            group[LOOKAHEAD_STEP] = steps

    def _unfrozen(self) -> list[Tensor]:
        groups = (group for group in self.param_groups if not group.get("frozen"))
        return [weight for group in groups for weight in group["params"] if weight.requires_grad]

    def _take_missing_slow_weights(self) -> None:
        for weight in parameters(self):
            if weight not in self._slow and weight.requires_grad:
                self._slow[weight] = weight.detach().clone()

    @torch.no_grad()
    def _swap(self, weights: list[Tensor]) -> None:
        for weight in weights:
            fast = weight.detach().clone()
            weight.copy_(self._slow[weight])
            self._slow[weight].copy_(fast)
        self._swapped = not self._swapped

    def _require_fast_weights(self, action: str) -> None:
        if self._swapped:
            raise RuntimeError(f"{action} cannot run inside `with optimizer.slow_weights():`.")

    def _save(self) -> StateDict:
        self._require_fast_weights("state_dict()")
        saved = self.optimizer.state_dict()
        ids = [index for group in saved["param_groups"] for index in group["params"]]
        state = dict(saved["state"])
        for index, weight in zip(ids, parameters(self), strict=True):
            # Saved before they exist too: a distributed load fills only the keys that it finds.
            if weight.requires_grad:
                slow = self._slow[weight] if weight in self._slow else weight.detach().clone()
                state[index] = {**state.get(index, {}), SLOW_WEIGHT: slow}
        return {**saved, "state": state}

    def _load(self, state_dict: StateDict) -> None:
        self._require_fast_weights("load_state_dict()")
        slow, state = {}, dict(state_dict["state"])
        for index, weight in enumerate(parameters(self)):
            if SLOW_WEIGHT in (entry := state.get(index, {})):
                slow[weight] = entry.pop(SLOW_WEIGHT).to(weight.dtype)
                if not entry:
                    del state[index]
        self.optimizer.load_state_dict(Aligned(state_dict, state=state))
        steps = max(group.get(LOOKAHEAD_STEP, 0) for group in state_dict["param_groups"])
        self._slow = slow if steps >= (1 if self.slow_init == "start" else self.k) else {}
        self._count(steps)
