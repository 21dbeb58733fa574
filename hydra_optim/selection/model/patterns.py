"""Matching names: globs, the words that a name is made of, and the names of classes."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_WILDCARD = re.compile(r"[*?\[]")


@lru_cache(maxsize=16384)
def words(name: str) -> frozenset[str]:
    """`LlamaRMSNorm` has llama, rms and norm; `ln_1` has ln."""
    return frozenset(word.lower() for word in _WORD.findall(name))


def vocabulary(text: str) -> frozenset[str]:
    return frozenset(text.split())


def glob_test(patterns: Iterable[str]) -> Callable[[str], object]:
    """A test of whether a name, or a module path above it, matches one of the globs."""
    literals, globs = set(), []
    for pattern in patterns:
        if _WILDCARD.search(pattern):
            globs += [fnmatch.translate(pattern), fnmatch.translate(pattern + ".*")]
        else:
            literals.add(pattern)
    matches = re.compile("|".join(globs) or "(?!)").match
    if not literals:
        return matches
    if len(literals) == 1 and not globs:
        return re.compile(re.escape(literals.pop()) + r"(\.|\Z)").match

    def test(name: str) -> object:
        # Looked up, not compiled: a model's hook may list thousands of names.
        path = name
        while path and path not in literals:
            path = path.rpartition(".")[0]
        return path or matches(name)

    return test


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answer: a model has thousands of modules, but few classes."""
    return lru_cache(maxsize=4096)(function)


@per_class
def lineage(cls: type) -> frozenset[tuple[str, str]]:
    """The top-level package and the name of a class and of each of its bases.

    Other packages' classes are recognised by these, since importing them all takes seconds.
    """
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
