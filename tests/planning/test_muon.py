"""What the plan says of Muon. Its steps are in tests/optimizers/test_muon.py."""

import itertools
import math

import pytest
import torch
from omegaconf import OmegaConf
from timm.optim import Muon
from torch import nn
from transformers.pytorch_utils import Conv1D

from hydra_optim import ConfigError, OptimWarning, build_optimizer, export, pin_rules, resolve
from hydra_optim.planning.muon import update_scale, why_timm_falls_back
from hydra_optim.planning.planned import Split
from hydra_optim.planning.targets import read_target
from tests.helpers import ADAMW, composed, model_of, unit_step

TIMM = {"_target_": "timm.optim.Muon", "lr": 0.02}
TORCH = {"_target_": "torch.optim.Muon", "lr": 0.02}
SHAPES = {"wide": [8, 16], "thin": [2, 16], "long": [4, 516], "bias": [8], "kernel": [8, 4, 2, 2]}
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has no Muon")


def config(node=TIMM, main=ADAMW, rules=(), **keys):
    muon = {"select": "all", "optimizer": node, **keys}
    return {"optimizer": main, "group": {"muon": muon, **dict(rules)}}


def on_muon(plan):
    return [name for name, entry in plan.items() if entry.optimizer == "muon"]


def test_our_rule_for_shapes_is_the_one_that_timm_follows():
    sizes = (1, 2, 3, 4, 512, 513)
    shapes = [(), *(s for n in (1, 2, 3) for s in itertools.product(sizes, repeat=n))]
    weights = [torch.zeros(shape) for shape in shapes if math.prod(shape) < 10_000]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    (optimizer := Muon(weights, ns_steps=0)).step()
    for weight in weights:
        assert optimizer.state[weight]["use_muon"] == (why_timm_falls_back(weight.shape) is None)


def test_what_timm_would_give_to_adamw_goes_to_the_main_optimizer():
    plan = resolve(model_of(SHAPES), config())
    assert on_muon(plan) == ["wide", "kernel"]
    assert (plan["thin"].lr, plan["thin"].weight_decay) == (1e-3, 0.05)
    assert [group.name for group in plan.groups] == ["muon_rest", "muon"]
    assert "on the main optimizer, as it has a side under 4" in plan.explain("thin")
    assert "1 on the main optimizer, as one side is over 128 times the other:\n  long" in str(plan)


def test_it_keeps_the_rules_factors_and_freezes_but_not_muons_options():
    curve = {"momentum": {"points": [[0, 0.8]]}}
    more = {"select": "all", "options": {"ns_steps": 3, "eps": 0.5}}
    keys = {"lr_mult": 3, "freeze_until": 5, "options": {"betas": [0.1, 0.2]}}
    cfg = config(rules={"more": more}, option_schedules=curve, **keys)
    rest, muon = resolve(model_of(SHAPES), cfg).groups
    assert (rest.lr, rest.freeze_until, rest.options) == (3e-3, 5, {"eps": 0.5})
    assert rest.option_schedules is None
    assert list(muon.option_schedules) == ["momentum"]


def test_pinned_rules_keep_what_muon_has_passed_on():
    model, cfg = model_of(SHAPES), config(lr_mult=3)
    pinned = pin_rules(cfg, build_optimizer(model, cfg).state_dict())
    assert resolve(model, pinned).diff(resolve(model, cfg)) == []


@pytest.mark.slow
def test_on_distilgpt2_with_lora_the_plan_says_what_runs():
    peft = pytest.importorskip("peft")
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(n_layer=6, vocab_size=8, bos_token_id=0, eos_token_id=0))
    lora = peft.LoraConfig(r=8, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    model, cfg = peft.get_peft_model(base, lora), composed("group=muon")
    plan, optimizer = resolve(model, cfg), build_optimizer(model, cfg)
    unit_step(model, optimizer)
    states = {name: optimizer.state[w] for name, w in model.named_parameters() if w.requires_grad}
    assert on_muon(plan) == [name for name, entry in states.items() if entry.get("use_muon")]
    assert (len(states), len(optimizer.optimizers["default"].state)) == (48, 18)


def test_each_expert_of_a_stack_is_judged_alone():
    model = model_of({"many": [600, 4, 4], "long": [8, 4, 600], "narrow": [2, 8, 8]})
    assert on_muon(resolve(model, config())) == ["many", "narrow"]


def test_a_muon_that_is_left_with_nothing_is_warned_of():
    with pytest.warns(OptimWarning, match="group.muon: Muon takes none.*side under 4"):
        optimizer = build_optimizer(model_of({"thin": [2, 16]}), config())
    assert type(optimizer) is torch.optim.AdamW


def test_as_the_main_optimizer_it_keeps_all_and_the_plan_says_what_steps_them():
    plan = resolve(model_of(SHAPES), {"optimizer": TIMM | {"nesterov": True}})
    assert len(plan.groups) == 1
    assert "on Muon's own NAdamW, as it is not a matrix" in plan.explain("bias")
    assert "on Muon's own NAdamW, as it has a side under 4:\n  thin" in str(plan)
    assert "orthogonalised" not in plan.explain("wide")


@pytest.mark.parametrize("choice", [True, False])
def test_use_fallback_leaves_the_choice_to_the_class(choice):
    plan = resolve(model_of(SHAPES), config(options={"use_fallback": choice}))
    assert on_muon(plan) == list(SHAPES)
    assert plan.groups[0].options == ({"use_fallback": True} if choice else {})
    assert "Muon's own AdamW" in plan.explain("thin")
    assert ("use_fallback is set" in plan.explain("wide")) == choice


@needs_torchs
def test_torchs_muon_gets_only_what_has_two_axes():
    model = model_of(SHAPES | {"experts": [2, 8, 8]})
    assert on_muon(resolve(model, config(TORCH))) == ["wide", "thin", "long"]
    assert list(build_optimizer(model, config(TORCH)).optimizers) == ["default", "muon"]
    with pytest.raises(ConfigError, match=r"optimizer._target_=.*bias has.*group=muon"):
        resolve(model, {"optimizer": TORCH})


def test_a_muon_built_by_hand_exports_with_its_own_adamw():
    model = model_of(SHAPES)
    old = [torch.optim.AdamW([model.bias]), Muon([model.wide, model.thin, model.long])]
    cfg = OmegaConf.create(export(model, old))
    assert "Muon's own AdamW" in resolve(model, cfg).explain("thin")


@pytest.mark.parametrize(
    ("layer", "split", "expected"),
    [
        (nn.Linear(12, 12), 3, Split(3, 0)),
        (nn.Linear(8, 16), [8, 4, 4], Split((8, 4, 4), 0)),
        (Conv1D(12, 12), 3, Split(3, 1)),
        (nn.Conv2d(8, 8, 2), 2, Split(2, 0)),
        (nn.ConvTranspose2d(8, 8, 2), 2, Split(2, 1)),
        (model_of({"weight": [8, 12]}), 3, Split(3, 1)),
        (model_of({"weight": [12, 36]}), 3, Split(3, 1)),
        (model_of({"weight": [2, 8, 5]}), 2, Split(2, 1)),
        (nn.Linear(8, 8), 1, None),
    ],
)
def test_split_cuts_the_outputs_and_passes_over_a_bias(layer, split, expected):
    plan = resolve(layer, config(split=split))
    assert Split.of(plan.groups[-1].as_param_group()) == expected
    assert ("split" in plan.to_dict()["groups"][-1]) == bool(expected)
    assert ("on axis" in plan.explain("weight")) == bool(expected)


@pytest.mark.parametrize(("fan_in", "axis"), [(0, 1), (-1, 0)])
def test_a_rules_fan_in_axis_settles_a_bare_parameter(fan_in, axis):
    plan = resolve(model_of({"weight": [8, 12]}), config(split=2, fan_in_axis=fan_in))
    assert plan.groups[0].split == Split(2, axis)


@pytest.mark.parametrize(("inputs_first", "axis"), [(False, 1), (True, 2)])
def test_transformers_experts_tell_their_axis(inputs_first, axis):
    model = model_of({"gate_up": [2, 8, 8]})
    model.is_transposed = inputs_first
    assert resolve(model, config(split=2)).groups[0].split == Split(2, axis)


@pytest.mark.parametrize(
    ("select", "split", "message"),
    [
        ("qkv", 5, "has 24 outputs"),
        ("qkv", [8, 8], "has 24 outputs"),
        ("qkv", [24, 0], "at least 1"),
        ("qkv", [], "number"),
        ("qkv", 1.5, "whole number"),
        ("qkv", [22, 2], r"slice \[2, 8\] of qkv.weight, as it has a side under 4"),
        ("qkv.bias", 3, "no Muon steps qkv.bias"),
        ("head", 2, "no Muon steps head.weight, which is on AdamW"),
        ("bare", 2, "which axis of bare.weight.*fan_in_axis"),
    ],
)
def test_a_split_that_cannot_hold_is_refused_by_its_key(select, split, message):
    bare = model_of({"weight": [8, 12]})
    model = nn.ModuleDict({"qkv": nn.Linear(8, 24), "head": nn.Linear(8, 8), "bare": bare})
    rule = {"select": {"name": select}, "split": split}
    with pytest.raises(ConfigError, match=rf"group\.fused\.split=.*{message}"):
        resolve(model, config(rules={"fused": rule}, exclude={"name": "head"}))


def test_a_split_shows_in_a_diff_and_is_exported():
    model = nn.Linear(8, 24)
    plan = resolve(model, cfg := config(split=[16, 8]))
    assert plan.diff(resolve(model, config())) == ["weight: split (16, 8) here, None there"]
    assert "split: [16, 8]" in export(model, build_optimizer(model, cfg))


@pytest.mark.parametrize(
    "node",
    [
        TIMM,
        *(TIMM | {"adjust_lr_fn": name} for name in (None, "original", "rms_to_rms")),
        TIMM | {"algo": "adamuon"},
        TIMM | {"algo": "adamuon", "adjust_lr_fn": "rsqrt_in"},
        pytest.param(TORCH, marks=needs_torchs),
        pytest.param(TORCH | {"adjust_lr_fn": "match_rms_adamw"}, marks=needs_torchs),
    ],
)
@pytest.mark.parametrize("shape", [(64, 16), (16, 64)])
def test_update_scale_is_the_size_of_the_classes_step(node, shape):
    """Many steps of the cubic iteration give singular values of 1."""
    target = read_target(node, "optimizer")
    weight = torch.zeros(shape)
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    target.build([{"params": [weight]}], lr=1.0, ns_steps=20, ns_coefficients=(1.5, -0.5, 0)).step()
    assert weight.norm() / 16**0.5 == pytest.approx(update_scale(target, {}, *shape), rel=0.02)
