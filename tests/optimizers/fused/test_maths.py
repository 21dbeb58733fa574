"""Every back end against the float64 formulas, and the formulas against hand and timm."""

import pytest
import timm.optim
import torch

from hydra_optim.optimizers import fused
from hydra_optim.optimizers.step_inputs import StepInputs
from hydra_optim.optimizers.update import chained
from hydra_optim.optimizers.update.backends import skips_on_device
from tests.optimizers.fused.helpers import (
    ALGORITHMS,
    Backend,
    Run,
    assert_near,
    forbid_syncs,
    give_gradients,
    make_groups,
    make_params,
)

VARIANTS = [
    *((algorithm, {}) for algorithm in ALGORITHMS),
    ("adam", {"adam_w_mode": False}),
    ("adam", {"betas": [0, 0.99]}),
    ("sgd", {"nesterov": True}),
    ("sgd", {"dampening": 0.3}),
    ("sgd", {"momentum": 0}),
    ("lamb", {"adam_w_mode": False}),
    ("lamb", {"bias_correction": False}),
    ("lamb", {"grad_averaging": False}),
    ("lamb", {"grad_averaging": False, "adam_w_mode": False}),
    ("lamb", {"use_nvlamb": True}),
    ("lamb", {"max_grad_norm": None}),
    ("lamb", {"max_grad_norm": 0.1}),
    ("novograd", {"betas": (0.95, 0.98)}),
    ("novograd", {"betas": (0, 0)}),
    ("novograd", {"reg_inside_moment": True}),
    ("novograd", {"bias_correction": False}),
    ("novograd", {"grad_averaging": False}),
    ("novograd", {"norm_type": 0}),
    ("novograd", {"init_zero": True}),
]
OURS = ["lamb", "novograd"]


@pytest.mark.parametrize(("algorithm", "options"), VARIANTS, ids=str)
def test_steps_follow_the_formulas(backend, algorithm, options):
    run = Run(algorithm, backend, **options)
    for step in range(1, 5):
        run.step(step)
    run.check()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_parameter_counts_only_the_steps_on_which_it_had_a_gradient(backend, algorithm):
    run = Run(algorithm, backend)
    for step, missing in enumerate([range(7), [3, 4, 5, 6], [0], [], [1, 5], [0, 1, 2, 3], []]):
        run.step(step, missing)
    run.check()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.005), (torch.float64, 2e-7)]
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_other_precisions(backend, algorithm, dtype, tolerance):
    if backend.name == "apex" and (algorithm, dtype) != ("adam", torch.bfloat16):
        dtype, tolerance = torch.float16, 0.005  # The only other one that it takes.
    # Unclipped, since the square of a clipped gradient is below fp16's range.
    options = {"max_grad_norm": None} if (algorithm, dtype) == ("lamb", torch.float16) else {}
    run = Run(algorithm, backend, dtype, **options)
    for step in (1, 3, 5):
        run.step(step)
    run.check(tolerance)


def test_the_size_of_lambs_batches_does_not_matter(native, monkeypatch):
    monkeypatch.setattr(chained, "SCRATCH", 100)
    run = Run("lamb", native)
    for step in range(3):
        run.step(step)
    run.check()


@pytest.mark.parametrize("algorithm", OURS)
def test_parameters_with_gaps_or_no_elements(native, algorithm):
    run = Run(algorithm, native)
    for param in run.params[0], run.params[2], run.params[6]:
        param.data = param.data.repeat_interleave(2, dim=1)[:, ::2]
    empty = torch.nn.Parameter(torch.zeros(0, 3, device=native.device))
    empty.grad = torch.zeros_like(empty)
    run.optimizer.param_groups[0]["params"].append(empty)
    for step in range(3):
        run.step(step)
    run.check()


@pytest.mark.parametrize("algorithm", OURS)
def test_a_change_of_memory_format_during_training(backend, algorithm):
    run = Run(algorithm, backend)
    run.step(1)
    run.params[1].data = run.params[1].data.contiguous()
    run.step(2)
    run.check()


@pytest.mark.parametrize("algorithm", OURS)
def test_a_gradient_scale_divides_the_gradients(native, algorithm):
    run = Run(algorithm, native)
    assert skips_on_device(run.optimizer, "nearest")
    for step, divisor in enumerate([4.0, 2.0, 1.0, 1000.0]):
        run.step(step, divisor=divisor)
    run.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("algorithm", OURS)
def test_a_step_with_found_inf_changes_nothing_even_as_the_first(native, algorithm, dtype):
    skipping, plain = Run(algorithm, native, dtype), Run(algorithm, native, dtype)
    for step in (1, 3):
        for param in skipping.params:
            param.grad = torch.full_like(param, torch.nan)
        scale, found = torch.tensor([torch.nan, 1], device=native.device)
        skipping.optimizer.step(inputs=StepInputs(grad_scale=scale, found_inf=found))
        skipping.step(step)
        plain.step(step)
    torch.testing.assert_close(skipping.params, plain.params, rtol=0, atol=0)
    states = [run.optimizer.state_dict()["state"] for run in (skipping, plain)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("lamb", {"adam_w_mode": False}),
        ("lamb", {"grad_averaging": False}),
        ("novograd", {"reg_inside_moment": True}),
        ("novograd", {"betas": (0, 0.9)}),
    ],
)
def test_forms_that_a_chained_kernel_cannot_scale_are_scaled_too(native, algorithm, options):
    run = Run(algorithm, native, **options)
    for step, divisor in enumerate([4.0, 2.0]):
        run.step(step, divisor=divisor)
    run.check()


def test_novograd_in_fp16_survives_a_rate_beyond_its_range(native):
    param = torch.nn.Parameter(torch.ones(3, dtype=torch.float16, device=native.device))
    param.grad = torch.zeros_like(param)  # So the rate is lr / eps.
    fused.fused_novograd([param], lr=0.1, backend="native").step()
    assert param.tolist() == [1, 1, 1]


def test_first_steps_by_hand(backend):
    def after_one_step(factory, **options):
        param = torch.nn.Parameter(torch.tensor([3.0, 4.0], device=backend.device))
        param.grad = torch.tensor([6.0, -8.0], device=backend.device)
        factory([param], lr=0.1, weight_decay=0.5, backend=backend.name, **options).step()
        return param.tolist()

    # The update is sign(grad) + 0.5 * (3, 4) = (2.5, 1), rescaled to the length 0.1 * 5.
    rate = 0.5 / 7.25**0.5
    assert after_one_step(fused.fused_lamb) == pytest.approx([3 - 2.5 * rate, 4 - rate], abs=1e-5)
    # The norm starts at 10 and is corrected to 10 / sqrt(1 - 0.75) = 20.
    expected = [3 - 0.1 * (6 / 20 + 1.5), 4 - 0.1 * (-8 / 20 + 2)]
    assert after_one_step(fused.fused_novograd, betas=(0.9, 0.75)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("algorithm", "options", "peer", "peer_options"),
    [
        ("lamb", {}, timm.optim.Lamb, {}),
        ("lamb", {"use_nvlamb": True}, timm.optim.Lamb, {"always_adapt": True}),
        (
            "novograd",
            {"reg_inside_moment": True, "bias_correction": False, "grad_averaging": False},
            timm.optim.NvNovoGrad,
            {"betas": (0.9, 0.999)},
        ),
    ],
)
def test_timm_agrees_where_it_has_the_same_form(algorithm, options, peer, peer_options):
    run, params = Run(algorithm, Backend("native", "cpu"), **options), make_params("cpu")
    optimizer = peer(make_groups(params), lr=0.05, **peer_options)
    for step in range(4):
        run.step(step)
        give_gradients(params, step)
        optimizer.step()
    for ours, theirs in zip(run.params, params, strict=True):
        assert_near(ours, theirs, 2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("algorithm", OURS)
def test_no_step_waits_for_the_gpu(algorithm, scaled):
    run = Run(algorithm, Backend("native", "cuda"))
    give_gradients(run.params, 1)
    scale, found = torch.tensor([2.0, 0], device="cuda")
    inputs = StepInputs(grad_scale=scale, found_inf=found) if scaled else None
    with forbid_syncs():
        run.optimizer.step(inputs=inputs)
        run.optimizer.step(inputs=inputs)
    assert run.optimizer.state[run.params[0]]["step"] == 2
