"""The passes of `reference`, in Triton. Each program takes one chunk of one row of the table."""

# Triton reads annotations as its own types, so these functions cannot have Python's.
# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl

from hydra_optim.kernels import rounding, table
from hydra_optim.kernels.work import Column, Pass

PARAM, MOMENT, SQUARE, MAX_SQUARE, GRAD, SLOW, AVERAGE, MASTER = (
    tl.constexpr(c.value) for c in Column
)
NORM, MAX_NORM, LAMB_MOMENTS = (
    tl.constexpr(kind.function) for kind in (Pass.NORM, Pass.MAX_NORM, Pass.LAMB_MOMENTS)
)
ABSENT, FP32, BF16, FP16 = map(tl.constexpr, table.FORMATS.values())
SIZE, COUNTER, CHANNELS, PLACES, FIRST_CHUNK, WIDTH = map(
    tl.constexpr,
    (table.SIZE, table.COUNTER, table.CHANNELS, table.PLACES, table.FIRST_CHUNK, table.WIDTH),
)
LR, L2, DECAY = map(tl.constexpr, (table.LR, table.L2, table.DECAY))
GOLDEN = tl.constexpr(rounding.GOLDEN)
MULTIPLIER = tl.constexpr(rounding.MULTIPLIER)
SMALLEST_NORMAL_FP16 = tl.constexpr(2.0**-14)
LATE_STEP = tl.constexpr(2.0**24)
"""The step that a kernel assumes if it is given no step counts."""


class Numbers(NamedTuple):
    """The numbers that all rows share. A flag is 0 or 1."""

    sign: float
    eps: float
    beta1: float
    grad_weight: float
    beta2: float
    square_weight: float
    log_beta1: float
    log_beta2: float
    alpha: float
    average_weight: float
    nesterov: float
    normalize_first: float


class RowNumbers(NamedTuple):
    """The numbers of one row, which the kernel reads on the device."""

    lr: float
    l2: float
    decay: float
    keep: float
    step: float
    factor: float
    grad_scale: float


@triton.jit
def adam(at, mask, words, param, r, f, FORMATS: tl.constexpr):
    moment, square = _adam_moments(at, mask, words, param, r, f, FORMATS)
    if FORMATS[MAX_SQUARE] != ABSENT:
        most = _load(at, mask, MAX_SQUARE, FORMATS)
        square = tl.maximum(square, most, propagate_nan=tl.PropagateNan.ALL)
        _store(at, mask, words, square, MAX_SQUARE, FORMATS)
    return r.keep * param - r.lr * _adam_direction(moment, square, r.step, f)


@triton.jit
def sgd(at, mask, words, param, r, f, FORMATS: tl.constexpr):
    direction = _gradient(at, mask, param, r, FORMATS)
    if FORMATS[MOMENT] != ABSENT:
        moment = tl.where(r.step == 1, direction, _first_moment(at, mask, direction, f, FORMATS))
        _store(at, mask, words, moment, MOMENT, FORMATS)
        direction = tl.where(f.nesterov != 0, direction + f.beta1 * moment, moment)
    return r.keep * param - r.lr * direction


@triton.jit
def lion(at, mask, words, param, r, f, FORMATS: tl.constexpr):
    grad, moment = _gradient(at, mask, param, r, FORMATS), _load(at, mask, MOMENT, FORMATS)
    blend = _lerp(moment, grad, f.grad_weight)
    _store(at, mask, words, _lerp(moment, grad, f.square_weight), MOMENT, FORMATS)
    return r.keep * param - r.lr * tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, 0.0))


@triton.jit
def lamb_weights(at, mask, words, param, r, f, FORMATS: tl.constexpr):
    moment, square = _load(at, mask, MOMENT, FORMATS), _load(at, mask, SQUARE, FORMATS)
    return param - r.lr * r.factor * _lamb_update(param, moment, square, r, f)


@triton.jit
def novograd(at, mask, words, param, r, f, FORMATS: tl.constexpr):
    first = f.normalize_first != 0
    grad = _load(at, mask, GRAD, FORMATS) * r.grad_scale * tl.where(first, r.factor, 1.0)
    moment = _first_moment(at, mask, _with_decay(grad, param, r.l2), f, FORMATS)
    _store(at, mask, words, moment, MOMENT, FORMATS)
    rate = tl.where(first, 1.0, r.factor) / _bias(r.step, f.log_beta1)
    return r.keep * param - r.lr * (rate * moment)


UPDATES = {
    Pass.ADAM: adam,
    Pass.SGD: sgd,
    Pass.LION: lion,
    Pass.LAMB_WEIGHTS: lamb_weights,
    Pass.NOVOGRAD: novograd,
}
"""Each takes the weights, stores its own state, and returns the new weights."""


@triton.jit
def run_chunk(
    rows,
    owners,
    partials,
    steps,
    factors,
    divisor,
    skip,
    f,
    KIND: tl.constexpr,
    UPDATE: tl.constexpr,
    FORMATS: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    CHUNK: tl.constexpr,
):
    if skip is not None:  # noqa: SIM102 (one test is made by the compiler, and one by the device)
        if tl.load(skip) != 0:
            return
    owner = tl.load(owners + tl.program_id(0))
    row = rows + owner * WIDTH
    start = (tl.program_id(0) - tl.load(row + FIRST_CHUNK)) * CHUNK
    left = tl.load(row + SIZE) - start
    step = LATE_STEP if steps is None else tl.load(steps + owner)
    factor = 1.0 if factors is None else tl.load(factors + owner)
    scale = f.sign if divisor is None else f.sign / tl.load(divisor)
    lr, l2, decay, keep = _rates(row)
    r = RowNumbers(lr, l2, decay, keep, step, factor, scale)
    words = _words(row, start, CHUNK) if STOCHASTIC else None

    # Vector loads need a full chunk, at addresses that are known to be aligned.
    misaligned = tl.load(row + PARAM) % 16
    for column in tl.static_range(MOMENT, SIZE):
        misaligned |= tl.load(row + column) % 16
    lanes = tl.arange(0, CHUNK)
    at = row, start, lanes
    if (left >= CHUNK) & (misaligned == 0):
        _run(at, None, words, partials, r, f, KIND, UPDATE, FORMATS)
    else:
        _run(at, lanes < left, words, partials, r, f, KIND, UPDATE, FORMATS)


@triton.jit
def _run(
    at, mask, words, partials, r, f, KIND: tl.constexpr, UPDATE: tl.constexpr, FORMATS: tl.constexpr
):
    param = _weights(at, mask, FORMATS)
    if KIND == NORM:
        tl.store(partials + tl.program_id(0), tl.sum(param * param))
    elif KIND == MAX_NORM:
        tl.store(partials + tl.program_id(0), _largest(param))
    elif KIND == LAMB_MOMENTS:
        moment, square = _adam_moments(at, mask, words, param, r, f, FORMATS)
        update = _lamb_update(param, moment, square, r, f)
        if mask is not None:  # With eps 0, the lanes past the end have 0 / 0.
            update = tl.where(mask, update, 0.0)
        tl.store(partials + tl.program_id(0), tl.sum(param * param))
        tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.sum(update * update))
    elif UPDATE is None:
        _finish(at, mask, words, param, f, FORMATS, UPDATED=False)
    else:
        param = UPDATE(at, mask, words, param, r, f, FORMATS)
        _finish(at, mask, words, param, f, FORMATS, UPDATED=True)


@triton.jit
def _weights(at, mask, FORMATS: tl.constexpr):
    param = _load(at, mask, PARAM, FORMATS)
    if FORMATS[MASTER] != ABSENT:
        master = _load(at, mask, MASTER, FORMATS)
        param = tl.where(_widen(_narrow(None, master, PARAM, FORMATS)) == param, master, param)
    return param


@triton.jit
def _finish(at, mask, words, param, f, FORMATS: tl.constexpr, UPDATED: tl.constexpr):
    if FORMATS[SLOW] != ABSENT:
        param = _lerp(_load(at, mask, SLOW, FORMATS), param, f.alpha)
    if UPDATED or FORMATS[SLOW] != ABSENT:
        rounded = _store(at, mask, words, param, PARAM, FORMATS)
        if FORMATS[MASTER] == ABSENT:
            param = rounded
    if FORMATS[MASTER] != ABSENT:
        _store(at, mask, None, param, MASTER, FORMATS)
    if FORMATS[SLOW] != ABSENT:
        _store(at, mask, None, param, SLOW, FORMATS)
    if FORMATS[AVERAGE] != ABSENT:
        average = _lerp(_load(at, mask, AVERAGE, FORMATS), param, f.average_weight)
        _store(at, mask, None, average, AVERAGE, FORMATS)


@triton.jit(do_not_specialize=["chunk_count"])
def gather_norms(rows, partials, norms, chunk_count, KIND: tl.constexpr, CHUNK: tl.constexpr):
    """Combine the results of one row's chunks, in a fixed order."""
    row, which = rows + tl.program_id(0) * WIDTH, tl.program_id(1)
    first = partials + which * chunk_count + tl.load(row + FIRST_CHUNK)
    count = tl.cdiv(tl.load(row + SIZE), CHUNK)
    lanes = tl.arange(0, 1024).to(tl.int64)
    results = tl.zeros([1024], tl.float32)
    while tl.min(lanes) < count:
        more = tl.load(first + lanes, mask=lanes < count, other=0.0)
        if KIND == MAX_NORM:
            results = tl.maximum(results, more, propagate_nan=tl.PropagateNan.ALL)
        else:
            results += more
        lanes += 1024
    norm = _largest(results) if KIND == MAX_NORM else tl.sqrt_rn(tl.sum(results))
    tl.store(norms + which * tl.num_programs(0) + tl.program_id(0), norm)


@triton.jit
def _rates(row):
    lr = tl.load(row + LR).to(tl.float64, bitcast=True)
    l2 = tl.load(row + L2).to(tl.float64, bitcast=True)
    decay = tl.load(row + DECAY).to(tl.float64, bitcast=True)
    keep = 1 - lr * decay
    return lr.to(tl.float32), l2.to(tl.float32), decay.to(tl.float32), keep.to(tl.float32)


@triton.jit
def _gradient(at, mask, param, r, FORMATS: tl.constexpr):
    """The gradient: clipped, negated to maximize, and with any weight decay added to it."""
    return _with_decay(_load(at, mask, GRAD, FORMATS) * r.grad_scale, param, r.l2)


@triton.jit
def _first_moment(at, mask, grad, f, FORMATS: tl.constexpr):
    return f.beta1 * _load(at, mask, MOMENT, FORMATS) + f.grad_weight * grad


@triton.jit
def _adam_moments(at, mask, words, param, r, f, FORMATS: tl.constexpr):
    """Update and store Adam's moments. Returns them as they were before rounding."""
    grad = _gradient(at, mask, param, r, FORMATS)
    moment = _first_moment(at, mask, grad, f, FORMATS)
    square = f.beta2 * _load(at, mask, SQUARE, FORMATS) + f.square_weight * grad * grad
    _store(at, mask, words, square, SQUARE, FORMATS)
    _store(at, mask, words, moment, MOMENT, FORMATS)
    return moment, square


@triton.jit
def _lamb_update(param, moment, square, r, f):
    return _with_decay(_adam_direction(moment, square, r.step, f), param, r.decay)


@triton.jit
def _adam_direction(moment, square, step, f):
    unbias1, unbias2 = 1 / _bias(step, f.log_beta1), 1 / tl.sqrt_rn(_bias(step, f.log_beta2))
    return moment * unbias1 / (tl.sqrt_rn(square) * unbias2 + f.eps)


@triton.jit
def _bias(step, log_beta):
    """`1 - beta ** step`, by its series where the subtraction would cancel."""
    x = step * log_beta
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _with_decay(values, param, decay):
    return tl.where(decay != 0, values + decay * param, values)


@triton.jit
def _lerp(start, end, weight):
    gap = end - start
    return tl.where(weight < 0.5, start + weight * gap, end - (1 - weight) * gap)


@triton.jit
def _largest(values):
    """Magnitudes have the order of their bits, with NaN on top."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _words(row, start, CHUNK: tl.constexpr):
    """Each element's random word, from its index in row-major order. See `rounding`."""
    lanes = tl.arange(0, CHUNK).to(tl.uint32)
    index = start.to(tl.uint32) + lanes
    channels, places = tl.load(row + CHANNELS), tl.load(row + PLACES)
    if places != 1:
        pixel = start // channels
        image, place = (pixel // places).to(tl.uint32), (pixel % places).to(tl.uint32)
        width, height = channels.to(tl.uint32), places.to(tl.uint32)
        channel = (start % channels).to(tl.uint32) + lanes
        below = place + channel // width
        index = ((image + below // height) * width + channel % width) * height + below % height
    words = (index + tl.load(row + COUNTER).to(tl.uint32)) * GOLDEN
    return words ^ words >> 15


@triton.jit
def _pointers(at, mask, COLUMN: tl.constexpr, FORMATS: tl.constexpr):
    """bf16 is moved as its bits, which we widen and round ourselves."""
    tl.static_assert(FORMATS[COLUMN] != ABSENT, "The pass uses a column that it was not given.")
    row, start, lanes = at
    if FORMATS[COLUMN] == FP32:
        first = tl.load(row + COLUMN).to(tl.pointer_type(tl.float32)) + start
    elif FORMATS[COLUMN] == BF16:
        first = tl.load(row + COLUMN).to(tl.pointer_type(tl.uint16)) + start
    else:
        first = tl.load(row + COLUMN).to(tl.pointer_type(tl.float16)) + start
    if mask is None:
        first = tl.multiple_of(first, 16)
    return first + lanes


@triton.jit
def _load(at, mask, COLUMN: tl.constexpr, FORMATS: tl.constexpr):
    pointers = _pointers(at, mask, COLUMN, FORMATS)
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask=mask, other=0)
    return _widen(values)


@triton.jit
def _widen(values):
    if values.dtype == tl.uint16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _store(at, mask, words, values, COLUMN: tl.constexpr, FORMATS: tl.constexpr):
    """Returns the values as they were rounded."""
    values = _narrow(words, values, COLUMN, FORMATS)
    tl.store(_pointers(at, mask, COLUMN, FORMATS), values, mask=mask)
    return _widen(values)


@triton.jit
def _narrow(words, values, COLUMN: tl.constexpr, FORMATS: tl.constexpr):
    """Round to a column's format: stochastically with `words`, and else to the nearest."""
    if words is not None:
        noise = words * (MULTIPLIER ** (COLUMN + 1) % 2**32)
    if FORMATS[COLUMN] == BF16:
        bits = values.to(tl.uint32, bitcast=True)
        carry = 0x7FFF + (bits >> 16 & 1) if words is None else noise >> 16
        values = tl.where(values != values, 0x7FC0, bits + carry >> 16).to(tl.uint16)
    elif FORMATS[COLUMN] == FP16:
        if words is not None:
            size = tl.abs(values)
            lift = tl.where(size < SMALLEST_NORMAL_FP16, SMALLEST_NORMAL_FP16, 0.0)
            bits = (size + lift).to(tl.uint32, bitcast=True) + (noise >> 19) >> 13 << 13
            size = bits.to(tl.float32, bitcast=True) - lift
            values = tl.where(values != values, values, tl.where(values < 0, -size, size))
        values = values.to(tl.float16)
    return values
