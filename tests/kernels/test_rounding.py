"""Rounding loses nothing on average, and its bits depend on nothing but key, step and index."""

import itertools
import math

import pytest
import torch

from hydra_optim import kernels
from hydra_optim.kernels import Extras, Rounding
from tests.kernels.cases import channels_last

HALVES = [torch.bfloat16, torch.float16]
SGD = {"momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}
STOCHASTIC = Rounding([kernels.name_key("weight")], step=3)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, at NaN.


def rounded(values, dtype, rounding=STOCHASTIC):
    """fp32 values as a kernel stores them: an SGD step from zero, along their negative."""
    param = torch.zeros_like(values, dtype=dtype)
    extras = Extras(rounding=rounding)
    kernels.sgd_([param], [values], [], None, lr=1, maximize=True, extras=extras, **SGD)
    return param.cpu()


def noisy(*shape):
    generator = torch.Generator().manual_seed(0)
    scales = 2.0 ** torch.randint(-26, 12, shape, generator=generator)
    return torch.randn(shape, generator=generator) * scales


@pytest.mark.parametrize(
    ("dtype", "low", "gap"),
    [
        (torch.bfloat16, 1, 2**-7),
        (torch.bfloat16, -2 + 2**-7, -(2**-7)),
        (torch.float16, 1, 2**-10),
        (torch.float16, 2**-14 - 2**-24, 2**-24),
        (torch.float16, 0, -(2**-24)),
    ],
)
def test_it_is_unbiased(device, dtype, low, gap):
    count = 20_000
    for share in (1 / 256, 0.3):
        values = rounded(torch.full((count,), low + share * gap, device=device), dtype).double()
        assert set(values.tolist()) == {low, low + gap}
        error = (values != low).double().mean() - share
        assert abs(error) < 4 * math.sqrt(share * (1 - share) / count)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rounding", [None, STOCHASTIC])
def test_every_value_of_the_dtype_survives(device, dtype, rounding):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    param = every.to(device, copy=True)
    extras = Extras(rounding=rounding)
    kernels.sgd_([param], [torch.zeros_like(param)], [], None, lr=1, extras=extras, **SGD)
    torch.testing.assert_close(param.cpu(), every, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rounding", [None, STOCHASTIC])
def test_nan_stays_nan_and_nothing_else_becomes_it(device, dtype, rounding):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert rounded(nans.repeat(50).to(device), dtype, rounding).isnan().all()
    huge = torch.tensor([1, -1] * 50) * torch.finfo(torch.float32).max
    assert (rounded(huge.to(device), dtype, rounding) * huge.sign() >= torch.finfo(dtype).max).all()


@pytest.mark.parametrize("dtype", HALVES)
def test_nearest_is_torchs(device, dtype):
    ties = (noisy(3000).view(torch.int32) & -(2**12)).view(torch.float32)
    values = torch.cat([noisy(3000), ties, torch.tensor([65519.0, 65520.0])])
    assert torch.equal(rounded(values.to(device), dtype, None), values.to(dtype))


def test_the_bits_are_those_that_are_documented(device):
    """In Python's integers. Stored runs resume exactly only while these stay the same."""

    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    key, step, offset = 0xFEDCBA98, 2**33 + 5, 2**32 - 100
    first = mix(key ^ step * 0x9E3779B9 % 2**32) + offset
    values = noisy(300)
    expected = []
    for index, bits in enumerate(values.view(torch.int32).tolist()):
        word = (first + index) * 0x9E3779B9 % 2**32
        expected.append(bits + ((word ^ word >> 15) * 0x915F77F5 % 2**32 >> 16) >> 16)
    actual = rounded(values.to(device), torch.bfloat16, Rounding([key], step, [offset]))
    assert actual.view(torch.int16).tolist() == expected


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(6, 70, 3, 5), (700, 3, 2, 1, 2), (9, 600)])
def test_the_set_the_layout_and_the_sharding_change_no_bit(device, use, dtype, shape):
    values, generator = noisy(*shape).to(device), torch.get_rng_state()
    layouts = [values, channels_last(values), values.mT.contiguous().mT]
    layouts.append(values.transpose(0, 1).contiguous().transpose(0, 1))
    results = [rounded(layout, dtype) for layout in layouts]
    shards = [
        rounded(channels_last(shard), dtype, Rounding(STOCHASTIC.keys, 3, [offset]))
        for shard, offset in [(values[:4], 0), (values[4:], values[:4].numel())]
    ]
    use("reference")
    expected = rounded(values.cpu(), dtype)
    assert all(torch.equal(result, expected) for result in [*results, torch.cat(shards)])
    assert torch.equal(torch.get_rng_state(), generator)


def test_steps_names_neighbours_and_moments_are_independent(device):
    count, coins = 8192, []
    for name, step in [("a.0", 1), ("a.1", 1), ("a.0", 2)]:
        param, grad, moment, square = torch.ones(4, count, dtype=torch.bfloat16, device=device)
        beta = 1 - 2**-9  # Each of the three ends halfway between 1 and the bf16 value below it.
        kernels.adam_(
            *([tensor] for tensor in (param, grad.zero_(), moment, square)),
            torch.tensor([1e9]),
            lr=2**-9,
            betas=(beta, beta),
            eps=0,
            weight_decay=0,
            decoupled=True,
            extras=Extras(rounding=Rounding([kernels.name_key(name)], step)),
        )
        three = [torch.where(tensor == 1, 1.0, -1.0) for tensor in (param, moment, square)]
        coins += [*three, three[0].roll(1)]
    for size in (1, 2, 3):
        for some in itertools.combinations(coins, size):
            assert abs(torch.stack(some).prod(0).mean()) < 4.5 / math.sqrt(count)


def train(device, dtype, grad, count, *, alpha=None, **options):
    """Weights of 1 after so many steps of AdamW with a constant gradient, and their moments."""
    param, slow = torch.ones(2, 1000, dtype=dtype, device=device)
    state = torch.zeros(2, 1000, dtype=kernels.moment_dtype(dtype), device=device)
    lists = [[tensor] for tensor in (param, torch.full_like(param, grad), *state)]
    options = {"lr": 2e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0} | options
    for step in range(1, count + 1):
        sync = {"slow": [slow], "alpha": alpha} if alpha and step % 5 == 0 else {}
        extras = Extras(rounding=Rounding([7], step), **sync)
        kernels.adam_(*lists, torch.tensor([step]), decoupled=True, extras=extras, **options)
    return [tensor.double().mean().item() for tensor in (param, *state)]


def test_small_updates_add_up_in_bf16(device):
    weight, _, _ = train(device, torch.bfloat16, 1, 200, weight_decay=0.05)
    assert weight == pytest.approx(0.958, abs=0.0015)


def test_a_small_gradient_does_not_underflow_with_fp16(device):
    weight, _, square = train(device, torch.float16, 1e-4, 200)
    assert weight == pytest.approx(0.96, abs=0.0005)
    assert square == pytest.approx(1e-8 * (1 - 0.999**200), rel=0.01)


def test_lookaheads_sync_keeps_small_updates(device):
    weight, _, _ = train(device, torch.bfloat16, 1, 100, alpha=0.25)
    assert weight == pytest.approx(1 - 0.25 * 100 * 2e-4, abs=0.0006)


def test_the_sync_rounds_once_and_the_average_is_of_what_was_stored(device):
    param, slow = torch.ones(2, 2000, dtype=torch.bfloat16, device=device)
    average = torch.zeros(2000, device=device)
    extras = Extras(None, None, [slow], 0.25, [average], 0.5, STOCHASTIC)
    kernels.finish_([param.add_(2**-7)], extras)
    assert torch.equal(param, slow)
    assert torch.equal(average, param.float() / 2)
    assert (param > 1).float().mean().item() == pytest.approx(0.25, abs=0.04)
