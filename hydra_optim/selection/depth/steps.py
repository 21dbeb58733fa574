"""What counts as one layer of depth."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from hydra_optim.selection.depth.blocks import Stack
from hydra_optim.selection.flow.graph import mask_of
from hydra_optim.selection.model.inventory import Node
from hydra_optim.selection.roles.structure import (
    CONTAINERS,
    Structure,
    in_transformers_model,
    is_transformers_model,
)

_MOST_WEIGHTS_IN_A_STEM = 5  # a longer run of layers outside all blocks has depth of its own
_MOST_WEIGHTS_IN_A_UNIT = 4
_MOST_WEIGHTS_IN_AN_ODD_BLOCK = 12


def usable_stacks(structure: Structure, stacks: list[Stack]) -> list[Stack]:
    """The stacks that count for depth.

    In a tower with many stacks, only real lists count, and only if the flow reaches them. The
    others are the branches of a block.
    """
    return [
        stack
        for stack in stacks
        if not stack.is_one_of_many
        or (
            isinstance(stack.holder.module, CONTAINERS)
            and structure.weights_in(stack.blocks[0]) > 1
            and not structure.flow.unread.intersection(stack.holder.upwards())
        )
    ]


def find_steps(
    structure: Structure, stacks: list[Stack], whole: Collection[Node], head: set[int]
) -> list[Node]:
    """The blocks, and the layers of each long run between them. `whole` modules stay unopened."""
    blocks = [
        inner
        for stack in stacks
        for place, block in enumerate(stack.blocks)
        if not _is_a_model(structure, block, stack) and not any(n in whole for n in block.upwards())
        for inner in _opened(structure, block, stack.blocks[max(place - 1, 0) : place + 2])
    ]
    flow, steps = structure.flow, [*blocks, *whole]
    in_steps = mask_of(slot for step in steps for slot in step.span)
    holders = {node for step in steps for node in step.upwards()}
    runs: dict[int, list[Node]] = {}
    for unit in _units(structure, structure.inventory.root, holders, set(steps)):
        if not head.issuperset(unit.span) and any(slot in flow.before for slot in unit.span):
            runs.setdefault(flow.reaching(unit.span).layers & in_steps, []).append(unit)
    for behind, run in runs.items():
        layers = _on_long_paths(structure, run)
        if layers and (behind or not any(_is_stem(structure, layers, s) for s in stacks)):
            steps += layers
    return steps


def _is_stem(structure: Structure, layers: list[Node], stack: Stack) -> bool:
    """Whether these layers only embed the input for a longer stack, as in wav2vec."""
    if sum(structure.weights_in(layer) > 2 for layer in layers) > 1:
        return False  # these are blocks, whatever their list is called
    own = mask_of(slot for layer in layers for slot in layer.span)
    is_fed = structure.flow.reaching(stack.blocks[0].span).layers & own
    return bool(is_fed) and len(stack.blocks) >= len(layers)


def _opened(structure: Structure, block: Node, neighbours: list[Node]) -> list[Node]:
    """The blocks of a stage that stands among plain layers, as in YOLO; else the block itself."""
    is_uniform = any(other is not block and structure.alike([block, other]) for other in neighbours)
    if is_uniform or in_transformers_model(block):
        return [block]
    lists = block.outermost(lambda node: _lists_blocks_in_series(structure, node))
    return [member for node in lists for member in node.children] or [block]


def _lists_blocks_in_series(structure: Structure, node: Node) -> bool:
    members = node.children
    return (
        isinstance(node.module, CONTAINERS)
        and len(members) > 1
        and all(member.name.isdigit() and structure.weights_in(member) > 1 for member in members)
        and structure.alike(members[1:] if len(members) > 2 else members)  # the first may widen
        and structure.flow.shows_order(members[0], members[1])
        and bool(structure.flow.reaching(members[1].span).layers & mask_of(members[0].span))
    )


def _on_long_paths(structure: Structure, units: list[Node]) -> list[Node]:
    before = structure.flow.before
    weights = [s for unit in units for s in unit.span if s in structure.weights and s in before]
    levels: list[int] = []  # the weights that have 0, 1, 2... others in series before them
    long_paths = 0
    for slot in sorted(weights, key=lambda slot: before[slot].layers.bit_count()):
        past = before[slot].layers
        level = max((number + 1 for number, mask in enumerate(levels) if mask & past), default=0)
        if level == len(levels):
            levels.append(0)
        levels[level] |= 1 << slot
        if level >= _MOST_WEIGHTS_IN_A_STEM:
            long_paths |= past | 1 << slot
    return [unit for unit in units if mask_of(unit.span) & long_paths]


def _is_a_model(structure: Structure, block: Node, stack: Stack) -> bool:
    """Whether it is too large for a block, as the middle of `Sequential(down, body, up)` is."""
    size = structure.weights_in(block)
    return (
        size > _MOST_WEIGHTS_IN_AN_ODD_BLOCK
        and size < sum(map(structure.weights_in, stack.blocks)) < 2 * size
        and sum(type(other.module) is type(block.module) for other in stack.blocks) == 1
        and not structure.flow.unread.intersection((block, *block.upwards()))
        and not in_transformers_model(block)
    )


def _units(
    structure: Structure, node: Node, holders: set[Node], steps: set[Node]
) -> Iterator[Node]:
    """What lies outside all steps, in pieces: small modules, and those whose class repeats."""
    if node in steps or is_transformers_model(node):  # its config says what its layers are
        return
    classes = Counter(type(child.module) for child in node.children)
    for child in node.children:
        size, cls = structure.weights_in(child), type(child.module)
        is_small = size <= _MOST_WEIGHTS_IN_A_UNIT and not _lists_blocks_in_series(structure, child)
        is_one = is_small or (classes[cls] > 1 and cls not in CONTAINERS)
        if child in holders or (child.children and not is_one) or _is_woven(structure, child):
            yield from _units(structure, child, holders, steps)
        elif size:
            yield child


def _is_woven(structure: Structure, node: Node) -> bool:
    """Whether it is a list whose members take turns with other layers, as in `zip(convs, mlps)`."""
    if not isinstance(node.module, nn.ModuleList):
        return False
    flow = structure.flow
    own = mask_of(node.span) & flow.weights
    pasts = {slot: flow.before[slot].layers for slot in structure.weights & flow.before.keys()}
    after_a_part = mask_of(slot for slot, past in pasts.items() if past & own not in (0, own))
    after_all = (past for past in pasts.values() if past & own == own)
    return any(past & after_a_part & ~own for past in after_all)
