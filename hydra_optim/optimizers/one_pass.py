"""Steps an optimizer with our kernels. Its state keeps the layout that its own class gives it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.kernels import foreach
from hydra_optim.kernels.rounding import HALF
from hydra_optim.kernels.tensors import local, shard_offset
from hydra_optim.optimizers.batches import Batch, gather
from hydra_optim.optimizers.groups import Closure, Group, evaluate, names_in
from hydra_optim.optimizers.state.blanks import is_template_step
from hydra_optim.optimizers.state.format import ROUNDING_STEP
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.planning.traits import traits_of

Update = Callable[[Any, list[Batch], StepInputs], None]

_SGD = ("momentum", "dampening", "nesterov", "maximize")
_APEX = ("betas", "eps", "bias_correction", "grad_averaging")


def step(
    optimizer: Optimizer, closure: Closure | None = None, inputs: StepInputs | None = None
) -> Any:
    kernel = traits_of(optimizer).kernel
    assert kernel is not None
    update, shared = _UPDATES[kernel]
    return run(update, optimizer, closure, inputs, shared)


def run(
    update: Update,
    optimizer: Optimizer,
    closure: Closure | None,
    inputs: StepInputs | None,
    shared: Sequence[str] | None = None,
) -> Any:
    loss = evaluate(closure)
    if rounds_stochastically(optimizer) and not is_template_step(optimizer):
        vars(optimizer)[ROUNDING_STEP] += 1
    with torch.no_grad():
        if batches := gather(optimizer, shared, takes_sparse=update is _sgd):
            update(optimizer, batches, inputs or StepInputs())
            for batch in batches:
                batch.write_back()
    return loss


def rounds_stochastically(optimizer: Optimizer) -> bool:
    """Then it counts its steps in `rounding_step`, which chooses the random bits."""
    return ROUNDING_STEP in vars(optimizer)


def _adam(optimizer: Optimizer, batches: list[Batch], inputs: StepInputs) -> None:
    adamw = isinstance(optimizer, torch.optim.AdamW)
    for batch in batches:
        group = batch.group
        kernels.adam_(
            batch.params,
            batch.grads,
            _moments(batch, "exp_avg"),
            _moments(batch, "exp_avg_sq"),
            batch.count_step(inputs.found_inf),
            **_numbers(batch, "betas", "eps", "maximize"),
            decoupled=group.get("decoupled_weight_decay", adamw),
            max_exp_avg_sqs=_moments(batch, "max_exp_avg_sq") if group["amsgrad"] else (),
            extras=_extras(batch, inputs),
        )


def _sgd(optimizer: Optimizer, batches: list[Batch], inputs: StepInputs) -> None:
    for batch in batches:
        group, buffers, steps = batch.group, [], None
        if group["momentum"]:
            started = [state.get("momentum_buffer") is not None for state in batch.states]
            steps = None if all(started) else torch.tensor(started) + 1.0
            buffers = _moments(batch, "momentum_buffer")
        else:
            for owner in batch.owners:  # torch keeps no entry for these
                if not optimizer.state[owner]:
                    del optimizer.state[owner]
        kernels.sgd_(
            batch.params,
            batch.grads,
            buffers,
            steps,
            **_numbers(batch, *_SGD),
            extras=_extras(batch, inputs),
        )


def _apex_lamb(optimizer: Any, batches: list[Batch], inputs: StepInputs) -> None:
    settings = optimizer.settings
    inputs = with_norm_limit(inputs, batches, settings["max_grad_norm"])
    for batch in batches:
        steps = batch.count_step(inputs.found_inf)
        _lamb(batch, steps, inputs, settings["adam_w_mode"], settings["use_nvlamb"])


def _timm_lamb(optimizer: Optimizer, batches: list[Batch], inputs: StepInputs) -> None:
    inputs = with_norm_limit(inputs, batches, optimizer.defaults["max_grad_norm"])
    for group in optimizer.param_groups:
        group["step"] = torch.as_tensor(group.get("step", 0.0)) + 1
    for batch in batches:
        steps = batch.group["step"].float().expand(len(batch.params)).contiguous()
        _lamb(batch, steps, inputs, adam_w_mode=True, use_nvlamb=batch.group["always_adapt"])


def _lamb(
    batch: Batch, steps: Tensor, inputs: StepInputs, adam_w_mode: bool, use_nvlamb: bool
) -> None:
    kernels.lamb_(
        batch.params,
        batch.grads,
        _moments(batch, "exp_avg"),
        # Its second pass reads this back, so however it rounds, it must not underflow.
        batch.moments("exp_avg_sq", kernels.moment_dtype(batch.params[0].dtype)),
        steps,
        **_numbers(batch, *_APEX),
        adam_w_mode=adam_w_mode,
        use_nvlamb=use_nvlamb,
        whole=batch.whole,
        extras=_extras(batch, inputs),
    )


def with_norm_limit(inputs: StepInputs, batches: list[Batch], limit: float | None) -> StepInputs:
    """LAMB clips its own gradients together, after the container has clipped all."""
    if limit is None:
        return inputs
    grads: list[Any] = [param.grad for batch in batches for param in batch.owners]
    excess = foreach.total_norm(grads, 2) / limit
    scale = excess.clamp_(min=1 if inputs.grad_scale is None else inputs.grad_scale.to(excess))
    return dataclasses.replace(inputs, grad_scale=scale.float())


def _apex_novograd(optimizer: Any, batches: list[Batch], inputs: StepInputs) -> None:
    for batch in batches:
        max_norm = batch.group["norm_type"] == 0  # as apex writes it
        kernels.novograd_(
            batch.params,
            batch.grads,
            _moments(batch, "exp_avg"),
            batch.scalars("exp_avg_norm"),
            batch.count_step(inputs.found_inf),
            **_numbers(batch, *_APEX, "init_zero"),
            reg_inside_moment=optimizer.settings["reg_inside_moment"],
            max_norm=max_norm,
            whole=functools.partial(batch.whole, norm_type=math.inf if max_norm else 2),
            extras=_extras(batch, inputs),
        )


def _timm_novograd(_: Optimizer, batches: list[Batch], inputs: StepInputs) -> None:
    """It keeps the norm's square, and starts that again whenever it is 0."""
    for batch in batches:
        squares = batch.scalars("exp_avg_sq")
        norms = squares.sqrt()
        kernels.novograd_(
            batch.params,
            batch.grads,
            _moments(batch, "exp_avg"),
            norms,
            1.0 + (squares != 0),
            **_numbers(batch, "betas", "eps", "grad_averaging"),
            bias_correction=False,
            reg_inside_moment=True,
            init_zero=False,
            extras=_extras(batch, inputs),
        )
        squares.copy_(norms.square_())
        for state in batch.states:
            state["step"] = state.get("step", 0) + 1


# With each, all that it reads of a group but the lr and weight decay, which may differ in a batch.
_UPDATES: dict[str, tuple[Update, Sequence[str]]] = {
    "adam": (_adam, ("betas", "eps", "maximize", "amsgrad", "decoupled_weight_decay")),
    "sgd": (_sgd, _SGD),
    "apex_lamb": (_apex_lamb, _APEX),
    "apex_novograd": (_apex_novograd, (*_APEX, "init_zero", "norm_type")),
    "timm_lamb": (_timm_lamb, (*_APEX, "always_adapt", "step")),
    "timm_novograd": (_timm_novograd, _APEX),
}


def _moments(batch: Batch, key: str) -> list[Tensor]:
    dtype = batch.params[0].dtype
    stochastic = rounds_stochastically(batch.optimizer)
    return batch.moments(key, kernels.moment_dtype(dtype) if stochastic else dtype)


def _numbers(batch: Batch, *keys: str) -> dict[str, Any]:
    """The lr, the weight decay and these settings. torch allows tensors for betas."""
    group = batch.group
    found = {key: group[key] for key in keys} | {k: batch.each(k) for k in ("lr", "weight_decay")}
    return found | ({"betas": tuple(map(float, group["betas"]))} if "betas" in keys else {})


def _extras(batch: Batch, inputs: StepInputs) -> kernels.Extras:
    slow: list[Tensor] = []
    averages: list[Tensor] = []
    # The average comes after the sync, so it can be taken here only if that is.
    if batch.params is batch.owners or all(map(_is_local_part, batch.params, batch.owners)):
        slow = _take(inputs.slow, batch.owners)
        if inputs.slow.keys().isdisjoint(batch.owners):
            averages = _take(inputs.averages, batch.owners)
    rounding = None
    if rounds_stochastically(batch.optimizer) and batch.params[0].dtype in HALF:
        count = vars(batch.optimizer)[ROUNDING_STEP]
        rounding = rounding_for(batch.owners, batch.groups, count)
    return kernels.Extras(
        divisor=inputs.grad_scale,
        skip=inputs.found_inf,
        slow=slow,
        alpha=inputs.alpha,
        averages=averages,
        average_weight=inputs.average_weight,
        rounding=rounding,
    )


def rounding_for(weights: list[Tensor], groups: list[Group], step: int) -> kernels.Rounding:
    names = {key: name for group in groups for key, name in names_in(group).items()}
    keys = [kernels.name_key(names[id(weight)]) for weight in weights]
    return kernels.Rounding(keys, step, list(map(shard_offset, weights)))


def _take(copies: dict[Tensor, Tensor], owners: list[Tensor]) -> list[Tensor]:
    if copies and all(owner in copies for owner in owners):
        return [local(copies.pop(owner)) for owner in owners]
    return []


def _is_local_part(param: Tensor, owner: Tensor) -> bool:
    return param is local(owner)
