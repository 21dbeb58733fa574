"""What a variable holds while a `forward` is read.

Modules, settings and tuples stand for themselves. What only a real run could know is `Data`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

# What can have happened on the way to a value, besides layers.
FROM_INPUT = 1
FROM_ELSEWHERE = 2  # it was handed in by code that we cannot see
UPSAMPLED = 4
PERHAPS_INPUT = 8  # the model drew it at random, or made it of plain numbers


@dataclass(frozen=True, slots=True)
class Data:
    """A value that is known only by what went into it. Each set of slots is a bit mask."""

    layers: int = 0
    gradient: int = 0
    """Those of `layers` that no `detach` has cut off."""
    unused: int = 0
    """Parameters that have yet to meet the input, as in `self.proj.T`."""
    marks: int = 0
    nearest: int = 0
    """The weights that lead here with no other in between."""

    def __or__(self, other: Data) -> Data:
        if other is UNKNOWN or other is self:
            return self
        if self is UNKNOWN:
            return other
        return Data(
            self.layers | other.layers,
            self.gradient | other.gradient,
            self.unused | other.unused,
            self.marks | other.marks,
            self.nearest | other.nearest,
        )


UNKNOWN = Data()


@dataclass(eq=False)
class Mutable:
    """A list or a dict. The model's own are copied, so that reading changes nothing."""

    items: Any
    forks: int
    """How many undecided branches were open when it was made."""
    is_exact: bool = True
    """False once it was changed in a branch that may not run, or at an unknown place."""

    def values(self) -> list[Any]:
        return list(self.items.values() if isinstance(self.items, dict) else self.items)


@dataclass(frozen=True)
class OneOf:
    """Modules or functions, of which a real run would choose one."""

    options: tuple[Any, ...]


@dataclass(frozen=True)
class Endless:
    """An iterable of unknown length. Its parts are zipped; a `range` among them counts on."""

    parts: tuple[Any, ...]
    is_zip: bool = True


@dataclass(eq=False)
class Scope:
    """The variables of one call. They are None on a path that has returned or raised."""

    variables: dict[str, Any] | None
    outer: Scope | dict[str, Any]
    instance: Any = None
    """The first argument, for `super()`."""
    last_variables: dict[str, Any] = field(default_factory=dict)
    returned: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Closure:
    """A function or lambda that was defined in the code being read."""

    tree: ast.FunctionDef | ast.Lambda
    scope: Scope


@dataclass(frozen=True)
class Bound:
    """A method with its object, or a `functools.partial`."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Super:
    cls: type
    instance: Any


def blend(values: Iterable[Any]) -> Data:
    """All that went into any of these values."""
    total = UNKNOWN
    for value in values:
        if type(value) is Data:
            total |= value
        elif type(value) is Mutable:
            total |= blend(value.values())
        elif type(value) is Endless:
            total |= blend(value.parts)
        elif type(value) is tuple:
            total |= blend(value)
    return total


def either(first: Any, second: Any) -> Any:
    """The value after two branches, of which we cannot tell which one runs."""
    if first is second or (is_constant(first) and is_constant(second) and first == second):
        return first
    if type(first) is tuple and type(second) is tuple and len(first) == len(second):
        return tuple(map(either, first, second))
    sides = (side.options if type(side) is OneOf else [side] for side in (first, second))
    runnable = {id(option): option for side in sides for option in side if can_run(option)}
    if runnable:
        return OneOf(tuple(runnable.values()))
    if first is None or second is None:  # `cache = [] if wanted else None`
        other = second if first is None else first
        if type(other) is Mutable:
            other.is_exact = False
            return other
    return blend((first, second))


def is_constant(value: Any) -> bool:
    """Whether operators on it are Python's own, and so safe to apply."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, str, range, slice)


def can_run(value: Any) -> bool:
    """Whether it is or holds something that may lead to a layer."""
    if type(value) is Mutable:
        return any(map(can_run, value.values()))
    if type(value) is tuple:
        return any(map(can_run, value))
    if type(value) is Bound:
        return can_run(value.function) or can_run(value.arguments)
    return isinstance(value, nn.Module | Closure | OneOf)
