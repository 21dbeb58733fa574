"""How many layers lie above each parameter, for layer-wise lr decay.

A step's depth is the longest path of steps from it to the end of its chain. What lies between the
steps goes by its position, as far as the data flow allows.
"""

from collections.abc import Collection
from itertools import pairwise, permutations

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.selection.depth.blocks import Stack
from hydra_optim.selection.depth.chains import Chain, separate_parts
from hydra_optim.selection.depth.positions import Positions
from hydra_optim.selection.depth.steps import find_steps, usable_stacks
from hydra_optim.selection.flow.graph import mask_of
from hydra_optim.selection.model.inventory import Node
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import (
    Modality,
    Structure,
    in_transformers_model,
)
from hydra_optim.selection.roles.towers import Towers

_MOST_WEIGHTS_WITHOUT_DEPTH = 4  # a tower this shallow may simply stay at the full lr


class Depths:
    """Counts the layers above each slot that lies in or around a chain, into `above`."""

    def __init__(
        self,
        structure: Structure,
        towers: Towers,
        stacks: list[Stack],
        counted: dict[Node, dict[int, int]],
        order: list[list[Node]],
        selected: set[int],
        embeddings: set[int],
        head: set[int],
    ) -> None:
        self._structure, self._flow, self._head = structure, structure.flow, head
        self.stacks = usable_stacks(structure, stacks)
        self.above: dict[int, int] = {}
        self.undecayed: list[Node] = []
        """The steps that stay at the full lr because they follow a tower."""
        stated = [node for nodes in order for node in nodes]
        self._counted = {n: d for n, d in counted.items() if not _holds_another(n, stated)}
        holders = separate_parts(structure, towers.all) | self._counted.keys()
        self._chains = {n: Chain(n) for n in holders if not any(s.holds(n) for s in stated)}
        self._chains |= {node: Chain(node, is_stated=True) for node in stated}
        self._rest = Chain(None)
        self._before: dict[Node, int] = {}
        self._find_steps(stated)
        self._first_halves = self._interleaved()

        base = 0
        for nodes in reversed(order):
            for node in nodes:
                self._chains[node].base = base
                self._count(self._chains[node], [])
            base = max(self._chains[node].top for node in nodes)
        for chain in self._chains.values():
            if not chain.is_stated:
                self._count(chain, [])
        self._leave_out_what_follows(selected, towers)
        self._count(self._rest, list(self._chains.values()))
        self._place_others(Positions(structure, self.stacks, towers.all, embeddings, head))

    @property
    def chains(self) -> list[Chain]:
        return [self._rest, *self._chains.values()]

    def chain_of(self, node: Node) -> Chain:
        return next((self._chains[n] for n in node.upwards() if n in self._chains), self._rest)

    def lift_outputs(self, outputs: set[int], head: set[int]) -> None:
        """Give depth 0 to the head's output layers, even if they lie inside the last block."""
        slots = self._structure.inventory.slots
        for slot in outputs & head & self.above.keys():
            chain = self.chain_of(owner := slots[slot].owner)
            if not chain.is_stated and chain.holder not in self._counted:
                self.above |= dict.fromkeys(head.intersection(owner.span), 0)

    def _find_steps(self, stated: list[Node]) -> None:
        found = find_steps(self._structure, self.stacks, self._counted.keys(), self._head)
        steps = [step for step in found if not _holds_another(step, stated)]
        holders = {node for step in steps for node in step.upwards()}
        for step in [*steps, *(node for node in stated if node not in holders)]:
            self.chain_of(step).steps.append(step)
            own = self._flow.with_aliases(mask_of(step.span))
            self._before[step] = self._flow.reaching(step.span).layers & ~own
        for stack in self.stacks:
            is_open = False  # a block that a run skipped lies before all that follow it
            for one, other in pairwise(b for b in stack.blocks if b in self._before):
                is_open &= self._flow.is_recorded
                is_open |= not self._flow.shows_order(one, other)
                if is_open or in_transformers_model(one):
                    self._before[other] |= self._before[one] | mask_of(one.span)

    def _interleaved(self) -> set[Node]:
        """Where one loop runs two lists, as in `zip(blocks, cross_blocks)`, a pair is one layer."""
        found: set[Node] = set()
        lists = [s.blocks for s in self.stacks if all(block in self._before for block in s.blocks)]
        for first, second in permutations((blocks for blocks in lists if len(blocks) > 1), 2):
            if len(first) == len(second):
                woven = [block for pair in zip(first, second, strict=True) for block in pair]
                if all(self._before[later] & mask_of(one.span) for one, later in pairwise(woven)):
                    found.update(first)
        return found

    def _count(self, chain: Chain, later: list[Chain]) -> None:
        # What comes later has more behind it, so this is an order from the output down.
        for step in sorted(chain.steps, key=self._size_of_past, reverse=True):
            own = mask_of(step.span)
            below = max(chain.base, *(other.deepest_fed(own) for other in (chain, *later)))
            height = 0 if below and step in self._first_halves else 1
            depths = self._counted.get(step) or dict.fromkeys(step.span, height)
            self.above |= {slot: below + depth for slot, depth in depths.items()}
            chain.add(own, self._before[step], below + max(depths.values()))

    def _size_of_past(self, step: Node) -> int:
        return self._before[step].bit_count() + len(step.span)

    def _leave_out_what_follows(self, selected: set[int], towers: Towers) -> None:
        """Leave a decoder or a neck at the full lr, since it is new and its tower is pretrained."""
        chains = list(self._chains.values())
        decayed = mask_of(s for c in chains for step in c.steps for s in step.span if s in selected)
        text = set() if Modality.TEXT in towers.nodes else towers.slots(Modality.TEXT) or set()
        for step in self._rest.steps:
            leads_on = any(c.is_stated and c.deepest_fed(mask_of(step.span)) for c in chains)
            if self._before[step] & decayed and step.span.start not in text and not leads_on:
                self.undecayed.append(step)
                self.above |= dict.fromkeys(step.span, 0)
        self._rest.steps = [step for step in self._rest.steps if step not in self.undecayed]

    def _place_others(self, positions: Positions) -> None:
        slots, before = self._structure.inventory.slots, self._flow.before
        tokens = self._structure.slots(Kind.POSITION, Kind.POSITION_BIAS)  # any block may read them
        others = [slot for slot in range(len(slots)) if slot not in self.above]
        by_position = {
            slot: self._in_chain(*positions.places[slot])
            for slot in others
            if slot in positions.places
        }
        placed = {chain: dict(chain.at_depth) for chain in self.chains}
        placed[self._rest][0] = mask_of(s for step in self.undecayed for s in step.span)
        for slot in sorted(
            others, key=lambda s: before[s].layers.bit_count() if s in before else 0
        ):
            chain = self.chain_of(slots[slot].owner)
            depth = by_position.get(slot)
            if slot in before and not (depth and slot in tokens):
                depth = self._within_flow(slot, depth, chain, placed)
            if chain.is_stated:
                depth = max(depth or 0, chain.base)
            if depth is not None:
                self.above[slot] = depth
                if slot in self._structure.weights:
                    placed[chain][depth] = placed[chain].get(depth, 0) | 1 << slot

    def _in_chain(self, stack: Stack, layers: int) -> int:
        """Convert a depth within one stack to the depth within its whole chain."""
        count = len(stack.blocks)
        nearest = stack.blocks[min(max(count - layers, 0), count - 1)]
        depth = self.above.get(nearest.span.start, 0)
        if depth == 0:  # the stack itself is not decayed
            return 0
        if layers > count:  # before the first block
            return depth + 1
        if layers == 0:  # after the last block
            return depth - 1
        return depth

    def _within_flow(
        self, slot: int, depth: int | None, chain: Chain, placed: dict[Chain, dict[int, int]]
    ) -> int | None:
        """`depth`, if that is no less than what the slot feeds and no more than what feeds it."""
        past, own = self._flow.before[slot].layers, 1 << slot
        after = [c for c in placed if any(past & slots for slots in c.at_depth.values())]
        is_inside = chain.is_stated or (
            chain.holder is not None and in_transformers_model(chain.holder)
        )
        near = [chain] if is_inside or (chain.holder and chain.steps) else list(placed)
        if not after:
            tops = [_top_of_what_it_feeds(other, own) for other in near]
            return max(tops) + 1 if any(tops) else depth
        if chain not in after and not any(other.is_stated for other in after):
            if is_inside:
                return depth
            if not chain.deepest_fed(own):
                return depth and 0  # a connector
        near = [c for c in near if c is chain or c.is_stated or chain in after]
        least = max(other.deepest_fed(own) for other in near)
        above_it = (n for other in near for n, slots in placed[other].items() if slots & past)
        most = min(above_it, default=least + 1)
        if depth is not None and least <= depth <= most:
            return depth
        return min(least + 1, most) if least else 0


def _top_of_what_it_feeds(chain: Chain, slots: int) -> int:
    """The deepest step among those that the slots feed, and those that feed them in turn."""
    fed = 0
    for own, before, _ in chain.counted:
        fed |= own | before if before & slots else 0
    return max((depth for own, _, depth in chain.counted if own & fed), default=0)


def _holds_another(node: Node, others: list[Node]) -> bool:
    return any(node.holds(other) and node is not other for other in others)


def by_parameter(
    structure: Structure,
    towers: set[Node],
    above: dict[int, int],
    indices: Collection[int],
    key: str,
) -> dict[int, int]:
    """From depths by slot to depths by parameter, refusing where decay would do nothing."""
    inventory = structure.inventory
    placed: dict[int, int] = {}
    for slot, layers in above.items():
        index = inventory.slots[slot].parameter.index
        placed[index] = max(layers, placed.get(index, 0))  # a tied head is an embedding
    selected = frozenset(indices)
    deep_towers = (t for t in towers if structure.weights_in(t) > _MOST_WEIGHTS_WITHOUT_DEPTH)
    for part in (selected, *(selected & inventory.indices(tower.span) for tower in deep_towers)):
        if part and placed.keys().isdisjoint(part):
            names = some(inventory.parameters[index].name for index in sorted(part))
            raise ConfigError(
                f"{key}.layer_decay: found no stack of blocks for {names}. List its modules from "
                f"input to output with '+{key}.stacks=[PATH,PATH]', or exclude them."
            )
    return {index: placed.get(index, 0) for index in indices}
