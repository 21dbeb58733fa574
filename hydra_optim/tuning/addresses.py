"""Places in a config of any kind: a DictConfig, a dict or a dataclass."""

import copy
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from omegaconf import Container, OmegaConf, read_write

from hydra_optim.config.parsing import child

Config = TypeVar("Config")
Address = tuple[Any, ...]
"""The keys that lead to a value. A rule's name may hold a dot, so dotted text would not do."""


def dotted(address: Address) -> str:
    return ".".join(map(str, address))


def dotted_items(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested mappings, under its dotted key. A list counts as one value."""
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from dotted_items(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def leaves(
    node: Any, address: Address = (), in_tuples: bool = False
) -> Iterator[tuple[Address, Any]]:
    """Every value as written: an app's own interpolations may not be resolvable here."""
    node = OmegaConf.to_container(node) if isinstance(node, Container) else _as_container(node)
    if isinstance(node, Mapping | list) or (in_tuples and isinstance(node, tuple)):
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from leaves(value, (*address, key), in_tuples)
    else:
        yield address, node


def read(cfg: Any, address: Address) -> Any:
    for depth, key in enumerate(address):
        cfg = child(_as_container(cfg), key, dotted(address[:depth]))
    return cfg


def is_declared_float(cfg: Any, address: Address) -> bool:
    """As in a dataclass with `gain: float = 1`."""
    section = read(cfg, address[:-1])
    fields = dataclasses.fields(section) if dataclasses.is_dataclass(section) else ()
    types = (str(field.type) for field in fields if field.name == address[-1])
    return any("float" in each and "str" not in each for each in types)


def changed(cfg: Config, values: Mapping[Address, float | str]) -> Config:
    """A copy of `cfg` with these values."""
    cfg = copy.deepcopy(cfg)
    for address, value in values.items():
        _set(cfg, address, value)
    return cfg


def _set(cfg: Any, address: Address, value: object) -> None:
    section, key = _as_container(read(cfg, address[:-1])), address[-1]
    if isinstance(section, Sequence) and not isinstance(section, MutableSequence):
        _set(cfg, address[:-1], (*section[:key], value, *section[key + 1 :]))
        return
    with read_write(section) if isinstance(section, Container) else nullcontext():
        section[key] = value


def excerpt(cfg: Any, addresses: list[Address]) -> dict[Any, Any]:
    """The part of `cfg` that holds these values. Hydra cannot merge into a list, so those stay."""
    values, kept = dict(leaves(cfg)), dict[Any, Any]()
    for address in addresses:
        section = kept
        for depth, key in enumerate(address, start=1):
            if depth == len(address):
                section[key] = values[address]
            elif isinstance(node := read(cfg, address[:depth]), Sequence):
                section[key] = list(node) if isinstance(node, tuple) else node
                break
            else:
                section = section.setdefault(key, {})
    return kept


def override(address: Address, value: float | str) -> str:
    """In Hydra's grammar, where a key with a dot or a space can stand only inside braces."""
    keys, text = [str(key) for key in address], str(value)
    while len(keys) > 1 and not all(re.fullmatch(r"[A-Za-z_][\w-]*|\d+", key) for key in keys):
        key = re.sub(r"([\\()\[\]{}:=,])", r"\\\1", keys.pop())
        text = f"{{{key}:{text}}}"
    return f"{'.'.join(keys)}={text}"


def _as_container(node: Any) -> Any:
    if isinstance(node, functools.partial):  # an optimizer may be given as one
        return node.keywords
    return vars(node) if dataclasses.is_dataclass(node) and not isinstance(node, type) else node
