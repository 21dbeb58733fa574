"""Finding the repeated blocks that make a model deep."""

import enum
import re
from dataclasses import dataclass, field

from torch import nn

from hydra_optim.selection.flow.running_order import in_running_order
from hydra_optim.selection.model.inventory import Node
from hydra_optim.selection.model.patterns import vocabulary, words
from hydra_optim.selection.roles.structure import (
    Structure,
    is_library_model,
    is_named_head,
    library_model_around,
)

# Lists under these names hold alternatives or accessories, not steps in depth.
_BESIDE = vocabulary(
    "expert experts neck fpn merger proj projs projection projections projector connector "
    "adapter adapters lora embed embeddings stem"
)
_BLOCK_NAME = re.compile(r"^b?\d|block|layer|unit")  # `conv1` and `conv2` are parts of one block
_LISTS = (nn.ModuleList, nn.Sequential)
_MOST_STACKS_IN_A_TOWER = 3  # more are the branches of an irregular net, such as Inception


class _Grade(enum.IntEnum):
    """How much a list looks like a model's trunk. Only the best lists of a tower are stacks."""

    LAYERS = enum.auto()  # single layers, as in an MLP
    PLAIN_BLOCKS = enum.auto()
    BLOCKS = enum.auto()  # with norms or attention


@dataclass(eq=False)
class Stack:
    holder: Node  # the module that lists the blocks, or their stages
    stages: list[list[Node]]  # in a flat stack, one block each
    grade: _Grade
    repeats: bool  # some class of block occurs twice
    # Members of parallel lists, such as `norms[i]` beside `layers[i]`, and their block's number.
    companions: dict[Node, int] = field(default_factory=dict)
    is_one_of_many: bool = False  # too many in its tower for an index to mean anything

    def __post_init__(self) -> None:
        self.blocks = [block for stage in self.stages for block in stage]
        self.is_staged = len(self.blocks) > len(self.stages)

    @property
    def has_full_blocks(self) -> bool:
        return self.grade is _Grade.BLOCKS

    def parts_of(self, blocks: slice) -> list[Node]:
        """These blocks, with the pieces of them that the model keeps in other lists."""
        numbers = range(len(self.blocks))[blocks]
        pieces = [node for node, number in self.companions.items() if number in numbers]
        return self.blocks[blocks] + ([] if self.is_staged else pieces)


class StackFinder:
    def __init__(self, structure: Structure, towers: set[Node], head: set[int]) -> None:
        self._structure = structure
        self._towers = towers
        self._head = head

    def stacks(self) -> list[Stack]:
        """Every stack of the model, in the model's order."""
        root = self._structure.inventory.root
        found = [stack for node in self._towers - {root} for stack in self._best_in(node)]
        # Beside real towers, a few plain layers are a connector.
        bar = max((stack.grade for stack in found), default=_Grade.LAYERS)
        found += [stack for stack in self._best_in(root) if stack.grade >= bar]
        for tower in self._towers:
            inside = [stack for stack in found if tower.holds(stack.holder)]
            for stack in inside:
                stack.is_one_of_many |= len(inside) > _MOST_STACKS_IN_A_TOWER
        holders = {node for stack in found for node in stack.blocks[0].upwards()}
        for stack in found:
            self._attach_companions(stack, holders)
        return sorted(found, key=lambda stack: stack.blocks[0].span.start)

    def _best_in(self, node: Node) -> list[Stack]:
        if isinstance(node.module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            return [Stack(node, [[node]], _Grade.BLOCKS, repeats=False)]
        parts = [
            child
            for child in node.children
            if child.children or self._structure.weights_in(child)
            if not (child in self._towers or words(child.name) & _BESIDE or self._is_head(child))
        ]
        series = _numbered_series(parts)
        found = [stack for members in series for stack in self._from_series(node, members)]
        numbered = {member for members in series for member in members}
        for part in parts:
            if part.children and part not in numbered:
                found += self._best_in(part)
        return _best(found)

    def _is_head(self, node: Node) -> bool:
        if self._structure.is_most_of_model(node) and not self._head.issuperset(node.span):
            return False
        if not node.children or not self._head.isdisjoint(node.span):
            return is_named_head(node) or (bool(node.children) and self._head.issuperset(node.span))
        # A backbone's unused classifier is a head still; a transducer's `predictor` is none.
        return is_named_head(node) and (
            bool(library_model_around(node)) or not self._structure.flow.fed_by(node.span)
        )

    def _from_series(self, holder: Node, members: list[Node]) -> list[Stack]:
        weights_in = self._structure.weights_in
        is_list = isinstance(holder.module, nn.ModuleList)
        blocks = [m for m in members if m.children and weights_in(m) > 1 and not _lists_layers(m)]
        if not blocks:
            layers = [m for m in members if weights_in(m) and not self._head.issuperset(m.span)]
            if not layers or (len(members) == 1 and not is_list):
                return []
            return [Stack(holder, [[layer] for layer in layers], _Grade.LAYERS, len(layers) > 1)]
        if any(map(is_library_model, blocks)):
            return [stack for block in blocks for stack in self._best_in(block)]
        grade = max(map(self._grade, blocks))
        if len({type(block.module) for block in blocks}) < len(blocks):
            return [Stack(holder, self._as_stages(blocks), grade, repeats=True)]
        # Sequential(embedding, encoder, head) holds a stack; a list of one block is one.
        inner = _best([stack for block in blocks for stack in self._best_in(block)])
        if inner and inner[0].grade >= grade and _has_block_names(inner[0]):
            is_wrapper = not is_list and len(inner[0].blocks) == 1
            if is_wrapper or inner[0].repeats:
                return inner
        return [Stack(holder, [[block] for block in blocks], grade, repeats=False)]

    def _grade(self, block: Node) -> _Grade:
        is_full = self._structure.weights_in(block) > 3 or self._structure.has_norm(block)
        return _Grade.BLOCKS if is_full else _Grade.PLAIN_BLOCKS

    def _as_stages(self, members: list[Node]) -> list[list[Node]]:
        """Open each member that is a stage. Stages differ in size; the blocks of a list do not."""
        flat = [[member] for member in members]
        first = members[0]
        is_list = len(first.children) > 1 and all(c.name.isdigit() for c in first.children)
        if self._structure.alike(members) and not (
            is_list and self._structure.alike(first.children)
        ):
            return flat
        inner = [self._blocks_of_stage(member) for member in members]
        if 2 * sum(map(bool, inner)) < len(members):
            return flat
        return [blocks or whole for blocks, whole in zip(inner, flat, strict=True)]

    def _blocks_of_stage(self, stage: Node) -> list[Node]:
        least = _Grade.PLAIN_BLOCKS if isinstance(stage.module, _LISTS) else self._grade(stage)
        stacks = [
            stack
            for stack in self._best_in(stage)
            if stack.grade >= least and _has_block_names(stack)
            if stack.repeats or len(stack.blocks) == 1
        ]
        for stack in stacks:
            if stack.holder.parent is stage and stack.holder.name == "blocks":
                return stack.blocks
        blocks = [block for stack in stacks for block in stack.blocks]
        weights_in = self._structure.weights_in
        return blocks if 2 * sum(map(weights_in, blocks)) > weights_in(stage) else []

    def _attach_companions(self, stack: Stack, taken: set[Node]) -> None:
        """Join each neighbouring list of the stack's length to it, since one loop runs both."""
        first = next((c for c in stack.holder.children if c.holds(stack.blocks[0])), None)
        if first is None or len(stack.stages) < 2:
            return
        if not first.name.isdigit():  # `patch_embed1, block1, norm1, patch_embed2, ...`
            order = in_running_order(stack.holder)
            lists = [(series[0], series) for series in _numbered_series(stack.holder.children)]
        elif stack.holder.parent and isinstance(stack.holder.module, nn.ModuleList):
            first, order = stack.holder, in_running_order(stack.holder.parent)
            lists = [(n, n.children) for n in order if isinstance(n.module, nn.ModuleList)]
        else:
            return
        for node, members in lists:
            if len(members) != len(stack.stages) or node in taken or is_named_head(node):
                continue
            runs_before = order.index(node) < order.index(first)
            passed = 0
            for member, stage in zip(members, stack.stages, strict=True):
                stack.companions[member] = passed if runs_before else passed + len(stage) - 1
                passed += len(stage)


def _has_block_names(stack: Stack) -> bool:
    block = stack.blocks[0]
    if block is stack.holder:
        return True
    if not stack.is_staged:  # `conv1.0` and `conv2.0` are still parts of one block
        block = next(node for node in block.upwards() if node.parent is stack.holder)
    return bool(_BLOCK_NAME.search(block.name))


def _lists_layers(node: Node) -> bool:
    """Whether it lists single layers. `convs1` and `convs2` run in one loop, and are no blocks."""
    is_named_list = isinstance(node.module, nn.ModuleList) and not node.name.isdigit()
    return is_named_list and not any(child.children for child in node.children)


def _numbered_series(nodes: list[Node]) -> list[list[Node]]:
    """Siblings such as `0, 1, 2` or `layer1, layer2`."""
    series: dict[str, list[Node]] = {}
    for node in nodes:
        if node.name[-1:].isdigit():
            series.setdefault(node.name.rstrip("0123456789_"), []).append(node)
    return [members for stem, members in series.items() if len(members) > 1 or not stem]


def _best(stacks: list[Stack]) -> list[Stack]:
    grade = max((stack.grade for stack in stacks), default=None)
    return [stack for stack in stacks if stack.grade == grade]
