"""Short ways to name many parameters, for plans and messages."""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

from hydra_optim.selection.inventory import Inventory, Node

T = TypeVar("T", bound=Hashable)

_NUMBER = re.compile(r"\d+([a-z](?![a-z]))?")  # `inception4a` is numbered too
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def paths_of(inventory: Inventory, slots: set[int]) -> list[str]:
    """The widest modules that these slots fill, and the names of the other slots."""
    return [path for path, _ in _widest(inventory, inventory.root, dict.fromkeys(slots, True))]


def outline_of_role(inventory: Inventory, slots: set[int]) -> list[str]:
    """As `paths_of`, with `blocks.*.norm` for a path that recurs in a list."""
    alike: dict[str, list[str]] = {}
    for path in paths_of(inventory, slots):
        alike.setdefault(_INDEX.sub("*", path), []).append(path)
    # A star must not claim the members that the role left out.
    partial = {
        pattern
        for slot, name in enumerate(inventory.names)
        if slot not in slots
        for pattern in _at_and_above(_INDEX.sub("*", name))
    }
    outline = []
    for pattern, paths in alike.items():
        if len(paths) == 1 or (pattern in partial and len(paths) == 2):
            outline += paths
        else:
            outline.append(f"{paths[0]} … {paths[-1]}" if pattern in partial else pattern)
    return outline


def outline_of_depths(inventory: Inventory, depths: Mapping[int, int]) -> dict[str, list[str]]:
    """The modules at each depth, or range of depths, from the input up."""
    alike: dict[str, list[tuple[str, int]]] = {}
    for path, depth in _widest(inventory, inventory.root, depths):
        alike.setdefault(_NUMBER.sub("", path), []).append((path, depth))
    rows: dict[tuple[int, int], list[str]] = {}
    for members in alike.values():
        members.sort(key=lambda member: -member[1])
        if len(members) > 2:
            (first, deepest), (last, highest) = members[0], members[-1]
            rows.setdefault((deepest, highest), []).append(f"{first} … {_tail(last, first)}")
        else:
            for path, depth in members:
                rows.setdefault((depth, depth), []).append(path)
    return {
        f"{deepest}–{highest}" if deepest != highest else str(deepest): rows[deepest, highest]
        for deepest, highest in sorted(rows, reverse=True)
    }


def _widest(inventory: Inventory, node: Node, values: Mapping[int, T]) -> Iterator[tuple[str, T]]:
    found = set(map(values.get, node.span))
    if node.parent and len(found) == 1:
        if node.span.start in values:
            yield node.prefix[:-1], values[node.span.start]
    elif found != {None}:
        yield from ((inventory.names[slot], values[slot]) for slot in node.own if slot in values)
        for child in node.children:
            yield from _widest(inventory, child, values)


def _at_and_above(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _tail(path: str, after: str) -> str:
    """`path` from the segment before the first one in which it differs."""
    ours, theirs = path.split("."), after.split(".")
    differs = next(i for i, pair in enumerate(zip(ours, theirs, strict=True)) if len(set(pair)) > 1)
    return ".".join(ours[max(differs - ours[differs].isdigit(), 0) :])
