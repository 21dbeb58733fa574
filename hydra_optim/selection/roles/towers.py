"""Which part of a model reads images, and which reads text."""

from functools import cached_property

from torch import nn

from hydra_optim.selection.model.inventory import Node, slots_of
from hydra_optim.selection.model.patterns import lineage, vocabulary, words
from hydra_optim.selection.roles.encoders import decoder_slots, encoder_module
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import (
    Modality,
    Structure,
    declared_inputs,
    is_timm_model,
    is_transformers_model,
)

_NAMED = {
    Modality.VISION: vocabulary("vision visual image img video"),
    Modality.TEXT: vocabulary("text textual txt language lang llm"),
    Modality.AUDIO: vocabulary("audio speech"),
}
# `vision_model` is a tower; `visual_projection` is not.
_TOWER = vocabulary(
    "model module tower encoder enc decoder backbone trunk body net network branch transformer "
    "feature features extractor stream"
)
_INPUT_LAYER = {Modality.VISION: Kind.PIXEL_INPUT, Modality.TEXT: Kind.LOOKUP}
_VOCABULARY = vocabulary("token tokens tok word words wte vocab text")
_NOT_VOCABULARY = vocabulary("query queries label labels class type level time row col column")
_JOINT = vocabulary("logit temperature temp connector projector fusion")


class Towers:
    """Finds towers by their names, else by a library model's inputs, else by their input layers."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._inventory = structure.inventory
        self._root = structure.inventory.root

    @cached_property
    def nodes(self) -> dict[Modality, list[Node]]:
        """The towers that are modules of their own. A bare model is its own tower."""
        found = {kind: towers for kind in Modality if (towers := self._stated(kind))}
        for kind, layers in self._loose_inputs.items():
            if kind not in found:
                if towers := self._around(layers, kind):
                    found[kind] = towers
            elif self._structure.slots(_INPUT_LAYER[kind]).isdisjoint(slots_of(found[kind])):
                # `text_encoder` may be only the blocks, with its embedding beside it.
                found[kind] += _widest(layers, [node for node, _, _ in self._claims])
        if Modality.TEXT in found and Modality.VISION not in found:
            taken = slots_of(tower for towers in found.values() for tower in towers)
            if backbones := [n for n in _backbones(self._root) if taken.isdisjoint(n.span)]:
                found[Modality.VISION] = backbones
        if Modality.VISION in found:
            found[Modality.VISION] = [
                part for tower in found[Modality.VISION] for part in self._backbone_of(tower)
            ]
        return found

    @cached_property
    def all(self) -> set[Node]:
        return {tower for towers in self.nodes.values() for tower in towers}

    @cached_property
    def is_multimodal(self) -> bool:
        return len(self.nodes.keys() | self._loose_inputs.keys()) > 1

    def slots(self, kind: Modality) -> set[int] | None:
        """The slots of a tower: empty if there is none, None if it cannot be told apart."""
        if kind in self.nodes:
            return slots_of(self.nodes[kind])
        if kind not in self._loose_inputs:
            declared = self._root.outermost(lambda node: bool(declared_inputs(node)))
            return None if any(kind in declared_inputs(node) for node in declared) else set()
        return self._loose_text() if kind is Modality.TEXT else None

    def _stated(self, kind: Modality) -> list[Node]:
        claims = {node: by_name for node, tower, by_name in self._claims if tower is kind}
        # A library model that names its tower has no second one: a Q-Former reads text too.
        settled = {
            model
            for node, by_name in claims.items()
            for model in node.upwards()
            if by_name and is_transformers_model(model)
        }
        return [
            node
            for node, by_name in claims.items()
            if by_name or node.name == "decoder" or settled.isdisjoint(node.upwards())
        ]

    def _backbone_of(self, tower: Node) -> list[Node]:
        """The tower's backbone or encoder, if it has one. That is what people mean in DETR, say."""
        backbones = [] if _named_for(tower) else _backbones(tower)
        pixels = self._structure.slots(Kind.PIXEL_INPUT).intersection(tower.span)
        if pixels and self._structure.weights & slots_of(backbones) <= pixels:
            backbones = []  # whatever its name, this is only the patch embedding
        if backbones and (not pixels or not pixels.isdisjoint(slots_of(backbones))):
            return backbones
        layers = [
            layer for layer in self._loose_inputs.get(Modality.VISION, []) if tower.holds(layer)
        ]
        return [(layers and encoder_module(self._structure, tower, layers)) or tower]

    def loose_decoder(self) -> set[int]:
        """In a U-shaped model with no encoder module, the slots from the first upsampling on."""
        layers = self._loose_inputs.get(Modality.VISION, [])
        whole = [t for t in self._around(layers, Modality.VISION) if not _is_backbone(t)]
        return set().union(*(decoder_slots(self._structure, t) for t in whole if t in self.all))

    @cached_property
    def _claims(self) -> list[tuple[Node, Modality, bool]]:
        """Each outermost module of one modality, and whether its name says so."""
        claims = []

        def visit(node: Node, trust_names: bool) -> None:
            inputs = declared_inputs(node)
            named = _named_for(node) if trust_names else None
            if named and (len(inputs) < 2 or not _has_named_tower(node)):
                claims.append((node, named, True))
            elif len(inputs) == 1 and not _has_named_tower(node):
                claims.append((node, next(iter(inputs)), False))
            else:
                for child in node.children:
                    # In a numbered block, `text_encoder` would be one stream of a joint layer.
                    visit(child, trust_names and not child.name.isdigit())

        visit(self._root, True)
        return claims

    @cached_property
    def _loose_inputs(self) -> dict[Modality, list[Node]]:
        """Layers that read pixels or tokens and lie in no module of one stated modality."""
        claimed = slots_of(node for node, _, _ in self._claims)

        def owners(kind: Modality) -> list[Node]:
            slots = self._structure.slots(_INPUT_LAYER[kind]) - claimed - self._structure.adapters
            layers = (self._inventory.slots[slot].owner for slot in sorted(slots))
            return [layer for layer in layers if _may_read(layer, kind)]

        pixels = owners(Modality.VISION) or self._wide_images(claimed)
        tokens = [node for node in owners(Modality.TEXT) if not words(node.name) & _NOT_VOCABULARY]
        if others := pixels + [node for node, _, _ in self._claims]:
            # Beside another modality, a lone table may as well hold labels or camera ids.
            deep = {
                node for node in _widest(tokens, others) if self._structure.weights_in(node) > 1
            }
            tokens = [
                node
                for node in tokens
                if words(node.prefix) & _VOCABULARY
                or not deep.isdisjoint(node.upwards())
                or self._reads_sentences(node)
            ]
        found = {Modality.VISION: pixels, Modality.TEXT: tokens}
        return {kind: layers for kind, layers in found.items() if layers}

    def _reads_sentences(self, table: Node) -> bool:
        """Whether a table is looked up with sequences of words, and not with single labels.

        A run shows this directly. In the source, such a table feeds an RNN or an output of its
        size.
        """
        flow, slots = self._structure.flow, self._inventory.slots
        if flow.is_recorded:
            return not flow.sequences.isdisjoint(table.span)
        rows = slots[table.span.start].parameter.shape[0]
        return not flow.tied_heads.isdisjoint(table.span) or any(
            isinstance(slots[slot].owner.module, nn.RNNBase | nn.RNNCellBase)
            or (slot in flow.last_weights and slots[slot].parameter.shape[0] == rows)
            for slot in flow.fed_by(table.span)
        )

    def tables_in(self, tower: set[int]) -> set[int]:
        """The tables in an unnamed vision tower that read the input, be it labels or text."""
        claimed = slots_of(node for node, _, _ in self._claims)
        tables = self._structure.slots(Kind.LOOKUP) & tower - claimed
        if not tables or (flow := self._structure.flow).is_recorded:
            return set()
        slots = self._inventory.slots
        return {
            slot
            for slot in tables
            if isinstance(slots[slot].owner.module, nn.Embedding | nn.EmbeddingBag)
            and not words(slots[slot].owner.prefix) & _NOT_VOCABULARY
            and (flow.reads_input(slot) or flow.has_unknown_source(slot))
        }

    def _wide_images(self, claimed: set[int]) -> list[Node]:
        """Convolutions over latents or many spectral bands, which only the flow tells apart."""
        slots = self._inventory.slots
        convolutions = {
            slot
            for slot in self._structure.weights - claimed
            if isinstance(conv := slots[slot].owner.module, nn.Conv2d | nn.Conv3d)
            and conv.kernel_size[-2] == conv.kernel_size[-1]
        }
        if not convolutions or self._claims:
            return []
        return [slots[slot].owner for slot in sorted(convolutions & self._structure.input_layers)]

    def _around(self, layers: list[Node], kind: Modality) -> list[Node]:
        """The widest modules that hold these input layers and nothing of another modality."""
        others = [node for node, tower, _ in self._claims if tower is not kind]
        others += [
            n for other, nodes in self._loose_inputs.items() if other is not kind for n in nodes
        ]
        towers = _widest(layers, others)
        if not others:
            return towers
        return [tower for tower in towers if self._structure.weights_in(tower) > 1]

    def _loose_text(self) -> set[int] | None:
        """The slots beside the other towers, which are the text model in open_clip's layout."""
        others = self.all
        if not others:
            return None
        table = self._loose_inputs[Modality.TEXT][0]
        holder = next(node for node in table.upwards() if any(map(node.holds, others)))
        foreign = _JOINT | _NAMED[Modality.VISION] | _NAMED[Modality.AUDIO]
        return {
            slot
            for slot in set(holder.span) - slots_of(others)
            if not words(self._inventory.names[slot][len(holder.prefix) :].split(".")[0]) & foreign
        }


def _may_read(layer: Node, kind: Modality) -> bool:
    """Whether it may read this kind of input. No layer of SAM reads text, for example."""
    inputs = next(filter(None, map(declared_inputs, layer.upwards())), None)
    return inputs is None or kind in inputs


def _named_for(node: Node) -> Modality | None:
    said = words(node.name) - _TOWER
    return next((kind for kind, names in _NAMED.items() if said and said <= names), None)


def _has_named_tower(node: Node) -> bool:
    """Whether a model has towers of its own, directly or in its base model."""
    parts = (part for child in node.children for part in (child, *child.children))
    return is_transformers_model(node) and any(map(_named_for, parts))


def _widest(layers: list[Node], others: list[Node]) -> list[Node]:
    shared = {node for other in others for node in other.upwards()}
    paths = ([node for node in layer.upwards() if node not in shared] for layer in layers)
    return list(dict.fromkeys(path[-1] for path in paths if path))


def _backbones(node: Node) -> list[Node]:
    ends = node.outermost(lambda n: _is_backbone(n) or n.name.isdigit() or is_timm_model(n))
    return list(filter(_is_backbone, ends))


def _is_backbone(node: Node) -> bool:
    mixin = ("transformers", "BackboneMixin")
    return node.name == "backbone" or mixin in lineage(type(node.module))
