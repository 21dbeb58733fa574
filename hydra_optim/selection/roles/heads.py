"""Which layers turn a model's features into its output."""

from torch import nn

from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.depth.forward_order import in_running_order
from hydra_optim.selection.inventory import Node, slots_of
from hydra_optim.selection.patterns import vocabulary, words
from hydra_optim.selection.roles.towers import Towers
from hydra_optim.selection.structure import (
    Structure,
    is_library_model,
    is_timm_model,
    is_transformers_model,
    listed_in_timm_cfg,
)

_HEAD = vocabulary("head heads classifier classifiers predictor logits unembed unembedding")
_DETECTION_HEADS = ("class_embed", "bbox_embed")
_PROJECTION = vocabulary("connector projection projector proj")
_ATTENTION = vocabulary("attn attention multi")
_BLOCK = vocabulary("block layer attention bottleneck")


def is_named_head(node: Node) -> bool:
    said = words(node.name)
    if said & _HEAD:
        return not said & _ATTENTION
    return node.name == "fc" or node.name.endswith(_DETECTION_HEADS)


class Heads:
    """Searches from the root and stops at the first level that has a head.

    So the unused classifier of a backbone is not the head of the model built around it.
    """

    def __init__(self, structure: Structure, towers: Towers) -> None:
        self._structure = structure
        self._inventory = structure.inventory
        self._towers = towers.all if towers.is_multimodal else set()

    def slots(self) -> set[int]:
        return self._search(self._inventory.root)

    def _search(self, node: Node) -> set[int]:
        if is_timm_model(node) and hasattr(node.module, "get_classifier"):
            return _declared(node, "get_classifier") | listed_in_timm_cfg(node, "classifier")
        parts = [child for child in node.children if child not in self._towers]
        found = slots_of(filter(is_named_head, parts))
        if is_transformers_model(node):
            found |= self._added_by_task(node, parts)
        if found or is_timm_model(node):
            return found
        if len(parts) < len(node.children):
            return self._of_towers(node, parts)
        if is_transformers_model(node):
            # The base model's last layers are not the head once a task has built on them.
            base = _base_model(node)
            return self._of_models([p for p in parts if p is not base or len(parts) == 1])
        return self._last_layers(node) or self._of_models(parts) or self._of_last_part(node)

    def _added_by_task(self, node: Node, parts: list[Node]) -> set[int]:
        """A transformers task model is a base model and, beside it, a head."""
        found = self._output_embeddings(node)
        if base := _base_model(node):
            found |= slots_of(
                p for p in parts if p is not base and not p.outermost(is_library_model)
            )
            found |= slots_of(node.outermost(lambda part: part.name in _DETECTION_HEADS))
        return found

    def _output_embeddings(self, node: Node) -> set[int]:
        found, slots = _declared(node, "get_output_embeddings"), self._inventory.slots
        tables = [slots[s] for s in found if isinstance(slots[s].owner.module, nn.Embedding)]
        if not tables:
            return found
        # Some models answer with an input table. The head is the linear layer of its shape.
        shape = tables[0].parameter.shape
        alike = (slots[s].owner for s in node.span if slots[s].parameter.shape == shape)
        return slots_of(owner for owner in alike if isinstance(owner.module, nn.Linear))

    def _of_towers(self, node: Node, parts: list[Node]) -> set[int]:
        """A captioner ends in its language model's head, a contrastive model in projections."""
        speakers = [child for child in node.children if _declared(child, "get_output_embeddings")]
        if speakers:
            return self._of_models(speakers)
        slots = self._inventory.slots
        own = {slot for slot in node.own if words(slots[slot].attribute) & _PROJECTION}
        projections = own | slots_of(part for part in parts if words(part.name) & _PROJECTION)
        return projections or (self._last_layers(node) & slots_of(parts))

    def _of_models(self, parts: list[Node]) -> set[int]:
        return set().union(*(self._search(part) for part in parts if is_library_model(part)))

    def _of_last_part(self, node: Node) -> set[int]:
        """The head of what this module merely holds, as a Lightning module holds a model."""
        ordered = self._with_weights(node)
        if not ordered:
            return set()
        last = ordered[-1]
        twins = [part for part in ordered if type(part.module) is type(last.module)]
        if len(twins) > 1 and last.name.isdigit() and not isinstance(last.module, nn.Sequential):
            return set()  # the last of several blocks
        return self._search(last) if last.children else set()

    def _last_layers(self, node: Node) -> set[int]:
        """The linear layers at the very end, provided that this is a model and not a block."""
        ordered = self._with_weights(node)
        if not ordered or any(_is_block(part) for part in node.upwards() if part.parent):
            return set()
        found = [last := ordered.pop()]
        if not isinstance(_layer(last), nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return set()
        while ordered and not last.name.isdigit() and _side_by_side(ordered[-1], last):
            found.append(ordered.pop())
        return slots_of(found)

    def _with_weights(self, node: Node) -> list[Node]:
        return [part for part in in_running_order(node) if self._structure.weights_in(part)]


def _declared(node: Node, accessor: str) -> set[int]:
    if not hasattr(type(node.module), accessor):
        return set()
    try:
        answer = getattr(node.module, accessor)()
    except (AttributeError, NotImplementedError, TypeError):  # inherited, but not for this model
        return set()
    except Exception as error:
        raise ConfigError(
            f"role head: model.{node.prefix}{accessor} raised {type(error).__name__}: {error}. "
            "Name the head yourself with +roles.head.name=PATTERN."
        ) from error
    layers = answer if isinstance(answer, tuple | list) else [answer]
    # Through its modules, since an accessor may hand out a wrapper or a fresh container.
    inside = {id(m) for layer in layers if isinstance(layer, nn.Module) for m in layer.modules()}
    return slots_of(node.outermost(lambda part: id(part.module) in inside)) if inside else set()


def _base_model(node: Node) -> Node | None:
    name = getattr(node.module, "base_model_prefix", None)
    return next((child for child in node.children if child.name == name), None)


def _is_block(node: Node) -> bool:
    module = node.module
    return isinstance(module, nn.ModuleList) or bool(words(type(module).__name__) & _BLOCK)


def _layer(node: Node) -> nn.Module:
    """The module, or the one that peft has wrapped in its place."""
    wrapped = (c.module for c in node.children if c.name in ("base_layer", "original_module"))
    return next(wrapped, node.module)


def _side_by_side(first: Node, second: Node) -> bool:
    """Policy and value: layers that read the same features and cannot feed one another."""
    one, other = _layer(first), _layer(second)
    return (
        isinstance(one, nn.Linear)
        and isinstance(other, nn.Linear)
        and one.in_features == other.in_features != one.out_features
    )
