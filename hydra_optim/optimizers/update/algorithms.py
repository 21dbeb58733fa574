"""One record for each algorithm that our kernels know. A class's traits name its record.

The state keeps the keys and the meaning that the class gives it, so either can take the next step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import kernels
from hydra_optim.kernels import Column, Extras, Formula, Pass, foreach
from hydra_optim.optimizers.groups import Entry, Group
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.update import chained, muon, torch_kernels
from hydra_optim.optimizers.update.batches import Batch
from hydra_optim.planning.traits import traits_of


@dataclass(frozen=True)
class Algorithm:
    passes: Callable[[Batch, Extras], None] | None
    """Takes one batch through our kernels. None if only the class can do the arithmetic."""
    options: tuple[str, ...] | None
    """The group options that `passes` reads, apart from the lr and the weight decay."""
    moments: Mapping[str, str | None] = field(default_factory=dict)
    """State of the weight's shape, each with the option that turns it on, if it needs one."""
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """The other state, with its value before the first step."""
    unsupported: tuple[str, ...] = ()
    """Options under which the class computes something else, and so takes its own step."""
    find_unknown: Callable[[Optimizer], str | None] | None = None
    """Finds an option that we do not know, for a class that is still gaining options."""
    blank_entries: Callable[[Any, dict[Tensor, torch.dtype]], dict[Tensor, Entry]] | None = None
    """Gives the state before the first step, if its keys differ from weight to weight."""
    by_matrix: bool = False
    """True for Muon, whose `passes` make their own state, and do not clip, skip or move copies."""
    over_all_batches: Callable[[Any, list[Batch], StepInputs], StepInputs] | None = None
    """What a step does once, before any pass. The class cannot then take only some batches."""
    on_torch: Callable[[Batch, Tensor | None, Tensor | None], None] | None = None
    """Takes an fp32 batch through torch's own kernels, given the divisor and whether to skip."""
    is_ours: bool = False
    """Whether the class is one of ours, and so has no step of its own."""
    counts_on_host: bool = False
    """Whether it counts steps on the host. Then it cannot skip one without waiting for the GPU."""
    takes_sparse: bool = False
    refuses_cast: bool = False
    """Whether the class refuses state of another dtype than the weight's. Then so do we."""

    def moment_keys(self, group: Group) -> list[str]:
        return [key for key, switch in self.moments.items() if switch is None or group.get(switch)]


def _adam(batch: Batch, extras: Extras) -> None:
    group = batch.group
    is_adamw = isinstance(batch.optimizer, torch.optim.AdamW)
    kernels.adam_(
        batch.params,
        batch.grads,
        batch.moments("exp_avg"),
        batch.moments("exp_avg_sq"),
        batch.count_step(extras.skip),
        **_numbers(batch, "betas", "eps", "maximize"),
        decoupled=group.get("decoupled_weight_decay", is_adamw),
        max_exp_avg_sqs=batch.moments("max_exp_avg_sq") if group["amsgrad"] else (),
        extras=extras,
    )


def _sgd(batch: Batch, extras: Extras) -> None:
    started = batch.started.get("momentum_buffer")
    kernels.sgd_(
        batch.params,
        batch.grads,
        batch.moments("momentum_buffer") if batch.group["momentum"] else (),
        None if started is None else torch.tensor(started) + 1.0,
        **_numbers(batch, *_SGD_OPTIONS),
        extras=extras,
    )


def _lion(batch: Batch, extras: Extras) -> None:
    beta1, beta2 = map(float, batch.group["betas"])
    sign = -1 if batch.group["maximize"] else 1
    columns = {Column.PARAM: batch.params, Column.GRAD: batch.grads}
    kernels.elementwise_(
        Pass.LION,
        {**columns, Column.MOMENT: batch.moments("exp_avg")},
        Formula(sign=sign, beta1=beta1, grad_weight=1 - beta1, beta2=beta2),
        **_numbers(batch),
        decoupled=True,
        extras=extras,
    )


def _apex_lamb(batch: Batch, extras: Extras) -> None:
    settings = vars(batch.optimizer)["settings"]
    steps = batch.count_step(extras.skip)
    _lamb(batch, extras, steps, settings["adam_w_mode"], settings["use_nvlamb"])


def _timm_lamb(batch: Batch, extras: Extras) -> None:
    steps = batch.group["step"].float().expand(len(batch.params)).contiguous()
    _lamb(batch, extras, steps, adam_w_mode=True, use_nvlamb=batch.group["always_adapt"])


def _lamb(batch: Batch, extras: Extras, steps: Tensor, adam_w_mode: bool, use_nvlamb: bool) -> None:
    kernels.lamb_(
        batch.params,
        batch.grads,
        batch.moments("exp_avg"),
        batch.moments("exp_avg_sq"),
        steps,
        **_numbers(batch, *_APEX_OPTIONS),
        adam_w_mode=adam_w_mode,
        use_nvlamb=use_nvlamb,
        whole=batch.whole,
        extras=extras,
    )


def _clip_as_apex(optimizer: Any, batches: list[Batch], inputs: StepInputs) -> StepInputs:
    return _with_norm_limit(inputs, batches, optimizer.settings["max_grad_norm"])


def _clip_and_count_as_timm(optimizer: Any, batches: list[Batch], inputs: StepInputs) -> StepInputs:
    for group in optimizer.param_groups:
        group["step"] = torch.as_tensor(group.get("step", 0.0)) + 1
    return _with_norm_limit(inputs, batches, optimizer.defaults["max_grad_norm"])


def _with_norm_limit(inputs: StepInputs, batches: list[Batch], limit: float | None) -> StepInputs:
    """LAMB clips its own gradients together, after the container has clipped all."""
    if limit is None:
        return inputs
    excess = foreach.total_norm([g for batch in batches for g in batch.given_grads], 2) / limit
    scale = excess.clamp_(min=1 if inputs.grad_scale is None else inputs.grad_scale.to(excess))
    return dataclasses.replace(inputs, grad_scale=scale.float())


def _apex_novograd(batch: Batch, extras: Extras) -> None:
    max_norm = batch.group["norm_type"] == 0  # as apex writes it
    kernels.novograd_(
        batch.params,
        batch.grads,
        batch.moments("exp_avg"),
        batch.scalars("exp_avg_norm"),
        batch.count_step(extras.skip),
        **_numbers(batch, *_APEX_OPTIONS, "init_zero"),
        reg_inside_moment=vars(batch.optimizer)["settings"]["reg_inside_moment"],
        max_norm=max_norm,
        whole=functools.partial(batch.whole, norm_type=math.inf if max_norm else 2),
        extras=extras,
    )


def _timm_novograd(batch: Batch, extras: Extras) -> None:
    """timm's class keeps the square of the norm, and starts it again whenever it is 0."""
    squares = batch.scalars("exp_avg_sq")
    norms = squares.sqrt()
    kernels.novograd_(
        batch.params,
        batch.grads,
        batch.moments("exp_avg"),
        norms,
        1.0 + (squares != 0),
        **_numbers(batch, "betas", "eps", "grad_averaging"),
        bias_correction=False,
        reg_inside_moment=True,
        init_zero=False,
        extras=extras,
    )
    squares.copy_(norms.square_())
    for entry in batch.entries:
        entry["step"] = entry.get("step", 0) + 1


def _numbers(batch: Batch, *keys: str) -> dict[str, Any]:
    """The lr, the weight decay and these settings. torch allows tensors for betas."""
    group = batch.group
    found = {key: group[key] for key in keys} | {k: batch.each(k) for k in ("lr", "weight_decay")}
    return found | ({"betas": tuple(map(float, group["betas"]))} if "betas" in keys else {})


_SGD_OPTIONS = ("momentum", "dampening", "nesterov", "maximize")
_APEX_OPTIONS = ("betas", "eps", "bias_correction", "grad_averaging")
_ONE_MOMENT: dict[str, str | None] = {"exp_avg": None}
_TWO_MOMENTS = _ONE_MOMENT | {"exp_avg_sq": None}
_ZERO = torch.zeros((), device="cpu")

ALGORITHMS = {
    "adam": Algorithm(
        _adam,
        options=("betas", "eps", "maximize", "amsgrad", "decoupled_weight_decay"),
        moments=_TWO_MOMENTS | {"max_exp_avg_sq": "amsgrad"},
        scalars={"step": _ZERO},
        unsupported=("capturable", "differentiable"),
        on_torch=torch_kernels.adam,
        refuses_cast=True,
    ),
    "sgd": Algorithm(
        _sgd,
        options=_SGD_OPTIONS,
        moments={"momentum_buffer": "momentum"},
        unsupported=("differentiable",),
        on_torch=torch_kernels.sgd,
        takes_sparse=True,
    ),
    "lion": Algorithm(
        _lion,
        options=("betas", "maximize"),
        moments=_ONE_MOMENT,
        unsupported=("caution", "corrected_weight_decay"),
        refuses_cast=True,
    ),
    "apex_lamb": Algorithm(
        _apex_lamb,
        options=_APEX_OPTIONS,
        moments=_TWO_MOMENTS,
        scalars={"step": _ZERO},
        over_all_batches=_clip_as_apex,
        on_torch=chained.lamb,
        is_ours=True,
    ),
    "apex_novograd": Algorithm(
        _apex_novograd,
        options=(*_APEX_OPTIONS, "init_zero", "norm_type"),
        moments=_ONE_MOMENT,
        scalars={"step": _ZERO, "exp_avg_norm": _ZERO},
        on_torch=chained.novograd,
        is_ours=True,
    ),
    "timm_lamb": Algorithm(
        _timm_lamb,
        options=(*_APEX_OPTIONS, "always_adapt", "step"),
        moments=_TWO_MOMENTS,
        unsupported=("trust_clip", "caution", "decoupled_decay"),
        over_all_batches=_clip_and_count_as_timm,
        counts_on_host=True,
    ),
    "timm_novograd": Algorithm(
        _timm_novograd,
        options=_APEX_OPTIONS,
        moments=_ONE_MOMENT,
        scalars={"step": 0, "exp_avg_sq": _ZERO},
        unsupported=("amsgrad", "decoupled_decay"),
        counts_on_host=True,
    ),
    "muon": Algorithm(
        muon.step,
        options=muon.OPTIONS,
        moments=dict.fromkeys(muon.MOMENTS),
        unsupported=muon.UNSUPPORTED,
        find_unknown=muon.unknown_option,
        blank_entries=muon.blank_entries,
        by_matrix=True,
        counts_on_host=True,
        refuses_cast=True,
    ),
}

_MUON_BY_CLASS = Algorithm(passes=None, options=None, by_matrix=True)


def algorithm_of(optimizer: Optimizer) -> Algorithm | None:
    """The record of what this optimizer computes with its present options, if we have one."""
    traits = traits_of(optimizer)
    if traits.kernel and not unsupported_option(optimizer):
        return ALGORITHMS[traits.kernel]
    return _MUON_BY_CLASS if traits.steps_each_matrix else None


def unsupported_option(optimizer: Optimizer) -> str | None:
    """An option in use that the class's record does not support, if there is one."""
    if (kernel := traits_of(optimizer).kernel) is None:
        return None
    algorithm, groups = ALGORITHMS[kernel], optimizer.param_groups
    listed = next((key for key in algorithm.unsupported for g in groups if g.get(key)), None)
    return listed or (algorithm.find_unknown(optimizer) if algorithm.find_unknown else None)
