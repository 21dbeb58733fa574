"""Under layer decay, `NAME^3` is the layer of NAME that has three above it."""

import re
from collections.abc import Iterable

_DEPTH = re.compile(r"\^(\d+)(?=$|[+#])")


def by_depth(names: Iterable[str]) -> dict[str, dict[int, str]]:
    """For each name that comes in layers, the full name of each layer, from the top down."""
    layers: dict[str, dict[int, str]] = {}
    found = [(match, name) for name in names if (match := _DEPTH.search(name))]
    for match, name in sorted(found, key=lambda pair: int(pair[0][1])):
        layers.setdefault(_DEPTH.sub("", name, count=1), {})[int(match[1])] = name
    return layers


def without_depth(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _DEPTH.search(name)]
