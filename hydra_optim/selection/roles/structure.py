"""The facts about a model's build that towers, heads and stacks are all read from."""

import enum
import inspect
from functools import cached_property
from itertools import accumulate

from torch import nn

from hydra_optim.selection.flow.graph import DataFlow, Graph, Use, mask_of
from hydra_optim.selection.flow.reader import read
from hydra_optim.selection.flow.values import UNKNOWN
from hydra_optim.selection.model.inventory import Inventory, Node, Slot, slots_of
from hydra_optim.selection.model.patterns import lineage, per_class, vocabulary, words
from hydra_optim.selection.roles.layer_kinds import Kind, adapter_slots, kind_of

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_WEIGHTS_IN_A_LONE_HEAD = 8
DETECTION_HEADS = ("class_embed", "bbox_embed")
_HEAD = vocabulary("head heads classifier classifiers predictor logits unembed unembedding")
_ATTENTION = vocabulary("attn attention multi")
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


class Structure:
    """The kind of each slot, and quick counts of them under any node."""

    def __init__(self, inventory: Inventory, recorded: Graph | None = None) -> None:
        self.inventory = inventory
        self._recorded = recorded

    @cached_property
    def kinds(self) -> list[Kind]:
        kinds = [kind_of(slot) for slot in self.inventory.slots]
        for model in self.inventory.root.outermost(is_timm_model):
            for slot in listed_in_timm_cfg(model, "first_conv"):  # at times a Linear over patches
                if kinds[slot] is Kind.MATRIX:
                    kinds[slot] = Kind.PIXEL_INPUT
        if self._recorded:  # a name and a shape only suggest that a tensor is a linear map
            for how, kind in ((Use.LOOKED_UP, Kind.LOOKUP), (Use.JOINED, Kind.LEARNED_DATA)):
                for slot in self._recorded.only(how):
                    if kinds[slot] is Kind.MATRIX:
                        kinds[slot] = kind
        return kinds

    @cached_property
    def adapters(self) -> set[int]:
        return adapter_slots(self.inventory)

    @cached_property
    def weights(self) -> set[int]:
        """The matrices and kernels, less adapters, which change no structure."""
        return self.slots(*_WEIGHTS) - self.adapters

    @cached_property
    def weights_and_tables(self) -> set[int]:
        return self.slots(*_WEIGHTS, Kind.LOOKUP) - self.adapters

    @cached_property
    def flow(self) -> DataFlow:
        weights = self.weights_and_tables
        return DataFlow(self._recorded or read(self.inventory, mask_of(weights)), weights)

    @cached_property
    def input_layers(self) -> set[int]:
        """The matrices and kernels that read the input itself, and are no part of every block."""
        flow, slots = self.flow, self.inventory.slots
        return {
            slot
            for slot in self.weights
            if flow.reads_input(slot)
            and not _is_recurrent(slots[slot])
            and not self._repeats(slots[slot])
        }

    def late_patch_layers(self) -> set[int]:
        """Linear layers that are named as patch embeddings, but come after whole blocks."""
        return {
            slot
            for slot in self.slots(Kind.PIXEL_INPUT)
            if isinstance(self.inventory.slots[slot].owner.module, nn.Linear)
            and (self.flow.before.get(slot, UNKNOWN).layers & self.flow.weights).bit_count() > 3
        }

    def is_branch(self, node: Node) -> bool:
        """Whether it lies after other weights, and feeds none."""
        inside = set(node.span)
        starts = self.slots(Kind.PIXEL_INPUT) | self.input_layers
        is_fed = self.flow.reaching(node.span).layers & self.flow.weights & ~mask_of(node.span)
        return bool(is_fed) and starts.isdisjoint(inside) and not self.flow.fed_by(node.span)

    def twins_in_series(self, node: Node) -> list[Node]:
        """The modules of its kind that feed it, or that it feeds."""
        if type(node.module) in CONTAINERS:
            return []
        own, before = mask_of(node.span), self.flow.reaching(node.span).layers
        return [
            twin
            for twin in self.inventory.nodes
            if _are_of_one_kind(twin, node) and not mask_of(twin.span) & own
            if before & mask_of(twin.span) or self.flow.reaching(twin.span).layers & own
        ]

    def _repeats(self, slot: Slot) -> bool:
        """Whether the same layer is in another block of its series.

        Such a layer is hidden even if it reads the input, as cross-attention does in every block.
        """
        slots = self.inventory.slots
        blocks = (node for node in slot.owner.upwards() if self.weights_in(node) > 1)
        return any(
            slots[other].name == twin.prefix + slot.name[len(block.prefix) :]
            and slots[other].parameter.shape == slot.parameter.shape
            for block in blocks
            for twin in self.twins_in_series(block)
            for other in twin.span
        )

    def slots(self, *kinds: Kind) -> set[int]:
        return set().union(*(self._slots_by_kind[kind] for kind in kinds))

    def weights_in(self, node: Node) -> int:
        return self._weights_before[node.span.stop] - self._weights_before[node.span.start]

    def is_most_of_model(self, node: Node) -> bool:
        """Whether it is too large to be a head, even if it is called a `classifier`."""
        size = self.weights_in(node)
        return size > _MOST_WEIGHTS_IN_A_LONE_HEAD and size > 0.8 * len(self.weights)

    def alike(self, nodes: list[Node]) -> bool:
        """Whether they hold tensors of the same shapes."""
        slots = self.inventory.slots
        shapes = {
            tuple(slots[slot].parameter.shape for slot in node.span if slot not in self.adapters)
            for node in nodes
        }
        return len(shapes) == 1

    def has_norm(self, node: Node) -> bool:
        return Kind.NORM in self.kinds[node.span.start : node.span.stop]

    @cached_property
    def _slots_by_kind(self) -> dict[Kind, list[int]]:
        slots: dict[Kind, list[int]] = {kind: [] for kind in Kind}
        for slot, kind in enumerate(self.kinds):
            slots[kind].append(slot)
        return slots

    @cached_property
    def _weights_before(self) -> list[int]:
        return [0, *accumulate(slot in self.weights for slot in range(len(self.kinds)))]


def _are_of_one_kind(one: Node, other: Node) -> bool:
    """A library's own `Sequential` may hold anything, so its class alone says nothing."""
    if type(one.module) is not type(other.module):
        return False
    ours, theirs = ({type(part.module) for part in node.children} for node in (one, other))
    return not isinstance(one.module, CONTAINERS) or not ours.isdisjoint(theirs)


def _is_recurrent(slot: Slot) -> bool:
    is_rnn = isinstance(slot.owner.module, nn.RNNBase | nn.RNNCellBase)
    return is_rnn and slot.attribute.removesuffix("_reverse") not in ("weight_ih", "weight_ih_l0")


def is_named_head(node: Node) -> bool:
    said = words(node.name)
    if said & _HEAD:
        return not said & _ATTENTION
    return node.name == "fc" or node.name.endswith(DETECTION_HEADS)


def is_transformers_model(node: Node) -> bool:
    return ("transformers", "PreTrainedModel") in lineage(type(node.module))


def is_timm_model(node: Node) -> bool:
    """Whether it is a whole timm model, and not just one of timm's layers."""
    return _from_timm(type(node.module)) and (
        hasattr(type(node.module), "forward_features") or "feature_info" in vars(node.module)
    )


def is_library_model(node: Node) -> bool:
    return is_transformers_model(node) or is_timm_model(node)


def in_transformers_model(node: Node) -> bool:
    return any(map(is_transformers_model, node.upwards()))


def library_model_around(node: Node) -> Node | None:
    """The outermost model of timm or transformers that is this module, or holds it."""
    return next(filter(is_library_model, reversed(list(node.upwards()))), None)


def listed_in_timm_cfg(node: Node, entry: str) -> set[int]:
    """The slots of the modules that a timm model names as its `first_conv` or `classifier`."""
    cfg = vars(node.module).get("pretrained_cfg")
    paths = (cfg.get(entry) if isinstance(cfg, dict) else None) or ()
    prefixes = {f"{node.prefix}{path}." for path in ([paths] if isinstance(paths, str) else paths)}
    return slots_of(node.outermost(lambda part: part.prefix in prefixes))


def declared_inputs(node: Node) -> frozenset[Modality]:
    """What a library's model takes as input. Empty for any other module."""
    if is_transformers_model(node):
        return _forward_inputs(type(node.module))
    return frozenset([Modality.VISION] if is_timm_model(node) else [])


@per_class
def _from_timm(cls: type) -> bool:
    return any(package == "timm" for package, _ in lineage(cls))


@per_class
def _forward_inputs(cls: type) -> frozenset[Modality]:
    arguments = inspect.signature(getattr(cls, "forward")).parameters  # noqa: B009
    return frozenset(kind for kind, names in _INPUTS.items() if not names.isdisjoint(arguments))
