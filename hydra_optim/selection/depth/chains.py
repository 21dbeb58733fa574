"""Which parts of a model count their depth on their own."""

from collections.abc import Collection
from dataclasses import dataclass, field

from hydra_optim.config.errors import ConfigError, nearest
from hydra_optim.selection.flow.graph import mask_of
from hydra_optim.selection.model.inventory import Inventory, Node
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import Structure, is_transformers_model


@dataclass(eq=False)
class Chain:
    """Steps that are counted together. Each set of slots is a bit mask."""

    holder: Node | None
    """The module that holds the chain. It is None for the steps outside all such modules."""
    is_stated: bool = False
    base: int = 0
    """The layers above the whole chain, in an order that the user stated."""
    steps: list[Node] = field(default_factory=list)
    at_depth: dict[int, int] = field(default_factory=dict)
    """The slots of the steps at each depth."""
    feeding: dict[int, int] = field(default_factory=dict)
    """The slots that feed a step at each depth."""

    counted: list[tuple[int, int, int]] = field(default_factory=list)
    """Each step's slots, the slots that feed it, and its depth."""

    def add(self, slots: int, before: int, depth: int) -> None:
        self.counted.append((slots, before, depth))
        self.at_depth[depth] = self.at_depth.get(depth, 0) | slots
        self.feeding[depth] = self.feeding.get(depth, 0) | before

    def deepest_fed(self, slots: int) -> int:
        """The depth of the first step that these slots feed, or 0."""
        depths = sorted(self.feeding, reverse=True)
        return next((depth for depth in depths if self.feeding[depth] & slots), 0)

    @property
    def top(self) -> int:
        return max(self.at_depth, default=self.base)


def separate_parts(structure: Structure, towers: Collection[Node]) -> set[Node]:
    """Towers, transformers' models, and an encoder and a decoder that each have their own input."""
    nodes = structure.inventory.nodes
    found = set(towers) - {structure.inventory.root} | set(filter(is_transformers_model, nodes))
    for node in nodes:
        parts = {child.name: child for child in node.children}
        if {"encoder", "decoder"} <= parts.keys() and _has_own_input(structure, parts):
            found |= {parts["encoder"], parts["decoder"]}
    return found


def _has_own_input(structure: Structure, parts: dict[str, Node]) -> bool:
    """Whether the decoder starts from something else, and only attends to the encoder."""
    flow, encoder = structure.flow, mask_of(parts["encoder"].span)
    weights = structure.weights | structure.slots(Kind.LOOKUP)
    pasts = (flow.before[s] for s in parts["decoder"].span if s in weights and s in flow.before)
    is_attention = any(
        "attention" in type(n.module).__name__.lower() for n in parts["decoder"].downwards()
    )
    return is_attention and any(not past.layers & encoder for past in pasts)


def stated_order(inventory: Inventory, stacks: list[list[str]], key: str) -> list[list[Node]]:
    """The modules at the paths that a rule lists under `stacks`."""
    nodes = {node.prefix[:-1]: node for node in inventory.nodes if node.span and node.parent}
    seen: list[Node] = []
    for path in (path for paths in stacks for path in paths):
        if path not in nodes:
            raise ConfigError(
                f"{key}: {path!r} is no module with parameters. Give whole paths, with no "
                f"wildcards. The nearest: {', '.join(nearest(path, nodes))}."
            )
        for other in seen:
            if other.holds(nodes[path]) or nodes[path].holds(other):
                raise ConfigError(
                    f"{key}: {other.prefix[:-1]!r} and {path!r} overlap. List each module once."
                )
        seen.append(nodes[path])
    return [[nodes[path] for path in paths] for paths in stacks]
