"""Master weights in the pass of the update."""

import math

import pytest
import torch

from hydra_optim import kernels
from hydra_optim.kernels import Extras, Rounding
from tests.kernels.cases import ALGORITHMS, Case

HALF = [torch.bfloat16, torch.float16]
SGD = {"lr": 1.0, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, at NaN.


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_random_steps_match_float64(device, algorithm):
    for seed in range(12):
        case = Case(algorithm, seed, HALF[seed % 3 == 2], device).with_masters()
        if algorithm == "finish":
            case.average_weight = case.average_weight if case.alpha else 0.1
        case.check()
        rounded = [master.to(case.dtype) for master in case.tensors["master"]]
        assert_same(case.tensors["param"], rounded)
        if case.alpha:
            assert_same(case.tensors["slow"], case.tensors["master"])


@pytest.mark.parametrize("dtype", HALF)
def test_steps_too_small_for_the_weight_add_up(device, dtype):
    param, master = torch.ones(1, dtype=dtype, device=device), torch.ones(1, device=device)
    gap = torch.finfo(dtype).eps
    seen = []
    for _ in range(3):
        grad = torch.full_like(param, -gap / 4)
        kernels.sgd_([param], [grad], [], None, **SGD, extras=Extras(masters=[master]))
        seen.append((param.item(), master.item()))
    assert seen == [(1, 1 + gap / 4), (1, 1 + gap / 2), (1 + gap, 1 + 3 * gap / 4)]


@pytest.mark.parametrize("dtype", HALF)
def test_a_master_counts_only_where_it_rounds_to_its_weight(device, dtype):
    gap, inf, nan = torch.finfo(dtype).eps, math.inf, math.nan
    master_weight_value = [
        (1 + gap / 2, 1, 1 + gap / 2),  # A tie goes to the even neighbour.
        (1 + gap / 2, 1 + gap, 1 + gap),
        (1 + 3 * gap / 2, 1 + 2 * gap, 1 + 3 * gap / 2),
        (-(2.0**-140), 0, -(2.0**-140)),
        (3.4e38, inf, 3.4e38),
        (nan, 2, 2),
        (2, nan, nan),
    ]
    master, param, expected = torch.tensor(master_weight_value, device=device).T.contiguous()
    param = param.to(dtype)
    grad = torch.zeros_like(param)
    kernels.sgd_([param], [grad], [], None, **SGD, extras=Extras(masters=[master]))
    assert_same(master, expected)
    assert_same(param, expected.to(dtype))


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_a_skipped_step_changes_nothing(device, algorithm):
    case = Case(algorithm, 1, torch.bfloat16, device, [(9,)]).with_masters()
    case.alpha, case.average_weight, case.divisor = 0.5, 0.5, math.nan
    before = case.values()
    assert torch.equal(case.run(skip=1.0).values(), before)


@pytest.mark.parametrize("name", ["grad", "slow", "master", "exp_avg"])
def test_a_column_of_another_dtype(device, name):
    case = Case("sgd", 0, torch.bfloat16, device, [(9,)]).with_masters()
    case.alpha, case.o["momentum"] = 0.5, 0.9
    dtype = {"grad": torch.float32, "master": torch.float64}.get(name, torch.bfloat16)
    case.tensors[name] = [case.tensors[name][0].to(dtype)]
    case.check()


def test_masters_and_stochastic_rounding_are_refused_together():
    case = Case("adam", 0, torch.bfloat16, "cpu", [(9,)]).with_masters()
    case.rounding = Rounding([0], 1)
    with pytest.raises(ValueError, match="masters"):
        case.run()
