"""Which set runs, and that tensors which C and Triton cannot take are still stepped rightly."""

import logging

import pytest
import torch

from hydra_optim import ConfigError, kernels
from hydra_optim.kernels import Rounding, choice, reference
from tests.kernels.cases import ALGORITHMS, Case, channels_last

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHAPES = [(7,), (4, 6, 3, 5), (9, 2)]
SGD = {"lr": 0.5, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}


class Subclass(torch.Tensor):
    pass


def with_gaps(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def shifted(tensor):
    """At an address that is no multiple of 16, as a view of DDP's bucket may be."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


ODDITIES = {
    "gaps": with_gaps,
    "another order": channels_last,
    "reversed axes": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "subclass": lambda t: t.as_subclass(Subclass),
    "float64": lambda t: t.double(),
    "lazily negated": torch._neg_view,
    "shifted": shifted,
}


@pytest.fixture
def rows_of_reference(monkeypatch):
    """The shapes of the weights that reach the reference."""
    shapes, original = [], reference.buckets

    def buckets(work, factors):
        shapes.extend(tuple(param.shape) for param in work.params)
        return original(work, factors)

    monkeypatch.setattr(reference, "buckets", buckets)
    return shapes


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_tensor_among_plain_ones(device, oddity, rows_of_reference):
    for algorithm, name in zip(
        ALGORITHMS, ["exp_avg", "param", "grad", "param", "grad"], strict=True
    ):
        case = Case(algorithm, 2, torch.float32, device, SHAPES, torch.clone)
        case.o["use_nvlamb"] = True
        name = "grad" if oddity == "lazily negated" else name  # torch cannot write to these.
        case.tensors[name][1] = ODDITIES[oddity](case.tensors[name][1])
        case.check()
    if kernels.has_fast_kernels(device):
        assert set(rows_of_reference) == (set() if oddity == "shifted" else {SHAPES[1]})


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_plain_tensors_are_all_taken(device, dtype, layout, rows_of_reference):
    Case("adam", 0, dtype, device, SHAPES, layout).run()
    assert rows_of_reference == ([] if kernels.has_fast_kernels(device) else SHAPES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_with_masters_are_taken_unless_they_are_odd(device, dtype, rows_of_reference):
    case = Case("adam", 0, dtype, device, SHAPES, torch.clone).with_masters()
    case.alpha = 0.5
    case.tensors["master"][1] = with_gaps(case.tensors["master"][1])
    case.check()
    assert rows_of_reference == ([SHAPES[1]] if kernels.has_fast_kernels(device) else SHAPES)


def test_a_row_has_its_own_bits_whichever_set_takes_it(device):
    plain, mixed = (Case("finish", 0, torch.bfloat16, device, SHAPES) for _ in range(2))
    mixed.tensors["param"][1] = with_gaps(mixed.tensors["param"][1])
    for case in (plain, mixed):
        case.alpha, case.average_weight = 0.25, None
        case.rounding = Rounding([1, 2, 3], 4, [5, 6, 7])
    assert torch.equal(plain.run().values(), mixed.run().values())


def test_weights_that_share_memory_take_both_updates(device):
    memory, grad = torch.zeros(5000, device=device), torch.ones(3000, device=device)
    params = [memory[:3000], memory[2000:], memory[:2], memory[1:3]]
    kernels.sgd_(params, [grad, grad, grad[:2], grad[:2]], [], None, **SGD)
    assert memory.tolist() == [-1, -1.5, -1] + [-0.5] * 1997 + [-1] * 1000 + [-0.5] * 2000


def test_expanded_and_sparse_gradients(device):
    params = list(torch.zeros(2, 3, device=device))
    grads = [torch.ones(1).expand(3), torch.tensor([0.0, 2, 0]).to_sparse()]
    grads = [grad.to(device) for grad in grads]
    kernels.sgd_(params, grads, [], None, **SGD)
    assert [param.tolist() for param in params] == [[-0.5] * 3, [0, -1, 0]]
    assert kernels.norms([torch.tensor([3 + 4j], device=device)]).tolist() == [5]


def test_a_tensor_may_be_moved_between_steps(device):
    param, grad = torch.zeros(5, device=device), torch.ones(5, device=device)
    kernels.sgd_([param], [grad], [], None, **SGD)
    old, param.data, grad.data = param.data, torch.ones(9, device=device), grad.new_full((9,), 4)
    kernels.sgd_([param], [grad], [], None, **SGD)
    assert (old.tolist(), param.tolist()) == ([-0.5] * 5, [-1] * 9)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda grads: grads.pop(), "'param': 3, 'grad': 2"),
        (lambda grads: grads.append(grads.pop()[:1]), r"grad of shape \(9, 2\)"),
        (lambda grads: grads.append(grads.pop().view(2, 9)), r"grad of shape \(9, 2\)"),
        (lambda grads: grads.append(grads.pop().to("meta")), "on meta"),
        (lambda grads: grads.append(grads.pop().int()), "torch.int32"),
    ],
)
def test_lists_that_do_not_match_are_refused_before_any_change(device, spoil, message):
    case = Case("adam", 0, torch.float32, device, SHAPES, torch.clone)
    before = case.tensors["param"][0].clone()
    spoil(case.tensors["grad"])
    with pytest.raises(ValueError, match=message):
        case.run()
    assert torch.equal(case.tensors["param"][0], before)


def test_an_unknown_setting(monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", "tritn")
    with pytest.raises(ConfigError, match=r"HYDRA_OPTIM_KERNELS='tritn'.*'triton'"):
        kernels.has_fast_kernels(CPU)


def test_triton_takes_fp32_only_when_asked_for(use, monkeypatch):
    use("c")
    assert not kernels.has_fast_kernels(CUDA)
    pytest.importorskip("triton")
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", "triton")
    assert kernels.has_fast_kernels(CUDA)
    assert kernels.has_fast_kernels(CPU)
    assert not kernels.has_fast_kernels(torch.device("mps"))


def test_one_line_says_which_kernels_run(use, caplog):
    use("c")
    choice._decide.cache_clear()
    with caplog.at_level(logging.INFO, "hydra_optim"):
        for _ in range(2):
            kernels.norms([torch.ones(3)])
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith("Optimizer kernels on cpu: C (")
