"""Keeps the running statistics of norm layers whose parameters are frozen."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.optimizers.groups import frozen_groups


class FrozenNorms:
    """A model's layers with running statistics, which `train()` would let drift while frozen."""

    def __init__(self, model: nn.Module, left_alone: Collection[Tensor] = ()) -> None:
        self._layers = [
            (layer, owner)
            for layer, owner in _with_statistics(model, model)
            if not all(weight in left_alone for weight in owner.parameters())
        ]
        self._held: set[nn.Module] = set()

    def hold(self, optimizer: Optimizer) -> None:
        """Call before a training forward pass. A layer whose timed freeze is over trains again."""
        if not self._layers:
            return
        self.release()
        paused = {weight for group in frozen_groups(optimizer) for weight in group["params"]}
        for layer, owner in self._layers:
            if layer.training and all(
                p in paused or not p.requires_grad for p in owner.parameters()
            ):
                layer.training = False
                self._held.add(layer)

    def release(self) -> None:
        while self._held:
            self._held.pop().training = True


def _with_statistics(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each layer with running statistics, and the nearest module around it that has parameters."""
    if next(module.parameters(), None) is not None:
        owner = module
    if getattr(module, "track_running_stats", False):
        yield module, owner
    for child in module.children():
        yield from _with_statistics(child, owner)
