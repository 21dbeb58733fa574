"""What the count of layers had to assume, with the line of config that would settle it."""

from itertools import pairwise

from hydra_optim.config.errors import some
from hydra_optim.selection.depth.blocks import Stack
from hydra_optim.selection.depth.layers_above import Depths
from hydra_optim.selection.flow.graph import mask_of
from hydra_optim.selection.flow.running_order import in_running_order
from hydra_optim.selection.flow.values import UPSAMPLED
from hydra_optim.selection.model.inventory import Node, is_trainable, slots_of
from hydra_optim.selection.model.patterns import vocabulary, words
from hydra_optim.selection.roles.layer_kinds import Kind
from hydra_optim.selection.roles.structure import (
    CONTAINERS,
    Structure,
    library_model_around,
)

_DECODER = vocabulary("decoder decode neck fpn")


def order_warning(structure: Structure, depths: Depths, selected: set[int], key: str) -> str | None:
    """The first assumption that was made about the order of layers. `key` is the rule's key."""
    stacks = [
        stack
        for stack in depths.stacks
        if any(not selected.isdisjoint(block.span) for block in stack.blocks)
    ]
    return _open_order(structure, depths, stacks, key) or _trunk_after_tower(
        structure, depths, stacks, key
    )


def _open_order(structure: Structure, depths: Depths, stacks: list[Stack], key: str) -> str | None:
    own = [stack for stack in stacks if not library_model_around(stack.holder)]
    own = [stack for stack in own if not _is_idle(structure, stack)]
    for one, other in pairwise(own):
        first, second = one.blocks[-1], other.blocks[0]
        chain = depths.chain_of(first)
        if chain is not depths.chain_of(second) or structure.flow.shows_order(first, second):
            continue
        if _starts_anew(structure, first, second) and _starts_anew(structure, second, first):
            continue
        around = next(node for node in first.upwards() if node.holds(second))
        together = (stack for stack in own if depths.chain_of(stack.blocks[0]) is chain)
        holders = {node for stack in together for block in stack.blocks for node in block.upwards()}
        parts = [part for part in in_running_order(around) if part in holders]
        paths = [part.prefix[:-1] for part in parts]
        in_series = structure.flow.reaching(parts[-1].span).layers & mask_of(parts[0].span)
        source = "run of the example" if structure.flow.is_recorded else "forward that can be read"
        return (
            f"{key}.layer_decay: no {source} shows how {some(paths)} connect, so "
            f"{'they are counted in series' if in_series else 'each is counted from its own end'}. "
            f"State it: '+{key}.stacks=[{','.join(paths)}]' for one after another, or "
            f"'+{key}.stacks=[[{','.join(paths)}]]' for side by side."
        )
    return None


def _is_idle(structure: Structure, stack: Stack) -> bool:
    """Whether it neither trains nor runs, as a target network that the example leaves out."""
    slots, flow = slots_of(stack.blocks), structure.flow
    if not flow.is_recorded or not slots.isdisjoint(flow.before):
        return False
    return not any(is_trainable(structure.inventory.slots[slot]) for slot in slots)


def _starts_anew(structure: Structure, block: Node, other: Node) -> bool:
    """Whether it lies in a model of its own, as a student does beside a teacher."""
    apart = [node for node in block.upwards() if not node.holds(other)][-1]
    starts = structure.slots(Kind.PIXEL_INPUT, Kind.LOOKUP)
    return not starts.isdisjoint(apart.span)


def _trunk_after_tower(
    structure: Structure, depths: Depths, stacks: list[Stack], key: str
) -> str | None:
    """Warn of blocks after a tower that may be pretrained too, since they look like no decoder."""
    for stack in stacks:
        last = stack.blocks[-1]
        if last not in depths.undecayed or not (stack.repeats and stack.has_full_blocks):
            continue
        past = structure.flow.reaching(last.span)
        if past.marks & UPSAMPLED or words(last.prefix) & _DECODER:
            continue
        fed_by = [chain for chain in depths.chains if chain.holder and chain.steps]
        towers = [c for c in fed_by if c.holder and mask_of(c.holder.span) & past.layers]
        if any(chain.is_stated for chain in towers):
            continue
        names = sorted(chain.holder.prefix[:-1] for chain in towers if chain.holder)
        paths, below = _paths(stack), names[0] if len(names) == 1 else f"[{','.join(names)}]"
        return (
            f"{key}.layer_decay: {some(paths)} follows {some(names)}, so it is taken as new and "
            f"trains at the full lr. To count them as one chain, add "
            f"'+{key}.stacks=[{below},{','.join(paths)}]'; to confirm, '+{key}.stacks=[{below}]'."
        )
    return None


def _paths(stack: Stack) -> list[str]:
    if isinstance(stack.holder.module, CONTAINERS) and stack.holder.parent:
        return [stack.holder.prefix[:-1]]
    holders = {node for block in stack.blocks for node in block.upwards()}
    parts = [child for child in stack.holder.children if child in holders] or [stack.holder]
    return [part.prefix[:-1] for part in parts]
