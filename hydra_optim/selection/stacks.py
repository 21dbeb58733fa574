"""Finding the repeated blocks that make a model deep."""

import enum
from dataclasses import dataclass

from torch import nn

from hydra_optim.selection.anatomy import Anatomy, is_timm_model, is_transformers_model
from hydra_optim.selection.heads import HEAD
from hydra_optim.selection.inventory import Node
from hydra_optim.selection.patterns import vocabulary, words
from hydra_optim.selection.towers import Towers

# Lists under these names hold alternatives or accessories, not steps in depth.
_BESIDE = HEAD | vocabulary(
    "expert experts neck fpn merger proj projs projection projections projector connector "
    "adapter adapters lora embed embeddings stem branch branches"
)


class _Grade(enum.IntEnum):
    """How much a list looks like a model's trunk. Only the best lists of a tower are stacks."""

    LAYERS = enum.auto()  # single layers, as in an MLP
    PLAIN_BLOCKS = enum.auto()
    BLOCKS = enum.auto()  # with norms or attention


@dataclass(frozen=True, eq=False)
class Stack:
    home: Node  # the module that lists the blocks, or their stages
    blocks: list[Node]
    grade: _Grade
    repeats: bool  # some class of block occurs twice


class StackFinder:
    def __init__(self, anatomy: Anatomy, towers: Towers) -> None:
        self._anatomy = anatomy
        self._towers = {tower for nodes in towers.nodes.values() for tower in nodes}

    def stacks(self) -> list[Stack]:
        """Every stack of the model, in the model's order."""
        root = self._anatomy.inventory.root
        found = [stack for node in self._towers - {root} for stack in self._best_in(node)]
        rest = self._best_in(root)
        if found:  # Beside real towers, a few plain layers are a connector.
            bar = max(stack.grade for stack in found)
            rest = [stack for stack in rest if stack.grade >= bar]
        return sorted(found + rest, key=lambda stack: stack.blocks[0].span.start)

    def _best_in(self, node: Node) -> list[Stack]:
        if isinstance(node.module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            return [Stack(node, [node], _Grade.BLOCKS, repeats=False)]
        parts = [
            child
            for child in node.children
            if child.children or self._anatomy.weights_in(child)
            if child not in self._towers and not words(child.name) & _BESIDE
        ]
        found = []
        series = _numbered_series(parts)
        for members in series:
            found += self._from_series(node, members)
        numbered = {member for members in series for member in members}
        for part in parts:
            if part.children and part not in numbered:
                found += self._best_in(part)
        return _best(found)

    def _from_series(self, home: Node, members: list[Node]) -> list[Stack]:
        weights_in = self._anatomy.weights_in
        blocks = [member for member in members if member.children and weights_in(member) > 1]
        if not blocks:
            layers = [member for member in members if weights_in(member)]
            is_list = len(layers) > 1 or (layers and isinstance(home.module, nn.ModuleList))
            return [Stack(home, layers, _Grade.LAYERS, len(layers) > 1)] if is_list else []
        if any(is_timm_model(block) or is_transformers_model(block) for block in blocks):
            return [stack for block in blocks for stack in self._best_in(block)]
        repeats = len({type(block.module) for block in blocks}) < len(blocks)
        grade = max(map(self._grade, blocks))
        if repeats:
            return [Stack(home, self._without_stages(blocks), grade, repeats)]
        # Sequential(embedding, encoder, head) holds a stack; a list of one block is one.
        inner = _best([stack for block in blocks for stack in self._best_in(block)])
        if inner and (
            inner[0].grade >= grade
            and (inner[0].repeats or not isinstance(home.module, nn.ModuleList))
        ):
            return inner
        return [Stack(home, blocks, grade, repeats)]

    def _grade(self, block: Node) -> _Grade:
        is_full = self._anatomy.weights_in(block) > 3 or self._anatomy.has_norm(block)
        return _Grade.BLOCKS if is_full else _Grade.PLAIN_BLOCKS

    def _without_stages(self, members: list[Node]) -> list[Node]:
        """Replace each stage by its blocks. Stages differ in size; the blocks of a list do not."""
        if self._alike(members):
            are_lists = all(_is_list(m) and len(m.children) > 1 for m in members)
            if not (are_lists and self._alike(members[0].children)):
                return members
        inner = [self._blocks_of_stage(member) for member in members]
        if 2 * sum(map(bool, inner)) < len(members):
            return members
        return [
            b for member, blocks in zip(members, inner, strict=True) for b in blocks or [member]
        ]

    def _blocks_of_stage(self, stage: Node) -> list[Node]:
        blocks = [
            block
            for stack in self._best_in(stage)
            if stack.grade > _Grade.LAYERS and (stack.repeats or len(stack.blocks) == 1)
            for block in stack.blocks
        ]
        weights_in = self._anatomy.weights_in
        return blocks if 2 * sum(map(weights_in, blocks)) > weights_in(stage) else []

    def _alike(self, nodes: list[Node]) -> bool:
        slots, adapters = self._anatomy.inventory.slots, self._anatomy.adapters
        shapes = {
            tuple(slots[slot].parameter.shape for slot in node.span if slot not in adapters)
            for node in nodes
        }
        return len(shapes) == 1


def _is_list(node: Node) -> bool:
    return all(child.name.isdigit() for child in node.children)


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
