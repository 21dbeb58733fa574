"""Seeing through our container, and through whatever trainers and users put around an optimizer."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.parsing import mistake

ATTACHMENT = "_attachment"
"""The attribute that holds all that we keep on an optimizer of the user's class."""

_OPTIMIZERS = "an optimizer or a list of optimizers"
_USUAL_NAMES = ("optimizer", "_optimizer", "_base_optimizer")
_OURS: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()


def register(optimizer: Optimizer) -> None:
    """Let a container or a part of ours be found from any wrapper that shows its groups."""
    private_api.check("timm_lookahead")
    private_api.check("lightning_optimizer")
    _OURS.pop(optimizer, None)  # the last to register counts as the outermost
    _OURS[optimizer] = None


def layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """`optimizer` and all that it wraps, outermost first."""
    yield optimizer
    for inner in _inside(optimizer):
        yield from layers(inner)


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the updating."""
    inside = _inside(optimizer)
    return [leaf for inner in inside for leaf in innermost(inner)] if inside else [optimizer]


def _inside(optimizer: Optimizer) -> list[Optimizer]:
    if inside := _by_name(optimizer):
        return inside
    return [] if ATTACHMENT in _attributes(optimizer) else _by_groups(optimizer)


def _by_name(optimizer: Optimizer) -> list[Optimizer]:
    attributes = _attributes(optimizer)
    for key in ("_parts", "optimizers"):
        if isinstance(parts := attributes.get(key), dict):
            return list(parts.values())
    found: Iterator[Any] = map(attributes.get, _USUAL_NAMES)
    # Not by class: DeepSpeed's wrappers, for some, act as an optimizer without being one.
    return [inner for inner in found if inner is not None and hasattr(inner, "param_groups")][:1]


def _by_groups(wrapper: Optimizer) -> list[Optimizer]:
    """Our optimizers whose groups the wrapper shows, as it must for a scheduler to work."""
    shown, found = set(map(id, wrapper.param_groups)), []
    newest_first = list(_OURS)[::-1]
    for ours in sorted(newest_first, key=lambda each: ATTACHMENT in vars(each)):  # containers first
        inner = list(_named_layers(ours))
        parts = (layer for layer in inner if not _by_name(layer))
        groups = {id(group) for part in parts for group in part.param_groups}
        if groups and groups <= shown and not any(layer is wrapper for layer in inner):
            found.append(ours)
            shown -= groups
    return found


def _named_layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    for inner in _by_name(optimizer):
        yield from _named_layers(inner)


def _attributes(optimizer: object) -> dict[str, Any]:
    return getattr(optimizer, "__dict__", {})


def optimizers_in(given: object, key: str, expected: str = _OPTIMIZERS) -> list[Optimizer]:
    """The optimizers in an argument, taken out of wrappers such as mmengine's."""
    found = wrapped_optimizers_in(given, key, expected)
    return [each if isinstance(each, Optimizer) else each.optimizer for each in found]


def wrapped_optimizers_in(given: Any, key: str, expected: str = _OPTIMIZERS) -> list[Any]:
    """The optimizers in an argument, each still in its wrapper."""
    if isinstance(wrappers := getattr(given, "optim_wrappers", None), Mapping):  # mmengine's
        given = list(wrappers.values())
    if isinstance(given, list | tuple):
        return [found for each in given for found in wrapped_optimizers_in(each, key, expected)]
    inner = getattr(given, "optimizer", None) if hasattr(given, "param_groups") else None
    if not (isinstance(given, Optimizer) or isinstance(inner, Optimizer)):
        raise mistake(key, given, f"expected {expected}.")
    return [given]
