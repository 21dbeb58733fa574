"""Short ways to name many parameters, for plans and messages."""

import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

_NUMBER = re.compile(r"\d+([a-z](?![a-z]))?")  # `inception4a` is numbered too
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def paths_of(names: Sequence[str], slots: Collection[int]) -> list[str]:
    """The widest modules that these slots fill, and the names of the other slots."""
    return [path for path, _ in _widest(names, dict.fromkeys(slots, True))]


def outline_of_role(names: Sequence[str], slots: Collection[int]) -> list[str]:
    """As `paths_of`, with `blocks.*.norm` for a path that recurs in a list."""
    alike: dict[str, list[str]] = {}
    for path in paths_of(names, slots):
        alike.setdefault(_INDEX.sub("*", path), []).append(path)
    # A star must not claim the members that the role left out.
    partial = {
        pattern
        for slot, name in enumerate(names)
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


def outline_of_depths(names: Sequence[str], depths: Mapping[int, int]) -> dict[str, list[str]]:
    """The modules at each depth, or range of depths, from the input up."""
    alike: dict[str, list[tuple[str, int]]] = {}
    for path, depth in _widest(names, depths):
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


def _widest(names: Sequence[str], values: Mapping[int, T]) -> list[tuple[str, T]]:
    """The shortest paths under which all slots have one value."""
    under: dict[str, set[T | None]] = {}
    for slot, name in enumerate(names):
        for path in _at_and_above(name):
            under.setdefault(path, set()).add(values.get(slot))
    found = {
        min((path for path in _at_and_above(names[slot]) if len(under[path]) == 1), key=len): value
        for slot, value in sorted(values.items())
    }
    return list(found.items())


def _at_and_above(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _tail(path: str, after: str) -> str:
    """`path` from the segment before the first one in which it differs."""
    ours, theirs = path.split("."), after.split(".")
    differs = next(i for i, pair in enumerate(zip(ours, theirs, strict=True)) if len(set(pair)) > 1)
    return ".".join(ours[max(differs - ours[differs].isdigit(), 0) :])
