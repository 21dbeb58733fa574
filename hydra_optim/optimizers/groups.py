"""Reading parameter groups, and holding them still."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]
Closure = Callable[[], Any]


def evaluate(closure: Closure | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def names_in(group: Group) -> dict[int, str]:
    """By the tensor's id. A group that was made by hand has only their positions."""
    names, tensors = group.get("param_names", ()), group["params"]
    names = names if len(names) == len(tensors) else map(str, range(len(tensors)))
    return dict(zip(map(id, tensors), names, strict=True))


def parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def gradients(optimizer: Optimizer) -> list[Tensor]:
    found = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return [gradient for gradient in found if gradient is not None]


def frozen_groups(optimizer: Optimizer) -> list[Group]:
    """Those that the scheduler has marked, for a timed freeze."""
    return [group for group in optimizer.param_groups if group.get("frozen")]


def drop_frozen_gradients(optimizer: Optimizer) -> None:
    """At lr 0 alone, a frozen group's moments would still move."""
    for group in frozen_groups(optimizer):
        for parameter in group["params"]:
            parameter.grad = None


def snapshot(group: Group) -> Group:
    """For `rewind`. Some classes count steps in the group, in place, even with no gradients."""
    return group | ({"step": copy.deepcopy(group["step"])} if "step" in group else {})


def rewind(group: Group, before: Group) -> None:
    if "step" in group:
        group["step"] = group["step"] * 0
    group.update(before)


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What a copy needs: torch keeps three attributes, which leaves many classes unable to step.

    Hooks, caches and patched methods belong to the original, and stay behind.
    """
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not (name.endswith("_hooks") or name == "_attachment")
        and not hasattr(getattr(type(optimizer), name, None), "__get__")
    }
