"""Fills the graph from the source of `forward`, which is never run.

Where the code branches on its input, both sides count. So an edge may be one that no run takes.
"""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from torch import jit, nn

from hydra_optim.config.errors import first_line
from hydra_optim.selection.flow.expressions import Expressions
from hydra_optim.selection.flow.graph import UPSAMPLING, Graph, Use, mask_of, slots_in
from hydra_optim.selection.flow.operations import use_by
from hydra_optim.selection.flow.running_order import forward_of_class, in_running_order
from hydra_optim.selection.flow.source import encloses_module, forget_files, is_torchs, source_of
from hydra_optim.selection.flow.values import (
    FROM_ELSEWHERE,
    FROM_INPUT,
    UNKNOWN,
    Bound,
    Data,
    Endless,
    blend,
)
from hydra_optim.selection.model.inventory import Inventory, Node
from hydra_optim.selection.model.patterns import vocabulary, words

_UPSAMPLING_LAYERS = (nn.ConvTranspose2d, nn.ConvTranspose3d, nn.PixelShuffle)
_LISTING_METHODS = vocabulary("children named_children keys values items")
_CONCATENATING = vocabulary("cat concat concatenate")
_LISTS = (nn.ModuleList, nn.Sequential)
_LONG_LIST = 8


def read(inventory: Inventory, weights: int) -> Graph:
    forget_files()
    reader = _Reader(inventory, weights)
    try:
        reader.graph.output = reader.read(inventory.root.module)
    except Exception as error:  # no code that we fail to follow may keep a model from being planned
        reader = _Reader(inventory, weights, reads_source=False)
        reader.graph.failure = f"{type(error).__name__}: {first_line(error)}"
        reader.graph.output = reader.read(inventory.root.module)
    return reader.graph


class _Reader(Expressions):
    def __init__(self, inventory: Inventory, weights: int, reads_source: bool = True) -> None:
        super().__init__()
        self.graph = Graph(inventory, weights)
        self._slots = inventory.slots
        self._weights = weights
        self._forks_at: dict[int, int] = {}  # how many undecided branches were open at its use
        self._reads_source = reads_source
        self._nodes = {id(node.module): node for node in reversed(inventory.nodes)}
        self._previous = dict(pair for node in inventory.nodes for pair in _middle_blocks(node))
        for position, slot in enumerate(inventory.slots):
            self.parameters.setdefault(id(slot.parameter.tensor), position)

    def read(self, model: nn.Module) -> Data:
        anything = [_anything(Data(marks=FROM_INPUT))]
        # A Lightning module's `forward` is for inference, if it has one.
        if self._reads_source and type(step := self.attribute(model, "training_step")) is Bound:
            loss = blend([self.call(step, anything, {})])
            if self.graph.before:
                return loss
        return blend([self.call_module(model, anything, {})])

    def progress(self) -> int:
        return len(self.graph.before)

    def call_module(self, module: nn.Module, arguments: list[Any], named: dict[str, Any]) -> Any:
        node, forward = self._nodes.get(id(module)), self._forward_of(module)
        if forward.function is nn.Sequential.forward:
            return self.call(forward, arguments, named)
        if isinstance(module, nn.Identity) and len(arguments) == 1:
            return arguments[0]
        data = blend([*arguments, *named.values()])
        if node is None or not node.span:
            wraps_layers = self._reads_source and any(map(encloses_module, vars(module).values()))
            if wraps_layers and source_of(forward.function):
                return self.call(forward, arguments, named)
            return self._resized(module, data)
        if self._repeats_previous(node, data):
            return self._use(node.span, data)
        has_forward = forward.function is not nn.Module.forward
        is_standard = has_forward and is_torchs(forward.function)
        if isinstance(module, jit.ScriptModule):
            is_standard = not node.children
        if is_standard or self._is_one_layer(node):
            return self._through(node, data)
        if self._reads_source and source_of(forward.function):
            uses = self.graph.count
            result = self.call(forward, arguments, named)
            if self.graph.count > uses:
                return result
        return self._guess(node, data, has_forward)

    def _forward_of(self, module: nn.Module) -> Bound:
        """The module's `forward`. One that was set on the instance replaces that of the class."""
        own = vars(module).get("forward")
        if own is None or isinstance(module, jit.ScriptModule):
            return Bound(forward_of_class(type(module)), (module,))
        own = self.admit(inspect.unwrap(own, stop=inspect.ismethod))
        return own if type(own) is Bound else Bound(own, ())

    def call_torch(self, name: str, arguments: list[Any], named: dict[str, Any]) -> Any:
        module, *arguments = arguments
        if name in _LISTING_METHODS:
            return tuple(getattr(module, name)())
        if name == "forward" and isinstance(module, nn.Sequential):
            return self.call(tuple(module._modules.values()), arguments, named)
        if name.endswith("forward") and (node := self._nodes.get(id(module))):
            return self._through(node, blend([*arguments, *named.values()]))
        if "call" in name or "checkpoint" in name:
            return self.call_module(module, arguments, named)
        return UNKNOWN

    def operation(self, name: str, operands: list[Any]) -> Data:
        data = blend(operands)
        if name == "detach":
            return replace(data, gradient=0)
        if words(name) & UPSAMPLING or name == "pixel_shuffle":
            data = self.graph.upsampled(data)
        if not (data.unused and data.marks):
            return data
        # One call may apply several weights in turn, as attention does. Those that were merged into
        # one tensor are one layer.
        waiting, data = data.unused, replace(data, unused=0)
        how = use_by(name)
        if how is not Use.MULTIPLIED and (name not in _CONCATENATING or waiting.bit_count() > 1):
            how = Use.OTHER  # one of several may have been applied to the others
        for operand in operands:
            own = blend([operand]).unused & waiting
            waiting &= ~own
            slots = list(slots_in(own))
            for layer in [slots] if slots and type(operand) is Data else zip(slots):
                data = self._use(layer, data, how)
        return data

    def _repeats_previous(self, node: Node, data: Data) -> bool:
        """Whether it is just like the block before it, so that its code can be skipped."""
        if (previous := self._previous.get(node)) is None:
            return False
        ours, theirs = ([self._slots[s].parameter.shape for s in n.span] for n in (node, previous))
        return ours == theirs and bool(data.layers & mask_of(previous.span))

    def _is_one_layer(self, node: Node) -> bool:
        if not node.children:
            return (mask_of(node.span) & self._weights).bit_count() < 2
        return _is_adapted(node)

    def _through(self, node: Node, data: Data) -> Data:
        """Pass the module's layers in the order of their declaration."""
        data = self._resized(node.module, data)
        if data.unused:  # learned queries, say
            data = replace(data, unused=0) | self._use(list(slots_in(data.unused)), UNKNOWN)
        if _is_adapted(node):
            return self._use(node.span, data)
        how = Use.LOOKED_UP if isinstance(node.module, nn.Embedding) else Use.OTHER
        for _, layer in groupby(node.span, lambda slot: self._slots[slot].owner):
            data = self._use(list(layer), data, how)
        return data

    def _guess(self, node: Node, data: Data, has_forward: bool) -> Any:
        """Parts run in the order in which `forward` names them. With no `forward`, side by side."""
        parts = in_running_order(node)
        layers = [part for part in parts if mask_of(part.span) & self._weights]
        if len(layers) == 1 and not isinstance(node.module, nn.ModuleList | nn.ModuleDict):
            return self.call_module(layers[0].module, [_anything(data)], {})
        in_series = has_forward or isinstance(node.module, nn.ModuleList)
        if len(layers) > 1:
            self.graph.unread.add(node)
            if has_forward and data.marks == FROM_INPUT and not data.layers & self._weights:
                self.graph.entered_blindly.add(node)
        # A guess gives an order of depth and a first layer, but it makes no head.
        result = data = data | Data(marks=FROM_ELSEWHERE)
        for part in parts:
            given = result if in_series else data
            if node in self.graph.entered_blindly and part is layers[0]:
                given = replace(given, marks=FROM_INPUT)
            output = self.call_module(part.module, [_anything(given)], {})
            result |= replace(blend([output]), gradient=0)
        return result

    def _use(self, slots: Iterable[int], data: Data, how: Use = Use.OTHER) -> Data:
        """Note a layer's use. One in an undecided branch gives way to a later, certain one."""
        slots = list(slots)
        own = mask_of(slots)
        if data.layers & own and self.forks < self._forks_at.get(slots[0], 0):
            sure = mask_of(
                slot
                for slot, forks in self._forks_at.items()
                if forks <= self.forks and not self.graph.before[slot].layers & own
            )
            self.graph.use(slots, replace(data, layers=data.layers & sure, gradient=0), how)
            self._forks_at |= dict.fromkeys(slots, self.forks)
        for slot in slots:
            self._forks_at.setdefault(slot, self.forks)
        return self.graph.use(slots, data, how)

    def _resized(self, module: nn.Module, data: Data) -> Data:
        is_upsampling = words(type(module).__name__) & UPSAMPLING
        if is_upsampling or isinstance(module, _UPSAMPLING_LAYERS):
            return self.graph.upsampled(data)
        return data


def _anything(data: Data) -> Endless:
    """A stand-in for any number of arguments, each of which holds this data."""
    return Endless((data,), is_zip=False)


def _is_adapted(node: Node) -> bool:
    """Whether it is one of peft's layers, which stands in for the layer inside it."""
    return hasattr(type(node.module), "adapter_layer_names")


def _middle_blocks(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each member of a long list that lies between two of its class, and the one before it."""
    parts = node.children
    if len(parts) >= _LONG_LIST and isinstance(node.module, _LISTS):
        for trio in zip(parts, parts[1:], parts[2:], strict=False):
            is_alike = len({(type(part.module), len(part.span)) for part in trio}) == 1
            if is_alike and not isinstance(trio[1].module, _LISTS):
                yield trio[1], trio[0]
