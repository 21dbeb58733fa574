"""Where the layers around a stack lie, judged by their place in the model and their names."""

from collections import Counter
from collections.abc import Iterable

from hydra_optim.selection.depth.blocks import Stack
from hydra_optim.selection.flow.running_order import in_running_order
from hydra_optim.selection.model.inventory import Node
from hydra_optim.selection.model.patterns import vocabulary, words
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import Structure, is_named_head

_FIRST = vocabulary("emb embed embeds embedding embeddings embedder stem patch")
_LAST = vocabulary("final last pooler logit")


class Positions:
    """Each slot's stack, and the layers above it there: embeddings, each block, then the rest.

    A stack's territory is the widest module that holds no other stack and is no wider than its
    tower. Outside all territories, only what feeds a stack gets a depth.
    """

    def __init__(
        self,
        structure: Structure,
        stacks: list[Stack],
        towers: set[Node],
        embeddings: set[int],
        head: set[int],
    ) -> None:
        self._inventory = structure.inventory
        self._towers = towers
        self._head = head
        self._embeddings = embeddings
        self._pixels = structure.slots(Kind.PIXEL_INPUT)
        self._weights_in = structure.weights_in
        self.places: dict[int, tuple[Stack, int]] = {}
        reachable: dict[Node, list[Stack]] = {}
        for stack in stacks:
            for node in stack.holder.upwards():
                reachable.setdefault(node, []).append(stack)
                if node in towers:
                    break
        stacks_under = Counter(node for stack in stacks for node in stack.holder.upwards())
        territories = {}
        for node, near in reachable.items():
            if stacks_under[node] == 1:
                territories[near[0]] = node  # the last is the widest
            else:
                self._place_inputs(node, reachable)
        for stack in stacks:
            self._place_around(stack, territories.get(stack))

    def _place(self, slots: Iterable[int], stack: Stack, layers: int) -> None:
        self.places.update(dict.fromkeys(slots, (stack, layers)))

    def _place_first(self, slots: Iterable[int], stack: Stack) -> None:
        self._place(slots, stack, len(stack.blocks) + 1)

    def _place_around(self, stack: Stack, territory: Node | None) -> None:
        count = len(stack.blocks)
        if territory:
            spine = {node for block in stack.blocks for node in block.upwards()}
            self._walk(territory, stack, spine - set(stack.blocks), 0)
        for number, block in enumerate(stack.blocks):
            self._place(block.span, stack, count - number)
        for node, number in stack.companions.items():
            is_stem = number == 0 and stack.is_staged and self._is_first(node)
            self._place(node.span, stack, count + 1 if is_stem else count - number)

    def _walk(self, node: Node, stack: Stack, spine: set[Node], passed: int) -> int:
        """Place what lies before, between and after the blocks. Returns the blocks passed."""
        count, blocks = len(stack.blocks), set(stack.blocks)
        in_stage = node is not stack.holder and stack.holder.holds(node)
        entered_at = passed
        for slot in node.own:
            if in_stage and passed:
                self._place([slot], stack, count - passed)
            else:
                self._place([slot], stack, count + 1 if self._is_first_tensor(slot) else 0)
        for child in in_running_order(node):
            if child in blocks:
                passed += 1
            elif child in spine:
                passed = self._walk(child, stack, spine, passed)
            elif in_stage and 0 < passed == entered_at:
                self._place(child.span, stack, count - passed)  # downsampling joins the next block
            elif passed < count and (in_stage or passed):
                self._place(child.span, stack, count + 1 - passed)
            elif child not in self._towers:
                is_first = self._is_first(child) or not (passed or self._is_last(child))
                self._place(child.span, stack, count + 1 if is_first else 0)
        return passed

    def _place_inputs(self, node: Node, reachable: dict[Node, list[Stack]]) -> None:
        """In a module with several stacks, an embedding feeds the next one to run."""
        waiting = list(filter(self._is_first_tensor, node.own))
        leading = node in self._towers
        for child in in_running_order(node):
            if child in reachable and child not in self._towers:
                self._place_first(waiting, reachable[child][0])
                waiting, leading = [], False
            elif child not in self._towers and not self._is_last(child):
                waiting += child.span if leading or self._is_first(child) else ()
        self._place_first(waiting, reachable[node][0])

    def _is_first(self, node: Node) -> bool:
        if self._is_last(node):
            return False
        if words(node.name) & _FIRST or not self._pixels.isdisjoint(node.span):
            return True
        # A decoder that holds its own queries is no embedding.
        return not self._embeddings.isdisjoint(node.span) and self._weights_in(node) < 2

    def _is_last(self, node: Node) -> bool:
        is_head = is_named_head(node) or self._head.issuperset(node.span)
        return is_head or bool(words(node.name) & _LAST)

    def _is_first_tensor(self, slot: int) -> bool:
        said = words(self._inventory.slots[slot].attribute)
        return slot in self._embeddings or bool(said & _FIRST)
