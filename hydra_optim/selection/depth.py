"""How many layers lie above each parameter, for layer-wise lr decay."""

from collections import Counter
from collections.abc import Iterator

from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.anatomy import Anatomy, in_running_order
from hydra_optim.selection.hooks import nodes_with
from hydra_optim.selection.inventory import Inventory, Node
from hydra_optim.selection.patterns import vocabulary, words
from hydra_optim.selection.stacks import Stack

_FIRST = vocabulary("emb embed embeds embedding embeddings embedder stem patch")
_LAST = vocabulary("final last pooler logit")


def timm_depths(inventory: Inventory, key: str) -> dict[int, int]:
    """Layers above each slot of the modules that have a `group_matcher`, as timm counts them."""
    above: dict[int, int] = {}
    for node in nodes_with(inventory, "group_matcher"):
        if not node.span or node.span.start in above:
            continue
        from timm.models._manipulate import group_with_matcher

        names: dict[int, str] = {}  # timm sees only the first name of a tied tensor
        for slot in node.span:
            index = inventory.slots[slot].parameter.index
            names.setdefault(index, inventory.names[slot][len(node.prefix) :])
        try:
            matcher = getattr(node.module, "group_matcher")(coarse=False)  # noqa: B009
            layer_of = group_with_matcher(((n, n) for n in names.values()), matcher, reverse=True)
        except Exception as error:
            raise ConfigError(
                f"{key}: model.{node.prefix}group_matcher failed with {type(error).__name__}: "
                f"{error}. It must take coarse=False and give what timm's models give."
            ) from error
        top = max(layer_of.values())
        for slot in node.span:
            above[slot] = top - layer_of[names[inventory.slots[slot].parameter.index]]
    return above


def stack_depths(
    anatomy: Anatomy, stacks: list[Stack], embeddings: set[int], head: set[int]
) -> dict[int, int]:
    """Layers above each slot that belongs with a stack: embeddings, each block, then the rest."""
    inventory = anatomy.inventory
    stacks_under = Counter(node for stack in stacks for node in stack.home.upwards())
    above: dict[int, int] = {}
    for stack in stacks:
        # A stack's territory is the widest module that holds no other stack.
        alone = [node for node in stack.home.upwards() if stacks_under[node] == 1]
        if alone:
            above.update(_around_blocks(inventory, stack, alone[-1]))
    for stack in stacks:
        for number, block in enumerate(stack.blocks):
            above.update(dict.fromkeys(block.span, len(stack.blocks) - number))
    in_blocks = {slot for stack in stacks for block in stack.blocks for slot in block.span}
    above.update({slot: 0 for slot in head - in_blocks if slot in above})
    for slot in embeddings - in_blocks - head:
        if fed := _stack_fed_by(inventory.slots[slot].owner, stacks):
            above[slot] = len(fed.blocks) + 1
    return above


def _around_blocks(inventory: Inventory, stack: Stack, top: Node) -> Iterator[tuple[int, int]]:
    """Place what lies before, between and after the blocks by when it runs."""
    blocks = set(stack.blocks)
    spine = {node for block in blocks for node in block.upwards()}
    bottom = len(blocks) + 1
    passed = 0

    def walk(node: Node) -> Iterator[tuple[int, int]]:
        nonlocal passed
        if node in blocks:
            passed += 1
            return
        is_stage = node is not stack.home and stack.home.holds(node)
        entered_at = passed
        for slot in range(node.span.start, node.children[0].span.start):
            is_first = words(inventory.slots[slot].attribute) & _FIRST
            yield slot, bottom - passed - 1 if is_stage else bottom if is_first else 0
        for child in in_running_order(node):
            if child in spine:
                yield from walk(child)
                continue
            said = words(child.name)
            if is_stage and 0 < passed == entered_at:
                above = bottom - passed - 1  # a stage's downsampling goes with its first block
            elif is_stage or 0 < passed < len(blocks):
                above = bottom - passed
            elif said & _LAST:
                above = 0
            else:
                above = bottom if passed == 0 or said & _FIRST else 0
            yield from ((slot, above) for slot in child.span)

    return walk(top)


def _stack_fed_by(owner: Node, stacks: list[Stack]) -> Stack | None:
    """The stack nearest in the tree: of several, the next one, or the last if none follows."""
    for node in owner.upwards():
        near = [stack for stack in stacks if node.holds(stack.home)]
        if near:
            return next((s for s in near if s.blocks[0].span.start >= owner.span.stop), near[-1])
    return None
