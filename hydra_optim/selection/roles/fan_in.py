"""Over which of its axes a tensor sums its inputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from hydra_optim.selection.model.inventory import Slot
from hydra_optim.selection.model.patterns import words
from hydra_optim.selection.roles.layer_kinds import Kind, kind_of

Shape = tuple[int, ...]

_INPUTS_LAST = nn.Linear | nn.Bilinear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_NAMED_AS_TABLES = (Kind.LOOKUP, Kind.POSITION, Kind.POSITION_BIAS)


class FanIn(NamedTuple):
    axes: tuple[int, ...]
    """Empty for a vector or a lookup table, which sum over nothing."""
    is_per_channel: bool = False
    """A depthwise transposed convolution, whose first axis only counts its filters."""

    def size(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes[self.is_per_channel :])


NONE = FanIn(())


def by_class(slots: Sequence[Slot]) -> FanIn | None:
    """A tensor's fan-in, given all its names. None for a bare parameter of a custom layer."""
    shape = slots[0].parameter.shape
    if len(shape) < 2 or any(_is_table(slot) or kind_of(slot) is Kind.NORM for slot in slots):
        return NONE
    for slot in slots:
        if kind_of(slot) is Kind.BIAS or slot.name.endswith(("weight_g", ".original0")):
            return NONE  # the last two are the gains of weight norm
        if found := _of_layer(slot.owner.module, shape):
            return found
    return None


def by_growth(slot: Slot, base: Shape) -> FanIn | None:
    """A bare parameter's fan-in, or None unless all the axes that may be it have grown alike."""
    shape = slot.parameter.shape
    grown = [axis for axis, size in enumerate(shape) if size != base[axis]]
    if sum(size > 1 for size in shape) < 2:
        return NONE
    if len(grown) < 2 and kind_of(slot) in _NAMED_AS_TABLES:
        return NONE
    # Before the two axes of each matrix may come those that stack them.
    stacks = shape[:-2] == base[:-2] or (len(shape) == 3 and "experts" in words(slot.name))
    if stacks and shape[-1] * base[-2] == shape[-2] * base[-1]:
        return FanIn((len(shape) - 1,))
    return None


def is_surely_none(slot: Slot) -> bool:
    """Whether a bare parameter, which the base model lacks, certainly has no fan-in."""
    return sum(size > 1 for size in slot.parameter.shape) < 2 or kind_of(slot) in _NAMED_AS_TABLES


def _is_table(slot: Slot) -> bool:
    return isinstance(slot.owner.module, nn.Embedding | nn.EmbeddingBag)


def _of_layer(layer: nn.Module, shape: Shape) -> FanIn | None:
    rest = tuple(range(1, len(shape)))
    if isinstance(layer, _TRANSPOSED):
        return FanIn((0, *rest[1:]), is_per_channel=1 < layer.groups == layer.in_channels)
    if isinstance(layer, _INPUTS_LAST | _CONVOLUTIONS):
        return FanIn(rest)
    if type(layer).__name__ == "Conv1D" and len(shape) == 2:  # transformers', which is `x @ W`
        return FanIn((0,))
    inputs = getattr(layer, "in_features", None)
    if len(shape) == 2 and shape.count(inputs) == 1 and getattr(layer, "out_features", 0) in shape:
        return FanIn((shape.index(inputs),))
    return None
