"""One step of each optimizer, on parallel lists of plain tensors of one device.

`steps` is a vector with each tensor's number of steps, this one included. Gradients are only read.
The arithmetic is fp32, or float64 for such weights. Lists that do not match in length, shape or
device raise a ValueError before anything is changed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hydra_optim.kernels.choice import choose
from hydra_optim.kernels.work import Column, Extras, Formula, Kernels, Pass, Work, on_device

Tensors = Sequence[Tensor]
Each = float | NDArray[np.float64]
"""One number for all tensors, or one for each."""
Whole = Callable[[Tensor], Tensor]
"""Turns a vector of norms of this rank's shards into the norms of the whole tensors."""

_Rates = tuple[Each, Each, Each]
_NO_EXTRAS, _NO_RATES = Extras(), (0.0, 0.0, 0.0)


def norms(tensors: Tensors, *, max_norm: bool = False) -> Tensor:
    """A vector of each tensor's 2-norm, or of its largest magnitude, in fp32 or wider."""
    if any(map(Tensor.is_complex, tensors)):
        tensors = [tensor.abs() for tensor in tensors]
    kernels = _prepare({Column.PARAM: tensors}, Formula(), _NO_RATES, None, _NO_EXTRAS)
    return kernels.run(Pass.MAX_NORM if max_norm else Pass.NORM)[0]


def elementwise_(
    kind: Pass,
    columns: dict[Column, Tensors],
    formula: Formula,
    *,
    lr: Each,
    weight_decay: Each,
    decoupled: bool,
    steps: Tensor | None = None,
    extras: Extras = _NO_EXTRAS,
) -> None:
    """A step of an algorithm that updates each element from that element's own values.

    `columns` are the weights, the gradients and the state that `kind` lists. The weight decay is
    added to the gradient or, if `decoupled`, shrinks the weights. `steps` is needed for bias
    correction, and where a first step differs from the others.
    """
    if kind.state is None:
        raise ValueError(f"{kind} is not an elementwise algorithm.")
    needed = {Column.PARAM, Column.GRAD, *kind.state}
    if columns.keys() - {kind.optional} != needed:
        wanted, given = ([column.name for column in sorted(c)] for c in (needed, columns))
        raise ValueError(f"{kind} needs the columns {wanted}, but got {given}.")
    if formula.bias_correction and steps is None:
        raise ValueError("Bias correction needs `steps`.")
    _prepare(columns, formula, _rates(lr, weight_decay, decoupled), steps, extras).run(kind)


def adam_(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensor,
    *,
    lr: Each,
    betas: tuple[float, float],
    eps: float,
    weight_decay: Each,
    decoupled: bool,
    maximize: bool = False,
    bias_correction: bool = True,
    max_exp_avg_sqs: Tensors = (),
    extras: Extras = _NO_EXTRAS,
) -> None:
    """torch's Adam or, if `decoupled`, its AdamW. With `max_exp_avg_sqs` it is AMSGrad."""
    columns = {Column.PARAM: params, Column.GRAD: grads}
    columns |= {Column.MOMENT: exp_avgs, Column.SQUARE: exp_avg_sqs}
    if max_exp_avg_sqs:
        columns[Column.MAX_SQUARE] = max_exp_avg_sqs
    formula = _formula(betas, eps, bias_correction)._replace(sign=-1 if maximize else 1)
    _prepare(columns, formula, _rates(lr, weight_decay, decoupled), steps, extras).run(Pass.ADAM)


def sgd_(
    params: Tensors,
    grads: Tensors,
    momentum_buffers: Tensors,
    steps: Tensor | None,
    *,
    lr: Each,
    momentum: float,
    dampening: float,
    weight_decay: Each,
    nesterov: bool,
    maximize: bool = False,
    extras: Extras = _NO_EXTRAS,
) -> None:
    """torch's SGD. Without momentum it needs no buffers.

    Where `steps` is 1 the buffer starts as the gradient. None means that every buffer has started.
    """
    columns = {Column.PARAM: params, Column.GRAD: grads}
    if momentum:
        columns[Column.MOMENT] = momentum_buffers
    formula = Formula(
        sign=-1 if maximize else 1, beta1=momentum, grad_weight=1 - dampening, nesterov=nesterov
    )
    _prepare(columns, formula, _rates(lr, weight_decay, False), steps, extras).run(Pass.SGD)


def lamb_(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensor,
    *,
    lr: Each,
    betas: tuple[float, float],
    eps: float,
    weight_decay: Each,
    adam_w_mode: bool,
    bias_correction: bool,
    grad_averaging: bool,
    use_nvlamb: bool,
    whole: Whole | None = None,
    extras: Extras = _NO_EXTRAS,
) -> None:
    """LAMB (You et al. 2020, arXiv:1904.00962), as apex's `FusedLAMB` computes it.

    Its `max_grad_norm` spans all groups, so it is the caller's to put in `extras.divisor`.
    `whole` is called at most once, with the weights' norms followed by the updates'.
    """
    columns = {Column.PARAM: params, Column.GRAD: grads}
    columns |= {Column.MOMENT: exp_avgs, Column.SQUARE: exp_avg_sqs}
    formula = _formula(betas, eps, bias_correction, grad_averaging)
    kernels = _prepare(columns, formula, _rates(lr, weight_decay, adam_w_mode), steps, extras)
    adapts = np.asarray((weight_decay != 0) | use_nvlamb)
    if not adapts.any():
        kernels.run(Pass.ADAM)
        return
    both = kernels.run(Pass.LAMB_MOMENTS)
    size, length = whole(both.flatten()).view(2, -1) if whole else both
    plain = (size.minimum(length) == 0) | on_device(torch.as_tensor(~adapts), size.device)
    kernels.run(Pass.LAMB_WEIGHTS, torch.where(plain, 1.0, size / length))


def novograd_(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_norms: Tensor,
    steps: Tensor,
    *,
    lr: Each,
    betas: tuple[float, float],
    eps: float,
    weight_decay: Each,
    bias_correction: bool,
    grad_averaging: bool,
    reg_inside_moment: bool,
    init_zero: bool,
    max_norm: bool = False,
    whole: Whole | None = None,
    extras: Extras = _NO_EXTRAS,
) -> None:
    """NovoGrad (Ginsburg et al. 2019, arXiv:1905.11286), as apex's `FusedNovoGrad` computes it.

    `exp_avg_norms` is the vector of running norms, which is updated in place. They are 2-norms
    or, with `max_norm`, largest magnitudes, and `whole` must combine that kind.
    """
    columns = {Column.PARAM: params, Column.GRAD: grads, Column.MOMENT: exp_avgs}
    formula = _formula(betas, eps, bias_correction, grad_averaging)
    formula = formula._replace(normalize_first=reg_inside_moment)
    rates = _rates(lr, weight_decay, not reg_inside_moment)
    kernels = _prepare(columns, formula, rates, steps, extras)

    latest = norms(grads, max_norm=max_norm)
    latest = (whole(latest) if whole else latest).to(exp_avg_norms.dtype)
    steps = on_device(steps, latest.device, latest.dtype)
    if extras.divisor is not None:
        latest = latest / on_device(extras.divisor, latest.device)
    before = exp_avg_norms if init_zero else torch.where(steps == 1, latest, exp_avg_norms)
    if max_norm:
        running = before.lerp(latest, 1 - betas[1])
    else:
        running = before.square().lerp_(latest.square(), 1 - betas[1]).sqrt_()
    if extras.skip is not None:
        running = torch.where(on_device(extras.skip, latest.device) != 0, exp_avg_norms, running)
    exp_avg_norms.copy_(running)

    bias = (steps * formula.log_betas[1]).expm1_().neg_()
    kernels.run(Pass.NOVOGRAD, running.div_(bias.sqrt_()).add_(eps).reciprocal_())


def finish_(params: Tensors, extras: Extras) -> None:
    """Only Lookahead's sync and the average, for weights that no kernel here has updated."""
    if extras.slow or extras.averages:
        _prepare({Column.PARAM: params}, Formula(), _NO_RATES, None, extras).run(Pass.FINISH)


def _rates(lr: Each, weight_decay: Each, decoupled: bool) -> _Rates:
    return (lr, 0.0, weight_decay) if decoupled else (lr, weight_decay, 0.0)


def _formula(
    betas: tuple[float, float], eps: float, bias_correction: bool, grad_averaging: bool = True
) -> Formula:
    return Formula(
        beta1=betas[0],
        grad_weight=1 - betas[0] if grad_averaging else 1.0,
        beta2=betas[1],
        eps=eps,
        bias_correction=bias_correction,
    )


def _prepare(
    columns: dict[Column, Tensors],
    formula: Formula,
    rates: _Rates,
    steps: Tensor | None,
    extras: Extras,
) -> Kernels:
    columns = {Column.PARAM: columns[Column.PARAM], **columns}  # A copy, with the weights first.
    if extras.slow:
        columns[Column.SLOW] = extras.slow
    if extras.averages:
        columns[Column.AVERAGE] = extras.averages
    if extras.masters:
        if extras.rounding:
            raise ValueError("Weights that have masters are not rounded stochastically.")
        columns[Column.MASTER] = extras.masters
    lengths = {column.name.lower(): len(tensors) for column, tensors in columns.items()}
    if steps is not None:
        lengths["steps"] = steps.numel()
    if rounding := extras.rounding:
        lengths["keys"] = len(rounding.keys)
        lengths["offsets"] = len(rounding.offsets or rounding.keys)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"A kernel needs one of each for every parameter, but got {lengths}.")
    if steps is not None and lengths["steps"]:
        steps = on_device(steps, columns[Column.PARAM][0].device)
    each_row = np.empty((len(columns[Column.PARAM]), len(rates)))
    each_row[:, 0], each_row[:, 1], each_row[:, 2] = rates
    return choose(Work(columns, formula, each_row, steps, extras))
