"""The base of optimizers that hold other optimizers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.optimizers.attachment import Closure, own_attributes
from hydra_optim.optimizers.named_state import load_by_name
from hydra_optim.optimizers.saved_state import StateDict


class Wrapper(Optimizer):
    """An optimizer with no groups or state of its own: it shows those of `self.optimizer`.

    They are looked up on every use, because a load replaces them and trainers edit them.
    """

    optimizer: Optimizer

    def __init__(self, **attributes: Any) -> None:
        # Sets up torch's hooks without the parameter list that `Optimizer.__init__` insists on.
        self.__setstate__(attributes)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    def __getattr__(self, name: str) -> Any:
        # Private names stay hidden: GradScaler must not take us for the fused optimizer inside.
        if name.startswith("_") or "optimizer" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return own_attributes(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict = self._save()
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        load_by_name(self, state_dict, self._load)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _save(self) -> StateDict:
        return self.optimizer.state_dict()

    def _load(self, state_dict: StateDict) -> None:
        """Load a state dict that is already in the order of our groups."""
        self.optimizer.load_state_dict(state_dict)


def leaves(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the updating."""
    if not isinstance(optimizer, Wrapper):
        return [optimizer]
    inner = vars(optimizer).get("optimizers") or {"only": optimizer.optimizer}
    return [leaf for part in inner.values() for leaf in leaves(part)]


def parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def evaluate(closure: Closure | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def needs_closure(optimizer: Optimizer) -> bool:
    """True for those that evaluate the model themselves, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
