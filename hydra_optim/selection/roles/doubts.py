"""Layers whose role the source leaves open, and the one warning that says so."""

from functools import cached_property

from torch import nn

from hydra_optim.config.errors import some
from hydra_optim.selection.flow.running_order import forward_of_class, in_running_order
from hydra_optim.selection.model.inventory import Node, is_trainable, slots_of
from hydra_optim.selection.model.outline import paths_of
from hydra_optim.selection.roles.heads import Heads, is_named_block, widths
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import Structure, is_library_model, is_named_head

EXAMPLE = "example=lambda: loss_of(model, batch)"


class Doubts:
    """The layers that may be heads or input layers, though the source does not show it.

    There are none after a recorded run, or in a timm or transformers model, which declares its own.
    """

    def __init__(self, structure: Structure, heads: Heads) -> None:
        self._structure, self._heads = structure, heads
        self._inventory = structure.inventory

    @cached_property
    def heads(self) -> set[int]:
        """Weights outside the head that are not seen to reach the output, or any other weight."""
        if not self._open:
            return set()
        flow = self._structure.flow
        settled = self._heads.slots | flow.last_weights | flow.feeding_weights
        return {
            slot
            for slot in self._open - settled - self._structure.slots(Kind.PIXEL_INPUT)
            if not self._heads.ends_a_block(slot) and not self._fits(slot, 1)
        }

    @cached_property
    def input_layers(self) -> set[int]:
        """Matrices that no other weight is seen to feed, and that no input is seen to reach."""
        structure, flow = self._structure, self._structure.flow
        blindly = structure.input_layers & slots_of(flow.entered_blindly)
        others = self._open - self._heads.slots - structure.input_layers
        return (blindly - structure.slots(Kind.PIXEL_INPUT)) | {
            slot
            for slot in others & structure.slots(Kind.MATRIX)
            if flow.has_unknown_source(slot) and not self._fits(slot, -1)
        }

    def warning(self, found: dict[str, set[int]]) -> str:
        """The warning's text. `found` has the slots that were chosen for each role in doubt."""
        names = self._inventory.names
        doubted = {"head": self.heads, "input_layer": self.input_layers}
        slots = set().union(*(doubted[role] for role in found))
        modules = dict.fromkeys(self._path(slot) for slot in sorted(slots))
        lines = []
        for role, taken in found.items():
            paths = paths_of(names, taken)
            paths += [self._path(slot) for slot in sorted(doubted[role] - taken)]
            lines.append(f"'+roles.{role}.name=[{','.join(dict.fromkeys(paths))}]'")
        what = {"head": "an output layer", "input_layer": "an input layer"}
        return (
            f"role {' and '.join(found)}: cannot tell whether there is "
            f"{' or '.join(what[role] for role in found)} in {some(modules, 6)}, "
            f"since {self._cause(min(slots))}. "
            f"Pass {EXAMPLE} to record a run, or list the right layers: {' '.join(lines)}."
        )

    @cached_property
    def _open(self) -> set[int]:
        """The trainable weights that are in no library's model and in no block."""
        if is_library_model(self._inventory.root) or self._structure.flow.is_recorded:
            return set()
        inventory, slots = self._inventory, self._inventory.slots
        known = inventory.root.outermost(
            lambda n: is_library_model(n) or self._is_block(n) or self._is_unused_classifier(n)
        )
        return {
            slot for slot in self._structure.weights - slots_of(known) if is_trainable(slots[slot])
        } - inventory.with_ties(self._structure.slots(Kind.LOOKUP))

    def _is_block(self, node: Node) -> bool:
        """A numbered part that is called a block, keeps its width, or is in series with a twin."""
        structure = self._structure
        if not (node.parent and node.name[-1:].isdigit() and node.children):
            return False
        weights = sorted(structure.weights.intersection(node.span))
        ends = [widths(self._inventory.slots[slot]) for slot in weights[:1] + weights[-1:]]
        keeps_width = len(weights) > 1 and ends[0][0] == ends[1][1]
        if keeps_width or (is_named_block(node) and len(node.parent.children) > 1):
            return True
        return any(
            twin.parent is node.parent
            and structure.alike([twin, node])
            and structure.flow.shows_order(twin, node)
            for twin in structure.twins_in_series(node)
        )

    def _is_unused_classifier(self, node: Node) -> bool:
        """Whether it is a backbone's own classifier, which the model has replaced with others."""
        flow, backbone = self._structure.flow, node.parent
        is_named = (is_named_head(node) or node.name.strip("_") == "fc") and "aux" not in node.name
        if not (backbone and backbone.parent and is_named):
            return False
        return flow.before.keys().isdisjoint(node.span) and bool(flow.fed_by(backbone.span))

    def _fits(self, slot: int, step: int) -> bool:
        """Whether, in unreadable code, its width fits a later layer (step 1) or an earlier (-1)."""
        owner = self._inventory.slots[slot].owner
        around = [part for part in owner.upwards() if part.parent in self._structure.flow.unread]
        if not around or (self._structure.flow.failure and len(self._open) > 1):
            return False
        line = self._weights_in_order(around[-1].parent or owner)
        place = line.index(slot)
        others = line[place + 1 :] if step > 0 else line[:place][::-1]
        return any(self._may_feed(*(slot, other)[::step]) for other in others)

    def _may_feed(self, first: int, second: int) -> bool:
        one, other = (self._inventory.slots[slot] for slot in (first, second))
        (reads, gives), (takes, _) = widths(one), widths(other)
        if self._structure.kinds[first] is Kind.LOOKUP:
            return reads == takes  # a table's rows are what it takes
        if len(one.parameter.shape) > len(other.parameter.shape):
            return takes % gives == 0  # feature maps are flattened
        # Two layers that take the same width may as well be side by side.
        is_named = any(map(is_named_head, other.owner.upwards()))
        return gives == takes and (reads != takes or is_named or self._has_one_name(first, second))

    def _has_one_name(self, first: int, second: int) -> bool:
        """Whether two layers of different shapes are numbered alike, as `fc1` and `fc2` are."""
        one, other = (self._inventory.slots[slot] for slot in (first, second))
        stems = {each.owner.prefix.rstrip("0123456789.") for each in (one, other)}
        return len(stems) == 1 and one.parameter.shape != other.parameter.shape

    def _weights_in_order(self, node: Node) -> list[int]:
        own = [slot for slot in node.own if slot in self._structure.weights_and_tables]
        return own + [s for part in in_running_order(node) for s in self._weights_in_order(part)]

    def _path(self, slot: int) -> str:
        owner = self._inventory.slots[slot].owner
        is_layer = owner.parent and not owner.children
        return owner.prefix[:-1] if is_layer else self._inventory.names[slot]

    def _cause(self, slot: int) -> str:
        flow, owner = self._structure.flow, self._inventory.slots[slot].owner
        if flow.failure:
            return f"the model's forward cannot be read ({flow.failure})"
        for node in owner.upwards():
            name = node.prefix[:-1] or "the model"
            forward = vars(node.module).get("forward") or forward_of_class(type(node.module))
            if forward is nn.Module.forward and (node in flow.unread or not node.parent):
                return f"{name} has no forward that connects its parts"
            if node in flow.unread:
                return (
                    f"{name}'s forward cannot be read (it is scripted, was typed at a prompt, its "
                    "file has changed, or it calls its layers through other code)"
                )
        return "the source of forward does not show that with its default arguments"
