"""Seeing through our container, and the wrappers of timm, Lightning, accelerate and DeepSpeed."""

from collections.abc import Iterator
from typing import TypeGuard

from torch.optim import Optimizer

from hydra_optim.selection.model.class_names import lineage


def layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """`optimizer` and all that it wraps, outermost first."""
    yield optimizer
    for inner in _inside(optimizer):
        yield from layers(inner)


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the updating."""
    return [layer for layer in layers(optimizer) if not _inside(layer)]


def _inside(optimizer: Optimizer) -> list[Optimizer]:
    attributes = vars(optimizer)
    for key in ("_parts", "optimizers"):
        if isinstance(parts := attributes.get(key), dict):
            return list(parts.values())
    found = (attributes.get(key) for key in ("optimizer", "_optimizer", "_base_optimizer"))
    return [inner for inner in found if is_optimizer(inner)][:1]


def is_optimizer(value: object) -> TypeGuard[Optimizer]:
    """DeepSpeed's wrappers act as one without being one."""
    return isinstance(value, Optimizer) or ("deepspeed", "DeepSpeedOptimizer") in lineage(
        type(value)
    )
