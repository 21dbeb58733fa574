"""Which layers turn a model's features into its output."""

from torch import nn

from hydra_optim.selection.anatomy import (
    Anatomy,
    in_running_order,
    is_timm_model,
    is_transformers_model,
)
from hydra_optim.selection.inventory import Node, slots_of
from hydra_optim.selection.patterns import vocabulary, words
from hydra_optim.selection.towers import Towers

HEAD = vocabulary("head heads classifier classifiers predictor logits unembed unembedding")
_WHOLE_NAMES = vocabulary("fc class_embed bbox_embed")
_PROJECTION = vocabulary("connector projection projector proj")
_ATTENTION = vocabulary("attn attention multi")


class Heads:
    """Searches from the root and stops at the first level that has a head.

    So the unused classifier of a backbone is not the head of the model built around it.
    """

    def __init__(self, anatomy: Anatomy, towers: Towers) -> None:
        self._anatomy = anatomy
        self._inventory = anatomy.inventory
        self._towers = towers

    def slots(self) -> set[int]:
        return self._search(self._inventory.root)

    def _search(self, node: Node) -> set[int]:
        if is_timm_model(node):
            return self._declared(node, "get_classifier")
        parts = [child for child in node.children if not self._is_one_of_several_towers(child)]
        if is_transformers_model(node):
            return self._of_transformers_model(node, parts)
        declared = self._declared(node, "get_classifier")
        if found := declared or slots_of(filter(_is_named_head, parts)):
            return found
        if self._towers.is_multimodal and len(parts) < len(node.children):
            language_heads = [self._declared(n, "get_output_embeddings") for n in node.children]
            return set().union(*language_heads) or self._projections(node, parts)
        return self._last_layers(node) or self._below(node, parts)

    def _of_transformers_model(self, node: Node, parts: list[Node]) -> set[int]:
        found = self._declared(node, "get_output_embeddings")
        prefix = getattr(node.module, "base_model_prefix", None)
        if any(child.name == prefix for child in node.children):
            # A task model is a base model and, beside it, what the task adds.
            added = [part for part in parts if part.name != prefix]
            found |= slots_of(part for part in added if not part.outermost(is_transformers_model))
        found |= slots_of(filter(_is_named_head, parts))
        if not found and len(parts) < len(node.children):
            return self._projections(node, parts)
        models = [p for p in parts if is_transformers_model(p) or is_timm_model(p)]
        return found or set().union(*map(self._search, models))

    def _below(self, node: Node, parts: list[Node]) -> set[int]:
        """The head of the model that this module merely holds, as a Lightning module does."""
        models = [part for part in parts if is_timm_model(part) or is_transformers_model(part)]
        if not models and parts:
            last = [part for part in in_running_order(node) if self._anatomy.weights_in(part)][-1:]
            is_stack = len({type(part.module) for part in parts}) == 1 and parts[0].name.isdigit()
            models = [] if is_stack and len(parts) > 1 else last
        return set().union(*map(self._search, models))

    def _is_one_of_several_towers(self, node: Node) -> bool:
        towers = self._towers
        return towers.is_multimodal and any(node in nodes for nodes in towers.nodes.values())

    def _declared(self, node: Node, accessor: str) -> set[int]:
        if not hasattr(type(node.module), accessor):
            return set()
        try:
            answer = getattr(node.module, accessor)()
        except (
            AttributeError,
            NotImplementedError,
            TypeError,
        ):  # inherited, but not for this model
            return set()
        layers = {id(layer) for layer in (answer if isinstance(answer, tuple | list) else [answer])}
        return slots_of(node.outermost(lambda part: id(part.module) in layers))

    def _projections(self, node: Node, parts: list[Node]) -> set[int]:
        """A contrastive model ends in the layers that map its towers into one space."""
        slots = self._inventory.slots
        own = {
            s
            for s in node.span
            if slots[s].owner is node and words(slots[s].attribute) & _PROJECTION
        }
        return own | slots_of(part for part in parts if words(part.name) & _PROJECTION)

    def _last_layers(self, node: Node) -> set[int]:
        """The linear layers at the very end, provided that this is a model and not a block."""
        ordered = [part for part in in_running_order(node) if self._anatomy.weights_in(part)]
        if self._is_block(node) or not ordered:
            return set()
        last = ordered.pop()
        if not isinstance(last.module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return set()
        found = [last]
        # Policy and value: layers that read the same features and cannot feed one another.
        while (
            ordered and not last.name.isdigit() and _side_by_side(ordered[-1].module, last.module)
        ):
            found.append(ordered.pop())
        return slots_of(found)

    def _is_block(self, node: Node) -> bool:
        return any(
            isinstance(part.module, nn.ModuleList) or words(type(part.module).__name__) & _BLOCK
            for part in node.upwards()
            if part.parent
        )


_BLOCK = vocabulary("block layer attention bottleneck")


def _is_named_head(node: Node) -> bool:
    said = words(node.name)
    return node.name in _WHOLE_NAMES or bool(said & HEAD and not said & _ATTENTION)


def _side_by_side(first: nn.Module, second: nn.Module) -> bool:
    return (
        isinstance(first, nn.Linear)
        and isinstance(second, nn.Linear)
        and first.in_features == second.in_features != first.out_features
    )
