"""Muon's step beside its classes. Shards are in test_muon_sharded.py."""

import copy

import pytest
import torch
from timm.optim import Muon
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, OptimWarning, build_optimizer
from hydra_optim.optimizers.update import matrices, muon
from tests.helpers import (
    assert_identical,
    composed,
    distributed_round_trip,
    model_of,
    through_a_file,
    unit_step,
    weights,
)
from tests.optimizers.muon_cases import (
    RATES,
    SPLITS,
    ByHand,
    Products,
    close,
    give_gradients,
    iterating_in_fp32,
    mixed_model,
    small_llama,
)

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
TORCHS = getattr(torch.optim, "Muon", None)
needs_torchs = pytest.mark.skipif(TORCHS is None, reason="this torch has no Muon")
HAS_NEWER_TIMM = "fallback_lr_scale" in Muon([torch.ones(1)]).defaults
newer_timm = pytest.mark.skipif(not HAS_NEWER_TIMM, reason="timm has changed this since")


class Subclass(Muon):
    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] *= 2
        super().step(closure)
        for group in self.param_groups:
            group["lr"] /= 2


def build(model, cls=Muon, keys=(), **options):
    node = {"_target_": cls, **RATES, **options}
    rules = {name: rule | {"optional": True} for name, rule in SPLITS.items()}
    return build_optimizer(model, {"optimizer": node, "group": rules, **dict(keys)})


def train(model, optimizer, steps, by_hand=None):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
        if by_hand:
            by_hand.step(step)


def states(model, optimizer):
    return {name: optimizer.state[weight] for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True, "momentum": 0.6, "betas": [0.5, 0.7]},
        {"ns_steps": 2, "adjust_lr_fn": "original"},
        {"ns_steps": 9, "ns_coefficients": "polar_express", "safety_factor": 1.02},
        {"ns_coefficients": [1.5, -0.5, 0.0], "adjust_lr_fn": "rms_to_rms"},
        {"ns_coefficients": [[3.0, -3.0, 1.0], [1.5, -0.5, 0.0]], "adjust_lr_fn": None},
        {"eps": 2.0},
        {"eps": 0.5, "scale_eps": True},
        {"conv_mode": "batched"},
        {"conv_mode": "batched", "normalize_spatial": False},
        pytest.param({"fallback_lr_scale": 0.3}, marks=newer_timm),
        {"algo": "adamuon"},
        {"algo": "adamuon", "conv_mode": "batched", "nesterov": True},
        {"algo": "adamuon", "adjust_lr_fn": "rms_to_rms", "betas": [0.5, 0.7]},
        {"algo": "adamuon", "adjust_lr_fn": "rsqrt_in", "conv_mode": "batched"},
        {"algo": "adamuon", "adjust_lr_fn": None},
    ],
    ids=str,
)
@iterating_in_fp32()
def test_weights_and_state_are_those_of_timms_class_on_each_piece(options):
    optimizer = build(model := mixed_model(), **options)
    train(model, optimizer, range(3), by_hand := ByHand(model, Muon, **options))
    by_hand.check(weights(model), states(model, optimizer))
    assert type(optimizer) is Muon


@needs_torchs
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.6, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 3, "ns_coefficients": [1.5, -0.5, 0.0], "eps": 2.0},
    ],
    ids=str,
)
@iterating_in_fp32()
def test_they_are_those_of_torchs_class(options):
    model = mixed_model()
    del model["conv"], model["up"], model["moe"]
    for layer in model.values():
        layer.bias = None
    optimizer = build(model, TORCHS, **options)
    train(model, optimizer, range(3), by_hand := ByHand(model, TORCHS, **options))
    by_hand.check(weights(model), states(model, optimizer))
    assert type(optimizer) is TORCHS


@pytest.mark.parametrize("cls", [Muon, pytest.param(TORCHS, marks=needs_torchs)])
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_in_bf16_the_iteration_differs_from_the_classes_only_by_its_rounding(
    cls, capability, monkeypatch
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model = nn.Sequential(*(nn.Linear(*sides, bias=False) for sides in [(24, 40), (40, 24)] * 2))
    optimizer, before = build(model, cls), weights(model)
    train(model, optimizer, range(3), by_hand := ByHand(model, cls))
    for name, expected in by_hand.weights.items():
        assert (weights(model)[name] - expected).norm() < 0.04 * (before[name] - expected).norm()


def test_a_cpu_without_bf16_products_multiplies_in_fp32_and_rounds_as_they_do(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    # With one number, no sum has an order.
    x = torch.linspace(0.01, 1, 200).bfloat16().view(-1, 1, 1)
    result = muon.newton_schulz(x.clone(), [(3.5, -4.75, 2.0)] * 3)
    for _ in range(3):
        gram = (x * x).double()
        polynomial = (-4.75 * gram + 2 * gram**2).bfloat16().double()
        x = ((3.5 + polynomial) * x.double()).bfloat16()
    assert result.dtype == torch.float32 and torch.equal(result, x.float())


@iterating_in_fp32()
def test_a_subclass_takes_its_own_step_on_each_piece():
    optimizer = build(model := mixed_model(), Subclass)
    train(model, optimizer, range(3), by_hand := ByHand(model, Subclass))
    by_hand.check(weights(model), states(model, optimizer))


@iterating_in_fp32()
def test_an_option_that_we_do_not_know_leaves_the_step_to_the_class():
    optimizer = build(model := mixed_model())
    optimizer.defaults["of_a_later_timm"] = 1
    with Products() as ours:
        train(model, optimizer, [2])
    with Products() as theirs:
        (by_hand := ByHand(mixed_model(), Muon)).step(2)
    by_hand.check(weights(model))
    assert ours.calls == theirs.calls
    with pytest.warns(OptimWarning, match="Muon with verbose will lose small updates"):
        build(mixed_model().bfloat16(), verbose=True)


@iterating_in_fp32()
def test_small_rounds_give_the_same_result(monkeypatch):
    monkeypatch.setattr(matrices, "ROUND", 70)
    optimizer = build(model := mixed_model())
    train(model, optimizer, range(3), by_hand := ByHand(model, Muon))
    by_hand.check(weights(model), states(model, optimizer))


def test_a_12_layer_llama_takes_a_tenth_of_timms_products_and_no_more_arithmetic():
    model = small_llama()
    optimizer = build_optimizer(model, composed("group=[muon,layer_decay]"))
    with Products() as ours:
        unit_step(model, optimizer)
    with Products() as timms:
        Muon([weight for weight in model.layers.parameters() if weight.ndim == 2]).step()
    assert (timms.calls, ours.calls) == (12 * 7 * 5 * 3, 2 * 5 * 3)  # there are two shapes
    assert ours.arithmetic == timms.arithmetic


@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"algo": "adamuon"}], ids=str)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@iterating_in_fp32()
def test_masters_train_as_fp32_weights_do(options, kernels, monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", kernels)
    model = mixed_model().bfloat16()
    optimizer = build(model, keys={"weight_rounding": "master"}, **options)
    train(model, optimizer, range(3), by_hand := ByHand(model, Muon, **options))
    found = {name: dict(entry) for name, entry in states(model, optimizer).items()}
    masters = {name: entry.pop("master_weight") for name, entry in found.items()}
    by_hand.check(masters, found)
    assert_identical(model, {name: master.bfloat16() for name, master in masters.items()})


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": True}, pytest.param({"algo": "adamuon"}, marks=newer_timm)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_follows_fp32_and_resumes_to_the_bit(options, dtype):
    model = mixed_model().to(dtype)
    optimizer, by_hand = build(model, **options), ByHand(model, Muon, **options)
    before = weights(model)
    train(model, optimizer, range(2), by_hand)
    resumed = build(twin := copy.deepcopy(model), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, range(2, 4), by_hand)
    train(twin, resumed, range(2, 4))
    assert_identical(model, twin)
    for name, weight in weights(model).items():
        moved = by_hand.weights[name] - before[name]
        assert (weight - by_hand.weights[name]).norm() < 0.35 * moved.norm(), name


@pytest.mark.parametrize("nesterov", [False, True])
def test_updates_below_bf16s_spacing_arrive_on_average(nesterov):
    """Each is about 1e-4, where the weights lie 4e-3 or more apart."""

    def moved(dtype, rounding="auto"):
        model = model_of({"matrix": [64, 64], "vector": [4096]}).to(dtype)
        node = {"_target_": Muon, "lr": 5e-4, "nesterov": nesterov, "momentum": 0.999}
        optimizer = build_optimizer(model, {"optimizer": node, "weight_rounding": rounding})
        signs = torch.randn(4096, generator=torch.Generator().manual_seed(0)).sign()
        for step in range(20):
            for weight in model.parameters():
                weight.grad = signs.view_as(weight).to(dtype)
            optimizer.step()
            if step == 0:  # from here, the momentum's steps are below its spacing too
                optimizer.state[model.matrix]["momentum_buffer"].copy_(model.matrix.grad / 2)
        momentum = optimizer.state[model.matrix]["momentum_buffer"]
        changes = [1 - model.matrix, 1 - model.vector, momentum - model.matrix.grad / 2]
        return [(change.flatten().float() * signs).mean().item() for change in changes]

    assert moved(torch.bfloat16) == pytest.approx(moved(torch.float32), rel=0.08)
    assert moved(torch.bfloat16, "nearest") == [0, 0, 0]


@iterating_in_fp32()
def test_clipping_skipping_lookahead_the_average_and_a_momentum_curve():
    keys = {
        "grad_clip": {"norm": 2.0},
        "lookahead": {"k": 2, "alpha": 0.5},
        "weight_average": {"decay": 0.75},
        "option_schedules": {"momentum": {"points": [[0, 0.5], [4, 0.9]]}},
    }
    optimizer = build(model := mixed_model(), keys=keys)
    scheduler = hydra_optim.build_scheduler(optimizer, keys, 4)
    by_hand, slow, average = ByHand(model, Muon), weights(model), weights(model)
    for step in range(4):
        if step == 1:
            model.qkv.weight.grad[0, 0] = torch.inf
            with pytest.warns(OptimWarning, match="skipped"):
                optimizer.step()
        train(model, optimizer, [step])
        scheduler.step()
        by_hand.optimizer.param_groups[0]["momentum"] = 0.5 + 0.1 * step
        by_hand.step(step, ((optimizer.grad_norm + 1e-6) / 2).reciprocal())
        for name, weight in by_hand.weights.items():
            if step % 2:
                weight.copy_(slow[name].lerp_(weight, 0.5))
            average[name].lerp_(weight, 0.25)
    by_hand.check(weights(model), states(model, optimizer.optimizer))
    with hydra_optim.eval_weights(optimizer):
        close(weights(model), average, "average")


def test_a_timed_freeze_holds_the_momentum_and_the_monitor_sees_each_step():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    rules = {"late": {"select": {"name": "1"}, "freeze_until": 1}}
    cfg = {"optimizer": {"_target_": Muon}, "group": rules}
    optimizer = build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, 4)
    monitor, before = hydra_optim.Monitor(model, optimizer, every=1), weights(model)
    train(model, optimizer, [0])
    assert torch.equal(model[1].weight, before["1.weight"])
    assert model[1].weight not in optimizer.state
    ratio = (model[0].weight - before["0.weight"]).norm() / before["0.weight"].norm()
    assert monitor.metrics["update_ratio/default"] == pytest.approx(ratio.item(), rel=1e-4)
    scheduler.step()
    train(model, optimizer, [1])
    assert not torch.equal(model[1].weight, before["1.weight"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("algo", ["muon", "adamuon"])
def test_a_distributed_checkpoint_has_room_for_what_has_had_no_gradient(tmp_path, algo):
    pairs = [(model, build(model, algo=algo)) for model in (mixed_model(), mixed_model())]
    give_gradients(pairs[0][0], 0)
    pairs[0][0].qkv.bias.grad = pairs[0][0].moe.down.grad = None
    pairs[0][1].step()
    distributed_round_trip(tmp_path, *pairs)
    for pair in pairs:
        train(*pair, range(1, 3))
    assert_identical(pairs[0][0], pairs[1][0])


def test_a_split_that_a_resize_has_broken_is_refused_before_anything_moves():
    optimizer = build(model := mixed_model())
    model.qkv.weight.data = model.qkv.weight.data[1:]
    before = weights(model)
    with pytest.raises(ConfigError, match=r"does not fit qkv.weight"):
        train(model, optimizer, [0])
    assert_identical(model, before)
