"""The encoder of an image model that goes on to decode."""

from hydra_optim.selection.flow.values import UPSAMPLED
from hydra_optim.selection.model.inventory import Node
from hydra_optim.selection.model.patterns import vocabulary, words
from hydra_optim.selection.roles.structure import (
    Structure,
    is_named_head,
    library_model_around,
)

_ENCODER = vocabulary("encoder enc backbone trunk")
_FEWEST_WEIGHTS = 3  # in an encoder or a decoder
_MOST = 0.8


def encoder_module(structure: Structure, model: Node, pixels: list[Node]) -> Node | None:
    """The part that reads the image, if it is named an encoder or is most of the way down."""
    decoder = _decoder_weights(structure, model)
    rest = _weights(structure, model) - structure.flow.last_weights
    rest.difference_update(*(head.span for head in model.outermost(is_named_head)))
    paths = (reversed(list(layer.upwards())) for layer in pixels)
    for part in (node for path in paths for node in path if node is not model):
        if model.holds(part) and rest.difference(part.span):
            size = structure.weights_in(part)
            is_named = words(part.name) <= _ENCODER and part.name.isalpha() and size > 1
            is_the_way_down = size >= max(_FEWEST_WEIGHTS, _MOST * len(rest - decoder))
            goes_up = not decoder.isdisjoint(part.span)  # a named one may, in its branches
            if is_named or (decoder and is_the_way_down and not goes_up):
                return part
    return None


def decoder_slots(structure: Structure, model: Node) -> set[int]:
    """All from the first upsampling on, if that is the way up of a U and not most of the model."""
    weights = _decoder_weights(structure, model)
    if not weights or len(weights) > _MOST * structure.weights_in(model):
        return set()  # HRNet upsamples from its start
    before = structure.flow.before
    found = {slot for slot in model.span if slot in before and before[slot].marks & UPSAMPLED}
    for part in model.children:  # `up_blocks` has a few layers before it first upsamples
        is_mostly_up = 2 * len(weights.intersection(part.span)) > structure.weights_in(part)
        if is_mostly_up and structure.input_layers.isdisjoint(part.span):
            found.update(part.span)
    return found


def _decoder_weights(structure: Structure, model: Node) -> set[int]:
    """The weights that work on upsampled features, unless they are only a head's few."""
    if library_model_around(model):
        return set()
    before = structure.flow.before
    found = {s for s in _weights(structure, model) if s in before and before[s].marks & UPSAMPLED}
    found.difference_update(*(head.span for head in model.outermost(is_named_head)))
    return found if len(found) >= _FEWEST_WEIGHTS else set()


def _weights(structure: Structure, model: Node) -> set[int]:
    return structure.weights.intersection(model.span)
