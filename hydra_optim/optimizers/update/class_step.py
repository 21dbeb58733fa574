"""A class's own step, with what torch's fused kernels take for granted.

We turn those kernels on. They walk raw memory, check no shapes, and do not tell autograd that they
wrote. So each step checks their inputs, and a group that they would get wrong goes unfused.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.kernels import foreach
from hydra_optim.kernels.layouts import by_kind, sharing_memory
from hydra_optim.kernels.tensors import is_sharded, laid_out
from hydra_optim.optimizers.groups import MOMENT_KEYS, Group, parameters
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.update.algorithms import Algorithm
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.planning.targets import signature_of
from hydra_optim.planning.traits import traits_of

_MOMENTUM = "momentum_buffer"


def torch_flags(
    factory: Callable[..., Any],
    arguments: Mapping[str, Any],
    groups: Iterable[Group],
    tensors: list[Tensor],
) -> dict[str, Any]:
    """The `fused` or `foreach` to build with, unless the config has made the choice."""
    settings, takes = [{**arguments, **group} for group in groups], signature_of(factory)[0]
    if any(key in each for each in settings for key in ("fused", "foreach")):
        return {}
    if len(set(map(is_sharded, tensors))) > 1:  # torch's multi-tensor code fails on a mixture
        return {"foreach": False} if "foreach" in takes else {}
    # The SGD kernel starts a whole group's momentum at once, and with dampening that shows.
    unsafe = any(each.get("differentiable") or each.get("dampening") for each in settings)
    kind = traits_of(factory).fused_flag
    if "fused" not in takes or unsafe or kind is None:
        return {}
    return {"fused": True} if foreach.can_fuse(tensors, kind) else {}


def class_takes_scale(optimizer: Optimizer) -> bool:
    """Whether its own step can divide the gradients as it reads them, and can skip."""
    is_torchs = traits_of(optimizer).kernel in ("adam", "sgd")
    return is_torchs and all(group.get("fused") for group in optimizer.param_groups)


def needs_checks(optimizer: Optimizer) -> bool:
    """Whether we must check its tensors. Any other class checks them for itself."""
    is_fused = any(group.get("fused") for group in optimizer.param_groups)
    return is_fused or traits_of(optimizer).sparse_gradients == "without decay"


def fit_to_class(batch: Batch, algorithm: Algorithm | None) -> list[Group]:
    """Check the batch, and lay it out for the kernel. Returns the groups that must go unfused."""
    optimizer = batch.optimizer
    if not batch.has_usual_grads:
        batch.check_grad_shapes()
        _refuse_decay_of_sparse(batch)
    is_fused = any(group.get("fused") for group in batch.groups)
    if algorithm:
        keys = algorithm.moment_keys(batch.group)
    else:
        entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
        keys = [key for key in MOMENT_KEYS if is_fused and any(key in each for each in entries)]
    unfused = _unfit_groups(batch) if is_fused else []
    dense = batch
    if batch.has_sparse_grads:  # their momentum is sparse too, and is left so
        dense = batch.select([row for row, g in enumerate(batch.given_grads) if not g.is_sparse])
    for key in keys if dense.weights else ():
        dense.fit_moments(key, batch.dtype)
    if is_fused:
        _prepare_fused(batch, unfused)
    return unfused


def _refuse_decay_of_sparse(batch: Batch) -> None:
    if traits_of(batch.optimizer).sparse_gradients != "without decay":
        return
    for weight, grad, index in batch.rows():
        if grad.is_sparse and (decay := batch.groups[index].get("weight_decay")):
            name = batch.name(weight)
            raise ConfigError(
                f"weight_decay={decay:g}: {type(batch.optimizer).__name__} cannot decay {name}, "
                f"whose gradient is sparse. Add the rule {{select: {{name: {name}}}, "
                "weight_decay: 0}, or build the embedding with sparse=False."
            )


def _unfit_groups(batch: Batch) -> list[Group]:
    kind = traits_of(batch.optimizer).fused_flag or "adam"
    # On a CPU the kernel takes one tensor after the other.
    racing = set() if batch.device.type == "cpu" else set(map(id, sharing_memory(batch.weights)))
    if batch.has_usual_grads and not racing and foreach.can_fuse(batch.weights[:1], kind):
        return []
    unfit = {
        index
        for weight, grad, index in batch.rows()
        if id(weight) in racing
        or not foreach.can_fuse([weight], kind)
        or (grad.layout, grad.dtype, grad.device) != (torch.strided, weight.dtype, weight.device)
        or grad.is_neg()
    }
    return [batch.groups[index] for index in sorted(unfit)]


def _prepare_fused(batch: Batch, unfused: list[Group]) -> None:
    if not batch.has_usual_grads:
        for weight, grad in zip(batch.weights, batch.given_grads, strict=True):
            if not grad.is_sparse and foreach.can_fuse([weight], "adam"):
                weight.grad = laid_out(grad, weight)
    group, state = batch.group, batch.optimizer.state
    if isinstance(batch.optimizer, torch.optim.SGD) and group["momentum"]:
        # The kernel wants momentum for all of a group or for none. Without dampening, zeros give
        # the first step's usual result.
        rows = [row for row, each in enumerate(batch.entries) if each.get(_MOMENTUM) is None]
        if rows and group["dampening"]:
            unfused += batch.groups
        for row in () if group["dampening"] else rows:
            if not batch.given_grads[row].is_sparse:
                batch.entries[row][_MOMENTUM] = torch.zeros_like(batch.weights[row])
    elif batch.device.type != "cpu":  # unfused, torch counts on the host
        for entry in filter(None, map(state.get, batch.weights)):
            if isinstance(step := entry.get("step"), Tensor) and step.is_cpu:
                entry["step"] = step.to(batch.device, torch.float32)


@contextlib.contextmanager
def around_class(
    optimizer: Optimizer,
    batches: Sequence[Batch],
    unfused: Sequence[Group],
    flags: Mapping[str, Any],
) -> Iterator[None]:
    """Set the groups' flags for one step, and then tell autograd what the kernels wrote."""
    changes = [(group, {"fused": None}) for group in unfused]
    for group in optimizer.param_groups if flags else ():
        changes.append((group, {key: flag for key, flag in flags.items() if key in group}))
    with changed(changes):
        yield
    for batch in batches:
        if any(group.get("fused") for group in batch.groups):
            torch.autograd.graph.increment_version(batch.weights)


@contextlib.contextmanager
def changed(changes: Sequence[tuple[dict[str, Any], Mapping[str, Any]]]) -> Iterator[None]:
    """Give some keys of these dicts other values for a while."""
    before = [(target, {key: target[key] for key in values}) for target, values in changes]
    for target, values in changes:
        target.update(values)
    try:
        yield
    finally:
        for target, values in before:
            target.update(values)


@contextlib.contextmanager
def scale_handed_over(optimizer: Optimizer, inputs: StepInputs) -> Iterator[None]:
    """Set `grad_scale` and `found_inf` as attributes, where torch's fused steps look for them."""
    vars(optimizer).update(grad_scale=inputs.grad_scale, found_inf=inputs.found_inf)
    try:
        yield
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


def can_hand_over(optimizer: Optimizer, scale: Tensor) -> bool:
    # Older kernels for MPS take the scale and ignore it.
    devices = {kind[0].device.type for kind in by_kind(parameters(optimizer))}
    on_its_device = devices <= {scale.device.type} <= {"cpu", "cuda"}
    return on_its_device and class_takes_scale(optimizer)
