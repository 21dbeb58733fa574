"""Parameter groups and state entries: the keys that we add to them, and ways to read them."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.kernels.tensors import is_sharded, local, shard_offset
from hydra_optim.planning.optimizer_wrappers import ATTACHMENT

Group = dict[str, Any]
Entry = dict[str, Any]
"""One parameter's state."""
StateDict = dict[str, Any]
Notes = dict[str, Any]
"""Plain data that a checkpoint keeps as text, beside the parameters' state."""
Closure = Callable[[], Any]

SCHEDULED_STEP = "scheduled_step"
AVERAGE_DECAY = "average_decay"
"""The key under which the scheduler writes `weight_average.decay`, if that is a curve."""
SLOW_WEIGHT, AVERAGE, MASTER = "lookahead_slow", "weight_average", "master_weight"
COUNTER_OF = {SLOW_WEIGHT: "lookahead_step", AVERAGE: "average_step", MASTER: "master_step"}
"""Each copy of the weights in a parameter's state, and the group's key that counts its steps."""
USE_MUON = "use_muon"
"""A key in the state of timm's Muon. It is false for a tensor that its own AdamW steps."""
STATISTICS, RECENT_NORMS, SKIPS = "averaged_statistics", "recent_norms", "skips"
"""The keys of the stages' notes."""
MOMENT_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum")
"""What torch's classes call their state that has the parameter's shape."""


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def followed_by(closure: Closure, action: Callable[[], None]) -> Closure:
    """A closure that also runs `action`, for a class that calls the closure itself."""

    def both() -> Any:
        loss = closure()
        with torch.no_grad():
            action()
        return loss

    return both


def names_in(group: Group) -> dict[int, str]:
    """Each tensor's name, by its id. In a group that was made by hand, that is its position."""
    names, tensors = group.get("param_names", ()), group["params"]
    names = names if len(names) == len(tensors) else map(str, range(len(tensors)))
    return dict(zip(map(id, tensors), names, strict=True))


def names_of(optimizer: Optimizer) -> dict[Tensor, str]:
    names = {key: name for group in optimizer.param_groups for key, name in names_in(group).items()}
    return {weight: names[id(weight)] for weight in parameters(optimizer)}


def random_bits_for(weights: list[Tensor], groups: list[Group], step: int) -> kernels.Rounding:
    """The random bits for these weights, which go by their names and so agree on every rank."""
    names: dict[int, str] = {}
    for group in groups:
        names |= names_in(group)
    keys = list(map(kernels.name_key, map(names.__getitem__, map(id, weights))))
    offsets = list(map(shard_offset, weights)) if is_sharded(weights[0]) else ()
    return kernels.Rounding(keys, step, offsets)


def list_params(group: Group) -> None:
    """Turn a new group's `params` into a list, so that they can be read twice."""
    given = group["params"]
    if not isinstance(given, set):  # torch refuses sets, for their unstable order
        group["params"] = [given] if isinstance(given, Tensor) else list(given)


def tensors_in(groups: Iterable[Group]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return tensors_in(optimizer.param_groups)


def gradients_in(groups: Iterable[Group]) -> list[Tensor]:
    found = [parameter.grad for parameter in tensors_in(groups)]
    return [gradient for gradient in found if gradient is not None]


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return gradients_in(optimizer.param_groups)


def frozen_groups(optimizer: Optimizer) -> list[Group]:
    """The groups that a timed freeze holds now. The scheduler marks them."""
    return [group for group in optimizer.param_groups if group.get("frozen")]


def drop_frozen_gradients(optimizer: Optimizer) -> None:
    """Drop the gradients of frozen groups. With only an lr of 0, their moments would move."""
    for parameter in tensors_in(frozen_groups(optimizer)):
        parameter.grad = None


@contextlib.contextmanager
def held_still(groups: list[Group]) -> Iterator[None]:
    """Undo what a step writes into these groups. Some classes count steps there, in place."""
    counts = [{"step": copy.deepcopy(group["step"])} if "step" in group else {} for group in groups]
    before = [group | count for group, count in zip(groups, counts, strict=True)]
    try:
        yield
    finally:
        for group, values in zip(groups, before, strict=True):
            if "step" in group:
                group["step"] = group["step"] * 0
            group.update(values)


def is_template_step(optimizer: Optimizer) -> bool:
    """Whether `torch.distributed.checkpoint` takes this step, to learn which keys the state has.

    We call that a *template step*. It has no state, zero gradients, and an lr of 0.
    """
    groups = optimizer.param_groups
    if any(isinstance(lr := group.get("lr"), float) and lr for group in groups) or optimizer.state:
        return False
    # A warm-up can start so too, but a training loop has autograd on.
    if torch.is_grad_enabled() and any("initial_lr" in group for group in groups):
        return False
    grads = [p.grad for p in parameters(optimizer) if p.requires_grad or p.grad is not None]
    return all(group.get("lr") == 0 for group in groups) and all(
        grad is not None and not grad.is_sparse and not local(grad).any() for grad in grads
    )


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The attributes that a copy needs. torch copies only three, too few for many classes.

    Hooks and patched methods belong to the original, and stay behind.
    """
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not (name.endswith("_hooks") or name == ATTACHMENT)
        and not hasattr(getattr(type(optimizer), name, None), "__get__")
    }
