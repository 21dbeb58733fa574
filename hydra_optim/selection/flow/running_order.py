"""The order in which a module's children run, read from its `forward` without running it.

Authors declare layers in any order, and tracing a model would need its inputs.
"""

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import nn

from hydra_optim.selection.model.inventory import Node


def in_running_order(node: Node) -> list[Node]:
    """The children by first use. One that `forward` never names stays behind its predecessor."""
    cls: type = type(node.module)
    uses = _first_uses(cls, forward_of_class(cls))
    places, place = {}, -1
    for child in node.children:
        places[child] = place = uses.get(child.name, place)
    return sorted(node.children, key=places.__getitem__)


def forward_of_class(cls: type) -> Any:
    """The class's `forward`, found without `getattr`, which fails for a scripted module."""
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


@lru_cache(maxsize=4096)
def _first_uses(cls: type, forward: object) -> dict[str, int]:
    """The attributes that `forward` uses, and the methods that it calls in turn.

    `forward` is part of the cache's key, since a notebook may give the class a new one.
    """
    order: dict[str, int] = {}

    def follow(name: str) -> None:
        if name in order:
            return
        order[name] = len(order)
        method = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(method) and method is not vars(nn.Module).get(name):
            for used in _attributes_used(inspect.unwrap(method)):
                follow(used)

    follow("forward")
    return order


def _attributes_used(function: Callable[..., object]) -> list[str]:
    """In `self.norm(self.blocks(x))`, norm is looked up first, but its call comes last."""
    if not inspect.isfunction(function):
        return []
    when: list[tuple[int, str]] = []
    calls: dict[object, int] = {}  # where in the source a call starts -> when it is made
    for step in reversed(list(dis.get_instructions(function))):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname.startswith("CALL"):
            calls[start] = step.offset
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            when.append((calls.get(start, step.offset), step.argval))
    return [name for _, name in sorted(when)]
