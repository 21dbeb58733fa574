"""One walk over a model: its modules and parameters under wrapper-free names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.weak import WeakIdKeyDictionary

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.model.models import Collection, Model, as_module
from hydra_optim.selection.model.wrappers import (
    check_wrappers_are_known,
    flattened_error,
    shapes_under_fsdp1,
    unwrap,
)

# The names of the parameters that the rules froze. The key is the module that owns them, since it
# outlives its tensors when it is sharded.
FROZEN_BY_RULES = WeakIdKeyDictionary()


@dataclass(slots=True, eq=False)
class ParameterInfo:
    """One tensor. A tied one has several names, and an owning module for each."""

    index: int
    name: str
    names: tuple[str, ...]
    tensor: nn.Parameter
    shape: tuple[int, ...]  # of the whole tensor, however it is sharded
    owners: tuple[nn.Module, ...]


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A module at one place in the tree."""

    module: nn.Module
    name: str
    prefix: str  # of the parameter names below it: "" or "blocks.0."
    parent: Node | None
    children: list[Node]  # only those that hold parameters
    span: range  # the slots at and below it

    @property
    def own(self) -> range:
        """The slots of the module's own parameters, which come before its children's."""
        return range(self.span.start, self.children[0].span.start) if self.children else self.span

    def upwards(self) -> Iterator[Node]:
        """This node, then its ancestors."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def downwards(self) -> Iterator[Node]:
        """This node, then all below it, each before its own children."""
        yield self
        for child in self.children:
            yield from child.downwards()

    def holds(self, other: Node) -> bool:
        return self in other.upwards()

    def outermost(self, wanted: Callable[[Node], bool]) -> list[Node]:
        """The wanted nodes at or below this one that lie in no other wanted node."""
        if wanted(self):
            return [self]
        return [found for child in self.children for found in child.outermost(wanted)]


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """One name of one parameter. Selection works on sets of positions in `Inventory.slots`."""

    name: str
    attribute: str  # what the owner calls it
    owner: Node
    parameter: ParameterInfo


class Inventory:
    """What a model holds. No weights are read, so the meta device will do."""

    def __init__(self, model: Model) -> None:
        self.model = model = as_module(model)
        private_api.check("module_tree", nn.Module())  # the user's may have skipped its `__init__`
        check_wrappers_are_known()
        self.parameters: list[ParameterInfo] = []
        self.slots: list[Slot] = []
        self.nodes: list[Node] = []  # parents first
        self.by_tensor_id: dict[int, ParameterInfo] = {}
        self._true_shapes = shapes_under_fsdp1(model)
        self.root = self._visit(model, "", None, set())

    @cached_property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots]

    @cached_property
    def classes(self) -> set[type]:
        return {type(node.module) for node in self.nodes}

    @cached_property
    def ties(self) -> dict[int, set[int]]:
        """The slots of each parameter that has several, by the parameter's index."""
        ties: dict[int, set[int]] = {}
        for position, slot in enumerate(self.slots):
            if len(slot.parameter.names) > 1:
                ties.setdefault(slot.parameter.index, set()).add(position)
        return ties

    @cached_property
    def _indices(self) -> list[int]:
        return [slot.parameter.index for slot in self.slots]

    def indices(self, slots: Iterable[int]) -> frozenset[int]:
        return frozenset(map(self._indices.__getitem__, slots))

    def where(self, wanted: Callable[[Slot], object]) -> set[int]:
        return {position for position, slot in enumerate(self.slots) if wanted(slot)}

    def with_ties(self, slots: set[int]) -> set[int]:
        """These slots and every other name of the same tensors."""
        return slots.union(*(tie for tie in self.ties.values() if not tie.isdisjoint(slots)))

    def _visit(self, module: nn.Module, name: str, parent: Node | None, above: set[int]) -> Node:
        module = unwrap(module, self._true_shapes)
        prefix = f"{parent.prefix}{name}." if parent else ""
        node = Node(module, name, prefix, parent, [], range(0))
        self.nodes.append(node)
        start = len(self.slots)
        for attribute, tensor in module._parameters.items():
            if tensor is not None:
                self._add(tensor, attribute, node)
        above.add(id(module))
        for child_name, child in module._modules.items():
            if child is not None and id(child) not in above:  # a child may point back up
                visited = self._visit(child, child_name, node, above)
                if visited.span:
                    node.children.append(visited)
        above.discard(id(module))
        node.span = range(start, len(self.slots))
        return node

    def _add(self, tensor: nn.Parameter, attribute: str, node: Node) -> None:
        name = node.prefix + attribute
        if type(node.module) is ParametrizationList and node.parent and node.parent.parent:
            # `conv.parametrizations.weight.original` is still the weight of `conv`.
            attribute, node = node.name, node.parent.parent
        if info := self.by_tensor_id.get(id(tensor)):
            info.names += (name,)
            info.owners += (node.module,)
        else:
            shape = self._shape(tensor, name)
            info = ParameterInfo(len(self.parameters), name, (name,), tensor, shape, (node.module,))
            self.parameters.append(info)
            self.by_tensor_id[id(tensor)] = info
        self.slots.append(Slot(name, attribute, node, info))

    def _shape(self, tensor: nn.Parameter, name: str) -> tuple[int, ...]:
        if type(tensor) is not nn.Parameter and isinstance(tensor, UninitializedParameter):
            raise ConfigError(
                f"model: {name} belongs to a lazy module and has no shape yet. "
                "Run one forward pass first."
            )
        if hasattr(tensor, "ds_shape"):  # DeepSpeed's ZeRO-3 leaves an empty tensor in its place
            return tuple(tensor.ds_shape)
        if id(tensor) in self._true_shapes:
            return self._true_shapes[id(tensor)]
        if getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False):
            raise flattened_error()
        return tuple(tensor.shape)


def slots_of(nodes: Iterable[Node]) -> set[int]:
    return set().union(*(node.span for node in nodes))


def owner_of(slot: Slot) -> nn.Module | Tensor:
    module = slot.owner.module
    return slot.parameter.tensor if isinstance(module, Collection) else module


def is_frozen_by_rules(slot: Slot) -> bool:
    return slot.attribute in FROZEN_BY_RULES.get(owner_of(slot), ())


def is_trainable(slot: Slot) -> bool:
    """Whether the model's author left it trainable, whatever the rules did to it since."""
    return slot.parameter.tensor.requires_grad or is_frozen_by_rules(slot)
