"""Finds the running statistics of a model's norm layers."""

import functools
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from hydra_optim.kernels.tensors import local
from hydra_optim.optimizers.stages.weight_copies import trains
from hydra_optim.selection.model.patterns import vocabulary, words
from hydra_optim.selection.model.wrappers import unwrap

_NORM = vocabulary(
    "norm batchnorm renorm normalization normalisation normalizer normaliser renormalization "
    "whitening bn abn"
)
_RUNNING = vocabulary("running moving run ema avg average stored pop population")
_MOMENT = vocabulary("mean means mu var variance std stddev sigma cov covariance rms moment")
_NO_STATISTIC = vocabulary(
    "count counter num n step steps iter iters batches tracked mask cache cached momentum eps"
)


@dataclass(eq=False)
class Statistic:
    name: str
    """Its name in the state dict of the model without its wrappers."""
    tensor: Tensor
    layer: weakref.ref[nn.Module] | None
    """It is None in a copy of the optimizer, which must not take the model along."""
    weight: Tensor | None
    """The layer's first parameter. Unlike a buffer, it outlasts `.to()`."""
    block_trains: bool
    """Whether the block around the layer trains. A frozen backbone or a teacher does not."""
    average: Tensor | None = None

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_in_its_layer(self) -> bool:
        """Whether the layer still has this tensor. `convert_sync_batchnorm` replaces the layer."""
        return self.layer is None or getattr(self.layer(), self.attribute, None) is self.tensor


def find_statistics(model: nn.Module, averaged: Container[Tensor] = ()) -> list[Statistic]:
    """The model's running statistics. Weights in `averaged` count as training, even if frozen."""

    @functools.cache
    def has_training(block: nn.Module) -> bool:
        return any(trains(weight) or weight in averaged for weight in block.parameters())

    found: dict[int, Statistic] = {}
    for prefix, layer, around in _modules(model, "", (), set()):
        for name, tensor in layer.named_buffers(recurse=False):
            if _is_statistic(type(layer), name) and _can_average(tensor):
                weight = next(layer.parameters(recurse=False), None)
                training = has_training(_block(layer, around))
                statistic = Statistic(prefix + name, tensor, weakref.ref(layer), weight, training)
                found.setdefault(id(tensor), statistic)
    return list(found.values())


def _modules(
    module: nn.Module, prefix: str, around: tuple[nn.Module, ...], seen: set[int]
) -> Iterator[tuple[str, nn.Module, tuple[nn.Module, ...]]]:
    """Each module, with the prefix of its names and the modules around it, innermost first."""
    module = unwrap(module, {})
    if id(module) not in seen:
        seen.add(id(module))
        yield prefix, module, around
        for name, child in module.named_children():
            yield from _modules(child, f"{prefix}{name}.", (module, *around), seen)


def _block(layer: nn.Module, around: tuple[nn.Module, ...]) -> nn.Module:
    """The nearest module that has more parameters than the layer's own."""
    own = set(layer.parameters())
    return next((module for module in around if not own.issuperset(module.parameters())), layer)


def _is_statistic(cls: type, name: str) -> bool:
    """Two of three signs suffice: a norm's class, a word for running, and a word for a moment."""
    said = words(name)
    signs = bool(said & _RUNNING) + bool(said & _MOMENT)
    if not signs or said & _NO_STATISTIC:
        return False
    return signs == 2 or any(words(base.__name__) & _NORM for base in cls.__mro__)


def _can_average(tensor: Tensor) -> bool:
    """A checkpoint has one rank's averages, so each rank must have the whole tensor."""
    has_values = not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_sparse)
    return has_values and tensor.is_floating_point() and local(tensor).shape == tensor.shape
