"""The facts about a model's build that towers, heads and stacks are all read from."""

import enum
import inspect
from functools import cached_property, lru_cache
from itertools import accumulate

from hydra_optim.selection.inventory import Inventory, Node
from hydra_optim.selection.kinds import Kind, adapter_slots, kind_of
from hydra_optim.selection.patterns import vocabulary
from hydra_optim.selection.wrappers import lineage

_WEIGHTS = (Kind.MATRIX, Kind.PIXEL_INPUT, Kind.OTHER)


class Modality(enum.Enum):
    VISION = "vision"
    TEXT = "text"
    AUDIO = "audio"


_INPUTS = {
    Modality.VISION: vocabulary(
        "pixel_values pixel_values_videos flattened_patches image_patches images grid_thw"
    ),
    Modality.TEXT: vocabulary("input_ids decoder_input_ids"),
    Modality.AUDIO: vocabulary("input_features input_values audio_values audio_mel"),
}


class Anatomy:
    """The kind of each slot, and quick counts of them under any node."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    @cached_property
    def kinds(self) -> list[Kind]:
        return [kind_of(slot) for slot in self.inventory.slots]

    @cached_property
    def adapters(self) -> set[int]:
        return adapter_slots(self.inventory)

    def slots(self, *kinds: Kind) -> set[int]:
        return {slot for slot, kind in enumerate(self.kinds) if kind in kinds}

    def weights_in(self, node: Node) -> int:
        """How many matrices and kernels it holds, less adapters, which change no structure."""
        return self._weights_before[node.span.stop] - self._weights_before[node.span.start]

    def has_norm(self, node: Node) -> bool:
        return Kind.NORM in self.kinds[node.span.start : node.span.stop]

    @cached_property
    def _weights_before(self) -> list[int]:
        weights = self.slots(*_WEIGHTS) - self.adapters
        return [0, *accumulate(slot in weights for slot in range(len(self.kinds)))]


def is_transformers_model(node: Node) -> bool:
    return ("transformers", "PreTrainedModel") in lineage(node.module.__class__)


def is_timm_model(node: Node) -> bool:
    """A whole model, as opposed to one of timm's layers."""
    return _from_timm(node.module.__class__) and (
        hasattr(type(node.module), "forward_features") or "feature_info" in vars(node.module)
    )


def is_library_model(node: Node) -> bool:
    return is_transformers_model(node) or is_timm_model(node)


def declared_inputs(node: Node) -> frozenset[Modality]:
    """What a library's model takes as input. Empty for any other module."""
    if is_transformers_model(node):
        return _forward_inputs(node.module.__class__)
    return frozenset([Modality.VISION] if is_timm_model(node) else [])


@lru_cache(maxsize=4096)
def _from_timm(cls: type) -> bool:
    return any(package == "timm" for package, _ in lineage(cls))


@lru_cache(maxsize=4096)
def _forward_inputs(cls: type) -> frozenset[Modality]:
    arguments = inspect.signature(getattr(cls, "forward")).parameters  # noqa: B009
    return frozenset(kind for kind, names in _INPUTS.items() if not names.isdisjoint(arguments))


def in_running_order(node: Node) -> list[Node]:
    """A node's children in the order in which `forward` first mentions them.

    Authors declare layers in any order, and running the model would need inputs. A child that
    is never mentioned stays behind the one declared before it.
    """
    mentions = _mentions(node.module.__class__)
    places, place = {}, -1
    for child in node.children:
        places[child] = place = mentions.get(child.name, place)
    return sorted(node.children, key=places.__getitem__)


@lru_cache(maxsize=4096)
def _mentions(cls: type) -> dict[str, int]:
    order: dict[str, int] = {}

    def read(name: str) -> None:
        if name not in order:
            order[name] = len(order)
            method = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(method) and inspect.isfunction(inner := inspect.unwrap(method)):
                for mentioned in inner.__code__.co_names:
                    read(mentioned)

    read("forward")
    return order
