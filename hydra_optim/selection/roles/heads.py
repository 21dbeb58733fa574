"""Which layers turn a model's features into its output."""

from functools import cached_property

from torch import nn

from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.flow.graph import mask_of, slots_in
from hydra_optim.selection.flow.running_order import in_running_order
from hydra_optim.selection.model.inventory import Node, Slot, slots_of
from hydra_optim.selection.model.patterns import vocabulary, words
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import (
    DETECTION_HEADS,
    Structure,
    is_library_model,
    is_named_head,
    is_timm_model,
    is_transformers_model,
    library_model_around,
    listed_in_timm_cfg,
)
from hydra_optim.selection.roles.towers import Towers

_PROJECTION = vocabulary("connector projection projector proj")
_BLOCK = vocabulary("block layer attention bottleneck")
_FINAL = vocabulary("final last out output head")
_MOST_LAYERS_AFTER_A_HEAD = 2


class Heads:
    """Searches from the root and stops at the first level that has a head.

    So the unused classifier of a backbone is not the head of the model built around it. The data
    flow then adds the outputs that the search missed, and drops what is no output after all.
    """

    def __init__(self, structure: Structure, towers: Towers) -> None:
        self._structure = structure
        self._inventory = structure.inventory
        self._all_towers = towers

    @cached_property
    def _towers(self) -> set[Node]:
        return self._all_towers.all if self._all_towers.is_multimodal else set()

    @cached_property
    def slots(self) -> set[int]:
        root = self._inventory.root
        found = self._search(root)
        if is_library_model(root):
            return found
        for part in root.outermost(lambda node: found.issuperset(node.span)):
            if self._is_hidden(part, found):
                found.difference_update(part.span)
        has_named = any(map(is_named_head, root.outermost(lambda n: found.issuperset(n.span))))
        missed = self._structure.flow.last_weights - found
        found.update(*(self._around_last(slot, has_named) for slot in missed))
        found |= self._structure.flow.tied_heads
        return set(slots_in(self._structure.flow.with_aliases(mask_of(found))))

    def _is_hidden(self, part: Node, found: set[int]) -> bool:
        """Whether it is a head in name or place only, as the `head` in which EDSR reads images."""
        flow = self._structure.flow
        before = flow.reaching(part.span).layers & flow.weights & ~mask_of(part.span)
        gives_output = before and not flow.output_weights.isdisjoint(part.span)
        if library_model_around(part):
            return False
        if gives_output:
            return self._is_residual_fc(part)
        # `fc` is just as often the hidden layer before the head.
        is_named = is_named_head(part) and part.name != "fc"
        if flow.is_recorded and not is_named:  # a guess, which the run has to bear out
            return flow.last_weights.isdisjoint(part.span)
        if not is_named:
            return bool(flow.fed_by(part.span))
        allowed = min(before.bit_count(), _MOST_LAYERS_AFTER_A_HEAD)
        return len(flow.fed_by(part.span) - found) > allowed

    def _is_residual_fc(self, node: Node) -> bool:
        """Whether it is an MLP whose result is added to its input, as in `x + fc(x)`."""
        structure, slots = self._structure, self._inventory.slots
        own = sorted(structure.weights.intersection(node.span))
        if (
            node.name != "fc"
            or len(own) < 2
            or widths(slots[own[0]])[0] != widths(slots[own[-1]])[1]
        ):
            return False
        feeders = slots_in(structure.flow.reaching(range(own[0], own[0] + 1)).nearest)
        return not structure.flow.output_weights.isdisjoint(feeders)

    def _around_last(self, slot: int, takes_branch: bool) -> set[int]:
        """The head that ends in this weight, or nothing if it only ends a backbone.

        With `takes_branch`, it is the whole of a small side branch, as a named head would be.
        """
        structure, owner = self._structure, self._inventory.slots[slot].owner
        if model := library_model_around(owner):
            declared = self._search(model)
            return declared if slot in declared else set()
        if structure.kinds[slot] is Kind.LOOKUP:
            if not self._holds_prototypes(slot):
                return set()
            takes_branch = True
        elif self.ends_a_block(slot):
            return set()
        head = {slot} if owner.children and _layer(owner) is owner.module else set(owner.span)
        earlier = set(slots_in(structure.flow.reaching(range(slot, slot + 1)).layers)) - {slot}
        if not structure.weights.isdisjoint(head & earlier):
            head -= earlier  # one module holds the bare matrices of several layers
        if owner.parent and structure.weights_in(owner.parent) == 1:
            head.update(owner.parent.own)  # a graph convolution keeps its bias beside its matrix
        for node in owner.upwards():
            if node in self._towers or not structure.is_branch(node):
                break
            is_small = 4 * structure.weights_in(node) <= structure.weights_in(self._inventory.root)
            if is_named_head(node) or (takes_branch and is_small):
                head = set(node.span)
        return head

    def _holds_prototypes(self, table: int) -> bool:
        """Whether this table has a row for each class, at which the layers before it aim."""
        flow = self._structure.flow
        weights = self._structure.weights & flow.before.keys()
        if any(flow.before[slot].layers >> table & 1 for slot in weights):
            return False  # a codebook, whose rows go on through other layers
        is_used_whole = flow.is_recorded and table not in flow.only_looked_up
        return is_used_whole or bool(flow.reaching(range(table, table + 1)).layers)

    def ends_a_block(self, slot: int) -> bool:
        """Whether this weight is the last of a block, and so is not a head.

        A block keeps the width of its features, or widens them stage by stage.
        """
        structure, slots = self._structure, self._inventory.slots
        owner = slots[slot].owner
        if isinstance(owner.module, nn.RNNBase | nn.MultiheadAttention):
            return True
        gives = widths(slots[slot])[1]
        for block in owner.upwards():
            if block.parent and structure.weights_in(block) > 1:
                takes = widths(slots[min(structure.weights.intersection(block.span))])[0]
                is_final = (words(block.name) | words(type(block.module).__name__)) & _FINAL
                if gives == takes and is_named_block(block) and not is_final:
                    return True
                if self._is_residual_fc(block):
                    return True
                if gives >= takes and structure.twins_in_series(block):
                    return True
        return False

    def _search(self, node: Node) -> set[int]:
        if is_timm_model(node) and hasattr(node.module, "get_classifier"):
            return _declared(node, "get_classifier") | listed_in_timm_cfg(node, "classifier")
        parts = [child for child in node.children if child not in self._towers]
        found: set[int] = set()
        for part in filter(is_named_head, parts):
            is_trunk = self._structure.is_most_of_model(part) and not is_library_model(node)
            found.update(self._search(part) if is_trunk else part.span)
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
            found |= slots_of(node.outermost(lambda part: part.name in DETECTION_HEADS))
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
        if not last.children:
            return set()
        # With no code to join them, a student and its teacher each end in a head.
        is_loose = node in self._structure.flow.unread and not last.name.isdigit()
        copies = [t for t in twins if self._structure.alike([t, last])] if is_loose else [last]
        return set().union(*map(self._search, copies))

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
    return isinstance(node.module, nn.ModuleList) or is_named_block(node)


def is_named_block(node: Node) -> bool:
    return bool(words(type(node.module).__name__) & _BLOCK)


def widths(slot: Slot) -> tuple[int, int]:
    """How many features a weight takes and gives."""
    (rows, columns, *_), module = slot.parameter.shape, slot.owner.module
    columns *= getattr(module, "groups", 1)
    return (rows, columns) if getattr(module, "transposed", False) else (columns, rows)


def _layer(node: Node) -> nn.Module:
    """The module, or the one that peft has wrapped in its place."""
    wrapped = (c.module for c in node.children if c.name in ("base_layer", "original_module"))
    return next(wrapped, node.module)


def _side_by_side(first: Node, second: Node) -> bool:
    """Whether both take the same features and cannot be in series, as policy and value do."""
    one, other = _layer(first), _layer(second)
    return (
        isinstance(one, nn.Linear)
        and isinstance(other, nn.Linear)
        and one.in_features == other.in_features != one.out_features
    )
