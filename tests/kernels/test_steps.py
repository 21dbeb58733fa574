"""Each set of kernels against float64."""

import math

import pytest
import torch

from hydra_optim import kernels
from hydra_optim.kernels import Column, Formula, Pass
from tests.kernels.cases import ALGORITHMS, SHAPES, Case, channels_last

DTYPES = [torch.float32, torch.bfloat16, torch.float32, torch.float16]
FEW = [(0,), (7,), (5, 37, 3, 4)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, at NaN.


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_random_steps_match_float64(device, algorithm):
    for seed in range(20):
        Case(algorithm, seed, DTYPES[seed % 4], device).check()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_float64_stays_float64(device, algorithm):
    Case(algorithm, 0, torch.float64, device, FEW).check()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_nan_goes_where_it_goes_in_float64(device, algorithm):
    case = Case(algorithm, 5, torch.bfloat16, device, [(9,), (3,)])
    case.o |= {"amsgrad": True, "max_norm": True}
    case.tensors["grad"][0][4] = math.nan
    case.check()
    assert case.tensors["exp_avg" if algorithm == "lion" else "param"][0][4].isnan()


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_a_skipped_step_changes_nothing(device, algorithm):
    case = Case(algorithm, 1, torch.bfloat16, device, [(9,)])
    case.alpha, case.average_weight, case.divisor = 0.5, 0.5, math.nan
    case.steps.zero_()
    before, norms = case.values(), case.norms.clone()
    assert torch.equal(case.run(skip=1.0).values(), before)
    assert torch.equal(case.norms, norms)
    taken, plain = (Case(algorithm, 1, torch.bfloat16, device, [(9,)]) for _ in range(2))
    assert torch.equal(taken.run(skip=False).values(), plain.run().values())


@pytest.mark.parametrize("algorithm", ["lamb", "novograd"])
def test_a_shard_steps_by_the_norms_of_the_whole(device, algorithm):
    shard, whole = (Case(algorithm, 0, torch.float32, device, [(9,)]) for _ in range(2))
    whole.tensors = {name: [column[0].repeat(4)] for name, column in whole.tensors.items()}
    for case in (shard, whole):
        case.o |= {"use_nvlamb": True, "max_norm": False}
    expected, _ = whole.expected()
    calls = []
    shard.run(whole=lambda norms: calls.append(norms) or 2 * norms)
    torch.testing.assert_close(shard.tensors["param"][0].cpu(), expected["param"][0][:9].float())
    assert len(calls) == 1


@pytest.mark.parametrize("zero", [["param"], ["grad", "exp_avg"]])
def test_lambs_ratio_is_one_if_a_norm_is_zero(device, zero):
    case = Case("lamb", 0, torch.float32, device, [(9,)])
    case.o |= {"use_nvlamb": True, "weight_decay": 0}
    for name in zero:
        case.tensors[name][0].zero_()
    case.check()


@pytest.mark.parametrize(
    ("decoupled", "params", "moments"),
    [
        (True, [3, 4, 2, 3, 2], [0, 2, 4, 4, -1]),
        (False, [3, 5, 3, 3, 3], [0.25, 2.25, 4.25, 4.25, -0.75]),
    ],
)
def test_lion_by_hand(device, decoupled, params, moments):
    """Without the decay, the blends of moment and gradient are 0, -2, 2, 0 and 1."""
    lists = {
        Column.MOMENT: [0, 6, 6, 8, -3],
        Column.GRAD: [0, -10, -2, -8, 5],
        Column.PARAM: [4] * 5,
    }
    columns = {c: [torch.tensor(values, device=device).float()] for c, values in lists.items()}
    formula = Formula(beta1=0.5, grad_weight=0.5, beta2=0.75)
    kernels.elementwise_(Pass.LION, columns, formula, lr=1, weight_decay=0.25, decoupled=decoupled)
    assert columns[Column.PARAM][0].tolist() == params
    assert columns[Column.MOMENT][0].tolist() == moments


def test_adam_without_bias_correction_needs_no_steps(device):
    names = Column.PARAM, Column.GRAD, Column.MOMENT, Column.SQUARE
    columns = {column: [torch.full((1,), 4.0, device=device)] for column in names}
    formula = Formula(beta1=0.5, grad_weight=1, beta2=0)
    kernels.elementwise_(Pass.ADAM, columns, formula, lr=1, weight_decay=0, decoupled=True)
    assert columns[Column.PARAM][0].item() == 4 - 6 / 4


@pytest.mark.parametrize(
    ("kind", "names", "message"),
    [
        (Pass.NORM, "PARAM", "not an elementwise"),
        (Pass.LION, "PARAM GRAD", r"needs the columns \['PARAM', 'MOMENT', 'GRAD'\]"),
        (Pass.LION, "PARAM GRAD MOMENT SQUARE", "needs the columns"),
        (Pass.ADAM, "PARAM GRAD MOMENT SQUARE", "needs `steps`"),
    ],
)
def test_an_elementwise_step_refuses_what_does_not_fit_its_pass(kind, names, message):
    columns = {Column[name]: [torch.ones(1)] for name in names.split()}
    formula = Formula(bias_correction=True)
    with pytest.raises(ValueError, match=message):
        kernels.elementwise_(kind, columns, formula, lr=1, weight_decay=0, decoupled=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [2, math.inf])
def test_norms(device, dtype, order):
    generator = torch.Generator().manual_seed(0)
    tensors = [channels_last(300 * torch.randn(shape, generator=generator)) for shape in SHAPES]
    tensors += [torch.tensor([math.nan, 1.0]), torch.tensor([1.0, -math.inf])]
    tensors = [tensor.to(device, dtype) for tensor in tensors]
    tensors.insert(2, tensors[5][::2])
    expected = [t.double().norm(order).item() if t.numel() else 0 for t in tensors]
    actual = kernels.norms(tensors, max_norm=order == math.inf)
    assert actual.dtype == torch.float32
    assert actual.tolist() == pytest.approx(expected, rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("setting", ["auto", "torch"])
def test_the_norm_of_a_long_tensor_is_accurate(monkeypatch, setting):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", setting)
    norm = kernels.norms([torch.full((4000, 4000), 0.1)])
    assert norm.item() == pytest.approx(400, rel=2e-6)


@pytest.mark.parametrize("shapes", [[], [(0,)]])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_there_may_be_no_elements(device, algorithm, shapes):
    case = Case(algorithm, 0, torch.float32, device, shapes).run()
    assert kernels.norms(case.tensors["grad"]).tolist() == [0] * len(shapes)


def test_autograd_learns_of_what_was_changed(device):
    case = Case("adam", 0, torch.float32, device, [(9,)])
    param, grad = case.tensors["param"][0].requires_grad_(), case.tensors["grad"][0]
    version, loss = grad._version, (param * param).sum()
    kernels.finish_([param], kernels.Extras(averages=case.tensors["average"], average_weight=0.5))
    loss.backward(retain_graph=True)
    case.run()
    assert grad._version == version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
