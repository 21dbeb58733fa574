"""Makes state complete enough for `torch.distributed.checkpoint`, without changing training.

That loader fills only the keys that a fresh optimizer's state dict has, and insists on state for
every trainable parameter. To get the keys it takes a step with zero gradients, which would count as
a real one. So that step's state, and placeholders for parameters that have had no gradient yet, are
saved but listed as unstarted, and never used.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.config.errors import first_line, warn
from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.groups import MASTER, Entry
from hydra_optim.optimizers.update.algorithms import Algorithm, algorithm_of
from hydra_optim.optimizers.update.rounding import rounding_of, state_dtype
from hydra_optim.planning.traits import traits_of
from hydra_optim.planning.trial_steps import without_global_hooks


def has_started(optimizer: Optimizer, attachment: Attachment, weight: Tensor) -> bool:
    keys = optimizer.state.get(weight, {}).keys() - {MASTER}
    # A class that makes all its state up front, as Adagrad does, counts steps from the start.
    made_by_a_step = bool(keys - attachment.initial_keys) or "step" in keys
    return made_by_a_step and not attachment.only_template


def placeholders(
    optimizer: Optimizer, attachment: Attachment, unstarted: list[Tensor]
) -> dict[Tensor, Entry]:
    if not (unstarted and attachment.has_begun):
        return {}
    algorithm, traits = algorithm_of(optimizer), traits_of(optimizer)
    if attachment.only_template:
        entries = {weight: optimizer.state.get(weight, {}) for weight in unstarted}
    elif algorithm and algorithm.passes:
        entries = _from_record(optimizer, algorithm, unstarted)
    elif traits.needs_closure or traits.sparse_gradients == "only":
        return {}  # it cannot take that loader's step either
    else:
        entries = _from_a_twin(optimizer, attachment, unstarted)
    return {
        weight: {key: value * 0 if key == "step" else value for key, value in entry.items()}
        for weight, entry in entries.items()
        if entry
    }


def _from_record(
    optimizer: Optimizer, algorithm: Algorithm, wanted: list[Tensor]
) -> dict[Tensor, Entry]:
    group_of = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    rounding = rounding_of(optimizer)
    dtypes = {weight: state_dtype(weight.dtype, rounding) for weight in wanted}
    if algorithm.blank_entries:
        return algorithm.blank_entries(optimizer, dtypes)
    return {
        weight: copy.deepcopy(dict(algorithm.scalars))
        | {
            key: torch.zeros_like(weight, dtype=dtypes[weight])
            for key in algorithm.moment_keys(group_of[weight])
        }
        for weight in wanted
    }


def _from_a_twin(
    optimizer: Optimizer, attachment: Attachment, wanted: list[Tensor]
) -> dict[Tensor, Entry]:
    """Only a step shows which state an unknown class makes, so a copy of it takes one."""
    rounding = rounding_of(optimizer)
    doubles = {weight: _double(weight, state_dtype(weight.dtype, rounding)) for weight in wanted}
    own_entries = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
    state: defaultdict[Any, Any] = defaultdict(dict, copy.deepcopy(own_entries))
    for weight, double in doubles.items():
        entry = optimizer.state.get(weight, {})
        state[double] = copy.deepcopy({key: entry[key] for key in entry if key != MASTER})
    # The memo swaps in the doubles, and keeps all other weights and state from being copied.
    memo: dict[int, Any] = {id(optimizer.state): state, id(attachment): None}
    for group in optimizer.param_groups:
        memo[id(group["params"])] = [doubles[p] for p in group["params"] if p in doubles]
        memo |= {id(p): doubles.get(p, torch.empty(0)) for p in group["params"]}
    try:
        with torch.random.fork_rng(devices=[]), without_global_hooks():
            twin = copy.deepcopy(optimizer, memo)
            groups = (group for group in twin.param_groups if group["params"])
            twin.param_groups = [group | {"weight_decay": 0.0} for group in groups]
            getattr(twin, "train", lambda: None)()  # a schedule-free one is saved in eval mode
            twin.step()
    except Exception as error:  # an ordinary checkpoint needs no placeholders, and must not be lost
        warn(
            "This state dict is complete, but torch.distributed.checkpoint cannot load it. Some "
            f"parameters have had no gradient, and {type(optimizer).__name__} failed to make blank "
            f"state for them ({type(error).__name__}: {first_line(error)}). Save it with "
            "torch.save, or freeze the unused parameters."
        )
        return {}
    return {weight: twin.state[double] for weight, double in doubles.items()}


def _double(weight: Tensor, dtype: torch.dtype) -> Tensor:
    double = weight.detach().to(dtype, copy=True).requires_grad_()
    vars(double).update(vars(weight))
    with torch.enable_grad():
        double.grad = double * 0  # with a graph, which second-order optimizers differentiate
    return double
