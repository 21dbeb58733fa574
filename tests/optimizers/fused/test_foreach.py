import math

import pytest
import torch

from hydra_optim.kernels import foreach
from tests.kernels.cases import Case
from tests.optimizers.fused.helpers import assert_near, forbid_syncs

PRIVATE_SIGNATURES = {
    "_fused_adam_": "self grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps lr beta1 beta2 "
    "weight_decay eps amsgrad maximize grad_scale found_inf",
    "_fused_sgd_": "self grads momentum_buffer_list weight_decay momentum lr dampening nesterov "
    "maximize is_first_step grad_scale found_inf",
    "_foreach_norm.Scalar": "self ord dtype",
    "_foreach_add_.List": "self other alpha",
    "_foreach_addcmul_.Scalar": "self tensor1 tensor2 value",
    "_foreach_clamp_max_.Scalar": "self scalar",
    "_foreach_clamp_min_.Scalar": "self scalar",
    "_foreach_copy_": "self src non_blocking",
    "_foreach_lerp_.Scalar": "self tensors1 weight",
    "_foreach_mul.Scalar": "self scalar",
    "_foreach_mul_.Tensor": "self other",
}


@pytest.mark.parametrize(("name", "arguments"), PRIVATE_SIGNATURES.items())
def test_torchs_private_functions_are_as_we_know_them(name, arguments):
    function, _, overload = name.partition(".")
    advice = f"torch {torch.__version__} changed torch.{function}: update kernels/operators.py"
    assert hasattr(torch, function), advice
    schema = getattr(getattr(torch.ops.aten, function), overload or "default")._schema
    assert [argument.name for argument in schema.arguments] == arguments.split(), advice


FOREACH = [name.partition(".")[0] for name in PRIVATE_SIGNATURES if "foreach" in name]


@pytest.mark.parametrize("gone", FOREACH)
def test_a_multi_tensor_operator_may_be_gone(native, monkeypatch, gone):
    monkeypatch.delattr(torch, gone)

    def tensors(*values):
        return [torch.tensor(value, device=native.device).float() for value in values]

    def values():
        return [tensor.tolist() for tensor in ours]

    ours, ones = tensors([3, -4], [12]), tensors([1, 1], [1])
    assert [foreach.total_norm(ours, order).item() for order in (1, 2, math.inf)] == [19, 13, 12]
    foreach.scale_(ours, torch.tensor(2.0, device=native.device))
    foreach.clamp_(ours, 7)
    assert values() == [[6, -7], [7]]
    foreach.add_(ours, foreach.scaled(ones, 4), 0.5)
    foreach.add_scaled_(ours, ones, *tensors([1, 2]))
    assert values() == [[9, -4], [11]]
    foreach.pull_(ones, ours, 0.5)
    foreach.multiply_(ours, 2)
    assert values() == [[10, -3], [12]]

    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", "torch")
    case = Case("novograd", 0, torch.float32, native.device)
    case.o["max_norm"] = True
    case.check()


@pytest.mark.parametrize(
    ("gone", "chains", "fusable"),
    [
        ("_fused_adam_", False, ["sgd"]),
        ("_fused_adamw_", False, ["sgd"]),
        ("_fused_sgd_", False, ["adam"]),
    ],
)
def test_a_fused_operator_that_is_gone_is_not_offered(monkeypatch, gone, chains, fusable):
    assert foreach.has_fused_operators()
    monkeypatch.delattr(torch, gone)
    assert foreach.has_fused_operators() == chains
    assert [kind for kind in ("adam", "sgd") if foreach.can_fuse([torch.ones(2)], kind)] == fusable


def assorted(device):
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(4, 6, 5, 3, generator=generator).to(device)
    return [
        base.clone(),
        base.contiguous(memory_format=torch.channels_last),
        base.clone()[:, ::2],
        base.bfloat16(),
        base.half(),
        base.double(),
        base[0, 0, 0, 0].clone(),
        base[0, 0, 0].clone(),
        base.flatten()[::7].clone(),
        base.new_zeros(0, 3),
    ]


def repeated_sparse(device):
    """Dense, this is (7, 0, -1)."""
    return torch.sparse_coo_tensor(
        [[0, 0, 2]], [3.0, 4.0, -1.0], (3,), device=device, check_invariants=True
    )


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_total_norm_of_assorted_tensors(native, order):
    tensors = [*assorted(native.device), repeated_sparse(native.device)]
    expected = torch.cat([t.to_dense().double().flatten() for t in tensors]).norm(order)
    norm = foreach.total_norm(tensors, order)
    assert norm.shape == () and norm.device == tensors[0].device
    assert norm.item() == pytest.approx(expected.item(), rel=1e-6)


def test_total_norm_does_not_overflow_fp16(native):
    norm = foreach.total_norm([torch.full((100,), 6e4, device=native.device).half()], 2)
    assert norm.dtype == torch.float32 and norm.item() == pytest.approx(6e5)


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_total_norm_shows_one_element_that_is_not_finite(native, order, bad):
    tensors = [torch.ones(100, device=native.device) for _ in range(3)]
    tensors[1][50] = bad
    assert not foreach.total_norm(tensors, order).isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_total_norm_is_accurate_on_a_large_tensor(dtype):
    tensor = torch.full((20_001_000,), 0.1, dtype=dtype)
    expected = tensor[0].item() * len(tensor) ** 0.5
    assert foreach.total_norm([tensor], 2).item() == pytest.approx(expected, rel=1e-5)
    tensor[0] = 5
    assert foreach.total_norm([tensor], math.inf) == 5


def test_scale(native):
    tensors, sparse = assorted(native.device), repeated_sparse(native.device)
    foreach.scale_([*tensors, sparse], torch.tensor(0.3, device=native.device))
    for scaled, before in zip(tensors, assorted(native.device), strict=True):
        rounding = max(1e-6, torch.finfo(scaled.dtype).eps)
        torch.testing.assert_close(scaled.double(), before.double() * 0.3, rtol=rounding, atol=1e-7)
    assert sparse.to_dense().tolist() == pytest.approx([2.1, 0, -0.3])


def test_scale_by_a_factor_below_the_range_of_fp16(native):
    tensor = torch.full((3,), 1e4, device=native.device).half()
    foreach.scale_([tensor], torch.tensor(1e-8, device=native.device))
    assert tensor.tolist() == pytest.approx([1e-4] * 3, rel=1e-3)


def test_clamp(native):
    tensors, sparse = assorted(native.device), repeated_sparse(native.device)
    foreach.clamp_([*tensors, sparse], 0.5)
    torch.testing.assert_close(tensors, [t.clamp(-0.5, 0.5) for t in assorted(native.device)])
    assert sparse.to_dense().tolist() == [0.5, 0, -0.5]


def test_pull(native):
    slow, fast = assorted(native.device), [3 * tensor for tensor in assorted(native.device)]
    foreach.pull_(slow, fast, 0.25)
    torch.testing.assert_close(slow, [1.5 * tensor for tensor in assorted(native.device)])
    torch.testing.assert_close(fast, slow, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_what_cannot_be_fused(kind):
    plain = torch.zeros(4, 4, 2, 2)
    assert foreach.can_fuse([plain, plain.contiguous(memory_format=torch.channels_last)], kind)
    for other in plain[::2], plain.to("meta"), plain.cfloat(), plain.to_sparse():
        assert not foreach.can_fuse([plain, other], kind)


@pytest.mark.parametrize("dtype", foreach.FLOATS, ids=str)
@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_what_can_be_fused_gives_the_plain_result(native, kind, dtype):
    def train(**options):
        generator = torch.Generator().manual_seed(0)
        param = torch.randn(1001, generator=generator).to(native.device, dtype)
        if options.get("fused") and not foreach.can_fuse([param], kind):
            pytest.skip("not fused")
        if kind == "adam":
            optimizer = torch.optim.AdamW([param], lr=0.1, eps=1e-3, **options)
        else:
            optimizer = torch.optim.SGD([param], lr=0.1, momentum=0.9, **options)
        for _ in range(3):
            param.grad = (torch.rand(1001, generator=generator) + 0.5).to(param)
            optimizer.step()
        return param

    assert_near(train(fused=True), train(foreach=False), 8 * torch.finfo(dtype).eps)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    tensors, others = assorted("cuda"), assorted("cuda")
    with forbid_syncs():
        foreach.scale_(tensors, 1 / foreach.total_norm(tensors, 2))
        foreach.clamp_(tensors, 0.01)
        foreach.pull_(others, tensors, 1.0)
        largest = foreach.total_norm(others, math.inf)
    assert largest.item() == pytest.approx(0.01, rel=0.01)


@pytest.mark.gpu
def test_tensors_on_several_devices():
    tensors = [torch.tensor([3.0], device="cuda"), torch.tensor([4.0])]
    foreach.scale_(tensors, 1 / foreach.total_norm(tensors, 2))
    assert [tensor.item() for tensor in tensors] == pytest.approx([0.6, 0.8])
