"""`weight_rounding`: half-precision weights end where fp32 ones do."""

import copy
import pickle

import pytest
import schedulefree
import timm.optim
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from tests.helpers import (
    SGD,
    Net,
    assert_identical,
    build,
    loss_at,
    model_of,
    through_a_file,
    train,
    unit_step,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

BF16, FP16 = torch.bfloat16, torch.float16
WITH_A_KERNEL = ["adamw", "adam", "sgd", "lion", "lamb", "novograd", "fusedlamb", "fusednovograd"]


@pytest.fixture(params=["auto", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", request.param)


def mean_after(steps, gradient, dtype, cfg):
    """Of 4096 weights that start at 1."""
    model = model_of({"w": [64, 64]}).to(dtype)
    optimizer = hydra_optim.build_optimizer(model, cfg)
    for _ in range(steps):
        unit_step(model, optimizer, gradient)
    return model.w.double().mean().item()


@pytest.mark.parametrize(
    ("rounding", "mean"),
    [("auto", 0.958), ("stochastic", 0.958), ("master", 0.958), ("nearest", 1)],
)
def test_small_updates_reach_bf16_weights(rounding, mean):
    # 200 steps of 2e-4, and of 1e-5 of decay.
    node = {"_target_": torch.optim.AdamW, "lr": 2e-4, "weight_decay": 0.05}
    found = mean_after(200, 1.0, BF16, {"optimizer": node, "weight_rounding": rounding})
    assert found == pytest.approx(mean, abs=2e-3 if rounding == "master" else 7e-4)


@pytest.mark.parametrize("rounding", ["auto", "master"])
def test_a_small_gradients_square_does_not_underflow_in_fp16(rounding):
    cfg = {"optimizer": {"_target_": torch.optim.Adam, "lr": 2e-4}, "weight_rounding": rounding}
    assert mean_after(200, 1e-4, FP16, cfg) == pytest.approx(0.96, abs=5e-4)


def test_a_second_moment_decays_although_each_step_is_below_its_spacing():
    model = model_of({"w": [64, 64]}).to(BF16)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": torch.optim.Adam})
    for step in range(301):
        unit_step(model, optimizer, float(step == 0))
    square = optimizer.state[model.w]["exp_avg_sq"]
    assert square.dtype == BF16
    assert square.double().mean().item() == pytest.approx(1e-3 * 0.999**300, rel=5e-3)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", WITH_A_KERNEL)
def test_on_average_it_equals_the_class_in_fp32(name, dtype):
    cfg = hydra_optim.compose(f"optimizer={name}", "optimizer.weight_decay=0.1")
    cfg.optimizer.lr = 1e-2 if "novograd" in name else 1e-4
    expected = 1 - mean_after(40, 0.5, torch.float32, cfg)
    assert expected > 3e-3
    assert 1 - mean_after(40, 0.5, dtype, cfg) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(
    "overrides",
    [
        ("optimizer=adamw", "+optimizer.amsgrad=true"),
        ("optimizer=adam", "optimizer.weight_decay=0.1", "+optimizer.maximize=true"),
        ("optimizer=momentum", "+optimizer.dampening=0.3"),
        ("optimizer=momentum", "optimizer.momentum=0"),
        ("optimizer=lamb", "+optimizer.always_adapt=true", "+optimizer.max_grad_norm=0.1"),
        ("optimizer=novograd", "+optimizer.grad_averaging=true"),
    ],
    ids=" ".join,
)
def test_fp32_weights_beside_bf16_ones_train_as_under_the_class_itself(overrides, kernels):
    mixed = Net()
    mixed.extra = nn.Linear(2, 2).to(BF16)
    (model, optimizer), (twin, reference) = build(*overrides, model=mixed), build(*overrides)
    assert type(optimizer) is type(reference)
    train(model, optimizer, range(5))
    train(twin, reference, range(5))
    del model.extra
    torch.testing.assert_close(weights(model), weights(twin), rtol=1e-4, atol=1e-5)
    assert optimizer.state[model.head.bias].keys() == reference.state[twin.head.bias].keys()


@pytest.mark.parametrize("rounding", ["auto", "master"])
@pytest.mark.parametrize("alone", [False, True])
def test_lookaheads_sync_keeps_small_updates(rounding, alone):
    # Each step takes one spacing of bf16, and each sync keeps a tenth of it.
    model, spacing = model_of({"w": [64, 64]}).to(BF16), 2**-8
    if alone and rounding == "master":
        cfg = {"optimizer": {**SGD, "lr": spacing}, "weight_rounding": rounding}
        optimizer = hydra_optim.Lookahead(hydra_optim.build_optimizer(model, cfg), 1, 0.1)
    elif alone:
        optimizer = hydra_optim.Lookahead(torch.optim.SGD(model.parameters(), spacing), 1, 0.1)
    else:
        cfg = {"optimizer": {**SGD, "lr": spacing}, "lookahead": {"k": 1, "alpha": 0.1}}
        optimizer = hydra_optim.build_optimizer(model, cfg | {"weight_rounding": rounding})
    for _ in range(50):
        unit_step(model, optimizer)
    assert 1 - model.w.double().mean().item() == pytest.approx(5 * spacing, rel=0.03)


def test_the_bits_follow_the_name_and_leave_torchs_generator_alone(kernels):
    ends = []
    for shapes in ({"a": [500], "b": [500]}, {"c": [3], "b": [500], "a": [500]}):
        model = model_of(shapes).to(BF16)
        optimizer = hydra_optim.build_optimizer(model, {"optimizer": {**SGD, "lr": 1e-3}})
        before = torch.get_rng_state()
        unit_step(model, optimizer)
        assert torch.equal(before, torch.get_rng_state())
        ends.append({"a": model.a, "b": model.b})
    assert_identical(*ends)
    assert not torch.equal(model.a, model.b)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("override", ["optimizer=sgd", "optimizer=lamb", "weight_rounding=master"])
def test_a_copy_goes_on_as_the_original_does(override, clone):
    model, optimizer = build(override, model=Net().to(BF16))
    train(model, optimizer, range(2))
    twin, copied = clone((model, optimizer))
    train(model, optimizer, range(2, 4))
    train(twin, copied, range(2, 4))
    assert_identical(model, twin)


@pytest.mark.parametrize(
    ("overrides", "culprit"),
    [
        (("optimizer=rmsprop",), "RMSprop"),
        (("optimizer=lion", "+optimizer.caution=true"), "Lion with caution"),
        (("optimizer=lamb", "+optimizer.trust_clip=true"), "Lamb with trust_clip"),
    ],
)
def test_without_a_kernel_master_is_advised(overrides, culprit):
    with pytest.warns(OptimWarning, match=f"{culprit} will lose.*weight_rounding=master") as caught:
        train(*build(*overrides, model=Net().to(BF16)), range(2))
    assert len(caught) == 1
    with pytest.raises(ConfigError, match=f"no kernel for {culprit}"):
        build(*overrides, "weight_rounding=stochastic", model=Net().to(BF16))
    build(*overrides, "weight_rounding=nearest", model=Net().to(BF16))


@pytest.mark.parametrize("rounding", ["auto", "stochastic", "master"])
def test_fp32_weights_get_the_very_class(rounding):
    assert type(build("optimizer=lion", f"weight_rounding={rounding}")[1]) is timm.optim.Lion


@pytest.mark.parametrize("rounding", ["auto", "master"])
def test_a_cast_after_the_build_trains_as_one_before_it(rounding):
    late, early = (build(f"weight_rounding={rounding}", model=m) for m in (Net(), Net().to(BF16)))
    late[0].to(BF16)
    for model, optimizer in (late, early):
        train(model, optimizer, range(3))
    assert_identical(late[0], early[0])


def test_a_late_cast_under_a_class_without_a_kernel_is_warned_of():
    model, optimizer = build("optimizer=rmsprop")
    with pytest.warns(OptimWarning, match="RMSprop will lose small updates") as caught:
        train(model.to(BF16), optimizer, range(2))
    assert len(caught) == 1


def test_sparse_gradients_reach_bf16_weights():
    model = nn.Embedding.from_pretrained(torch.ones(3, 4096), freeze=False, sparse=True).to(BF16)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": {**SGD, "lr": 1e-3}})
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert model.weight.double().mean(1).tolist() == pytest.approx([1, 0.999, 1], abs=1e-4)


@pytest.mark.parametrize(
    "target",
    [timm.optim.Lion, timm.optim.Adafactor, torch.optim.Adagrad, schedulefree.AdamWScheduleFree],
)
def test_masters_train_as_fp32_weights_do_and_resume(target):
    cfg = {"optimizer": {"_target_": target, "lr": 1e-3}, "weight_rounding": "master"}
    cfg |= {"lookahead": {"k": 2}, "weight_average": {"decay": 0.5}}
    ends = []
    for dtype in (BF16, torch.float32):
        model, saved = model_of({"w": [4, 4]}).to(dtype), None
        for gradients in ([1.0, 0.5, -0.25], [2.0, 0.5, 1.0, 1.0]):
            optimizer = hydra_optim.build_optimizer(model, cfg)
            if saved:
                optimizer.load_state_dict(saved)
            getattr(optimizer, "train", lambda: None)()
            for gradient in gradients:
                unit_step(model, optimizer, gradient)
            saved = through_a_file(optimizer.state_dict())
        assert optimizer.param_groups[0]["params"][0] is model.w
        ends.append({"master_weight": model.w.detach()} | saved["state"][0])
    torch.testing.assert_close(*ends, rtol=1e-6, atol=1e-9)


def test_a_weight_that_is_set_between_steps_wins_over_its_master():
    model = model_of({"w": [2]}).to(BF16)
    cfg = {"optimizer": {**SGD, "lr": 2**-10}, "weight_rounding": "master"}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    unit_step(model, optimizer)
    model.w.data[0] = 0.5
    unit_step(model, optimizer)
    master = optimizer.state_dict()["state"][0]["master_weight"]
    assert master.tolist() == [0.5 - 2**-10, 1 - 2**-9]


def test_masters_under_a_closure_and_under_lbfgs():
    (model, optimizer), (twin, reference) = (
        build("weight_rounding=master", model=Net().to(BF16)) for _ in range(2)
    )
    for step in range(3):
        optimizer.step(lambda step=step: (optimizer.zero_grad(), loss_at(model, step).backward()))
    train(twin, reference, range(3))
    assert_identical(model, twin)

    model = model_of({"w": [1]}).to(BF16)
    cfg = {"optimizer": torch.optim.LBFGS, "weight_rounding": "master"}
    optimizer = hydra_optim.build_optimizer(model, cfg)

    def closure():
        optimizer.zero_grad()
        loss = (model.w.float() - 3).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert model.w.item() == 3


def test_second_derivatives_cannot_go_through_masters():
    with pytest.raises(ConfigError, match="through the weights themselves"):
        build("optimizer=adahessian", "weight_rounding=master", model=Net().to(BF16))
