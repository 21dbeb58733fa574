"""Every pass in plain torch, for any device, dtype and layout. C and Triton compute the same."""

import math

import torch
from torch import Tensor

from hydra_optim.kernels.buckets import Bucket, buckets
from hydra_optim.kernels.tensors import PLAIN, fits_its_storage
from hydra_optim.kernels.threads import safe_to_join
from hydra_optim.kernels.work import Column, Formula, Pass, Work, on_device

PARAM, MOMENT, SQUARE, MAX_SQUARE, GRAD, SLOW, AVERAGE, MASTER = Column


def adam(bucket: Bucket, f: Formula, param: Tensor) -> Tensor:
    """Kingma and Ba 2015, arXiv:1412.6980; Loshchilov and Hutter 2019, arXiv:1711.05101."""
    moment, square = _adam_moments(bucket, f, param)
    bucket.store(MOMENT, moment)
    bucket.store(SQUARE, square)
    if MAX_SQUARE in bucket:
        square = square.maximum(bucket.load(MAX_SQUARE))
        bucket.store(MAX_SQUARE, square)
    return _shrunk(bucket, param).sub_(_adam_direction(bucket, f, moment, square), alpha=bucket.lr)


def sgd(bucket: Bucket, f: Formula, param: Tensor) -> Tensor:
    grad = _with_decay(_gradient(bucket, f), param, bucket.l2)
    if MOMENT in bucket:
        moment = _first_moment(bucket, f, grad)
        if (steps := bucket.work.steps) is not None:
            moment = torch.where(bucket.spread(steps == 1), grad, moment)
        grad = grad.add(moment, alpha=f.beta1) if f.nesterov else moment
        bucket.store(MOMENT, moment)
    return _shrunk(bucket, param).sub_(grad, alpha=bucket.lr)


def lion(bucket: Bucket, f: Formula, param: Tensor) -> Tensor:
    """Chen et al. 2023, arXiv:2302.06675."""
    grad, moment = _with_decay(_gradient(bucket, f), param, bucket.l2), bucket.load(MOMENT)
    direction = moment.lerp(grad, f.grad_weight).sign_()
    bucket.store(MOMENT, moment.lerp(grad, 1 - f.beta2))
    return _shrunk(bucket, param).sub_(direction, alpha=bucket.lr)


def lamb_moments(bucket: Bucket, f: Formula, param: Tensor) -> list[Tensor]:
    """Update the moments, and give the norms of the weights and of their update."""
    moment, square = _adam_moments(bucket, f, param)
    bucket.store(MOMENT, moment)
    bucket.store(SQUARE, square)
    return [bucket.norms(param), bucket.norms(_lamb_update(bucket, f, param, moment, square))]


def lamb_weights(bucket: Bucket, f: Formula, param: Tensor) -> Tensor:
    """Update the weights. The bucket's factor is LAMB's trust ratio.

    The update is computed again from the moments, so that it needs no memory in between.
    """
    update = _lamb_update(bucket, f, param, bucket.load(MOMENT), bucket.load(SQUARE))
    return param.addcmul(update, bucket.factor, value=-bucket.lr)


def novograd(bucket: Bucket, f: Formula, param: Tensor) -> Tensor:
    """NovoGrad. The bucket's factor is the inverse of the gradient's running norm."""
    grad = _gradient(bucket, f)
    grad = _with_decay(grad * bucket.factor if f.normalize_first else grad, param, bucket.l2)
    moment = _first_moment(bucket, f, grad)
    bucket.store(MOMENT, moment)
    rate = bucket.lr / _bias(bucket, f.log_betas[0]) * (1 if f.normalize_first else bucket.factor)
    return _shrunk(bucket, param).addcmul_(moment, rate, value=-1)


UPDATES = {
    Pass.ADAM: adam,
    Pass.SGD: sgd,
    Pass.LION: lion,
    Pass.LAMB_WEIGHTS: lamb_weights,
    Pass.NOVOGRAD: novograd,
}
"""Each takes the weights, stores its own state, and returns the new weights."""


def weights(bucket: Bucket) -> Tensor:
    """The masters, or the weights if there are none.

    A weight that differs from its rounded master has been loaded or clamped from outside, and is
    used in place of the master.
    """
    param = bucket.load(PARAM)
    if MASTER not in bucket:
        return param
    master = bucket.load(MASTER)
    return torch.where(master.to(bucket.stored_dtype) == param, master, param)


def finish(bucket: Bucket, param: Tensor, *, updated: bool) -> None:
    """Sync with Lookahead's slow weights, store the weights, and average what was stored."""
    extras = bucket.work.extras
    if SLOW in bucket:
        param = bucket.load(SLOW).lerp(param, extras.alpha)
    rounded = bucket.store(PARAM, param) if updated or SLOW in bucket else param
    param = bucket.store(MASTER, param) if MASTER in bucket else rounded
    if SLOW in bucket:
        bucket.store(SLOW, param.to(bucket.dtype))
    if AVERAGE in bucket:
        average = bucket.load(AVERAGE).lerp(param.to(bucket.dtype), extras.average_weight)
        bucket.store(AVERAGE, average)


def _gradient(bucket: Bucket, f: Formula) -> Tensor:
    grad, divisor = bucket.load(GRAD), bucket.work.extras.divisor
    if divisor is not None:
        grad = grad / on_device(divisor, bucket.device, bucket.dtype)
    return -grad if f.sign < 0 else grad


def _with_decay(values: Tensor, param: Tensor, decay: float) -> Tensor:
    return values.add(param, alpha=decay) if decay else values


def _shrunk(bucket: Bucket, param: Tensor) -> Tensor:
    """A new tensor of the weights after the decay that bypasses the moments."""
    return param * (1 - bucket.lr * bucket.decay)


def _first_moment(bucket: Bucket, f: Formula, grad: Tensor) -> Tensor:
    return (bucket.load(MOMENT) * f.beta1).add_(grad, alpha=f.grad_weight)


def _adam_moments(bucket: Bucket, f: Formula, param: Tensor) -> tuple[Tensor, Tensor]:
    grad = _with_decay(_gradient(bucket, f), param, bucket.l2)
    square = (bucket.load(SQUARE) * f.beta2).addcmul_(grad, grad, value=1 - f.beta2)
    return _first_moment(bucket, f, grad), square


def _adam_direction(bucket: Bucket, f: Formula, moment: Tensor, square: Tensor) -> Tensor:
    bias1, bias2 = (_bias(bucket, log_beta) for log_beta in f.log_betas)
    return (moment / bias1).div_((square / bias2).sqrt_().add_(f.eps))


def _lamb_update(
    bucket: Bucket, f: Formula, param: Tensor, moment: Tensor, square: Tensor
) -> Tensor:
    return _with_decay(_adam_direction(bucket, f, moment, square), param, bucket.decay)


def _bias(bucket: Bucket, log_beta: float) -> Tensor:
    """`1 - beta ** step`"""
    if bucket.work.steps is None:
        return torch.ones((), dtype=bucket.dtype, device=bucket.device)
    return bucket.spread((bucket.work.steps.to(bucket.dtype) * log_beta).expm1_().neg_())


class Reference:
    """Runs these functions on each bucket."""

    def __init__(self, work: Work) -> None:
        self.work = work
        for column, tensors in work.columns.items():
            for param, tensor in zip(work.params, tensors, strict=True):
                _check(column, tensor, param.shape, work.params[0].device)

    @torch.no_grad()
    def run(self, kind: Pass, factors: Tensor | None = None) -> Tensor:
        params, f = self.work.params, self.work.formula
        if not params:
            return torch.zeros(kind.norm_count, 0)
        wide = any(param.dtype == torch.float64 for param in params)
        dtype = torch.float64 if wide else torch.float32
        norms = torch.zeros(kind.norm_count, len(params), dtype=dtype, device=params[0].device)
        with safe_to_join(params):
            for bucket in buckets(self.work, factors):
                param, so_far = weights(bucket), norms[:, bucket.rows]
                if kind == Pass.NORM:
                    so_far += bucket.norms(param).square()
                elif kind == Pass.MAX_NORM:
                    so_far.copy_(so_far.maximum(bucket.norms(param, math.inf)))
                elif kind == Pass.LAMB_MOMENTS:
                    so_far += torch.stack(lamb_moments(bucket, f, param)).square()
                elif kind == Pass.FINISH:
                    finish(bucket, param, updated=False)
                else:
                    finish(bucket, UPDATES[kind](bucket, f, param), updated=True)
        return norms if kind == Pass.MAX_NORM else norms.sqrt_()


def _check(column: Column, tensor: Tensor, shape: torch.Size, device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device or not tensor.is_floating_point():
        raise ValueError(
            f"A kernel needs a real floating-point {column.name.lower()} of shape {tuple(shape)} "
            f"on {device}, but got {tensor.dtype} of shape {tuple(tensor.shape)} "
            f"on {tensor.device}."
        )
    plain = type(tensor) in PLAIN and tensor.layout == torch.strided
    if plain and not fits_its_storage(tensor):
        raise ValueError(f"A kernel got a {column.name.lower()} whose memory was freed or shrunk.")
