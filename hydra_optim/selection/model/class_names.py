"""Recognising other packages' classes by name, since importing them all takes seconds."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answer: a model has thousands of modules, but few classes."""
    return lru_cache(maxsize=4096)(function)


@per_class
def lineage(cls: type) -> frozenset[tuple[str, str]]:
    """The top-level package and the name of a class and of each of its bases."""
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
