import itertools
import json
import pickle
import re

import pytest
import timm.optim
import torch
from torch import nn

from hydra_optim import ConfigError, OptimConfig, build_optimizer, compose, resolve
from tests.helpers import ADAMW, Net, model_of, optimizer_presets
from tests.selection.helpers import Parts, image_trunk, text_trunk

SLOW = "+group.slow={select:{name:stem},lr_mult:0.1}"


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def test_the_table():
    cfg = compose(SLOW, "+group.still={select:{name:head},freeze:true}", "grad_clip.norm=1")
    assert str(resolve(Net(), cfg)).splitlines() == [
        "AdamW, clip norm=1: trains 340 of 391 parameters",
        "group          tensors  params      lr  decay  rules           for example",
        "slow                 1      32  0.0001   0.05  slow            stem.weight",
        "no_decay+slow        1       4  0.0001      0  no_decay, slow  stem.bias",
        "no_decay             3      48   0.001      0  no_decay        norm.weight, hidden.bias",
        "default              1     256   0.001   0.05  -               hidden.weight",
        "(frozen)             2      51       -      -  still           head.weight, head.bias",
        "memory: weights 1.56 kB, gradients 1.36 kB, state 2.74 kB",
        "no_decay: stem.bias, norm, hidden.bias, head.bias",
    ]


def test_the_plan_shows_what_roles_and_layer_decay_took():
    model = Parts(visual=image_trunk(4), text=text_trunk(2), head=nn.Linear(8, 2))
    late = "+group.late={select:{role:late},lr_mult:2}"
    cfg = compose("group=[none,vision_lowlr,layer_decay]", late, "+roles.late.blocks='1:'")
    plan = resolve(model, cfg)
    assert str(plan).splitlines()[-9:] == [
        "vision: visual",
        "late: visual.blocks.1 … visual.blocks.3, text.blocks.1",
        "layer_decay, by layers above:",
        "    5: visual.stem",
        "  4–1: visual.blocks.0 … blocks.3",
        "    3: text.table",
        "    2: text.blocks.0",
        "    1: text.blocks.1",
        "    0: head",
    ]
    assert "<code>vision: visual</code>" in plan._repr_html_()


@pytest.mark.parametrize("width", [80, 100])
def test_long_names_fit_the_terminal(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    layer = "base_model.model.model.{}.encoder.layers.{}.self_attn.q_proj.lora_{}.default.weight"
    names = itertools.product(["vision_tower", "language_model"], range(12), "AB")
    model = model_of({layer.format(*name): [8, 8] for name in names})
    text = str(resolve(model, compose("group=[none,lora_plus,vision_lowlr]")))
    assert max(map(len, text.splitlines())) <= width
    row = next(line for line in text.splitlines() if line.startswith("lora_plus+vision"))
    assert re.search("vision_tower….*lora_B$", row)


def test_a_merged_group_has_a_name_that_is_true_of_all_its_members():
    model = Parts(visual=image_trunk(), text=text_trunk())
    plan = resolve(model, compose("group=[vision_lowlr,text_lowlr]"))
    assert [group.name for group in plan.groups] == ["vision|text", "no_decay"]


def test_explain_shows_the_arithmetic():
    plan = resolve(Net(), compose(SLOW))
    assert plan.explain("stem.bias").splitlines() == [
        "stem.bias [4]",
        "  rules: no_decay, slow",
        "  optimizer: default (AdamW)",
        "  lr = 0.0001",
        "      0.001      optimizer.lr",
        "    × 0.1        group.slow: lr_mult",
        "  weight_decay = 0",
        "      0.05       optimizer.weight_decay",
        "    × 0          group.no_decay: weight_decay_mult",
    ]
    assert plan.explain("stem") == plan.explain("stem.weight") + "\n\n" + plan.explain("stem.b*")
    with pytest.raises(ConfigError, match=r"stem\.bias"):
        plan.explain("stem.bais")


def test_names_stay_text():
    plan = resolve(model_of({"<b>$x$[red]\x1b": [2]}), {"optimizer": ADAMW})
    assert r"<b>$x$[red]\x1b" in str(plan)
    assert "<code>&lt;b&gt;$x$[red]" in plan._repr_html_()


def test_a_plan_is_plain_data_and_needs_no_weights():
    cfg = compose(SLOW, "grad_clip.norm=1", "grad_clip.norm_type=inf")
    with torch.device("meta"):
        plan = resolve(Net(), cfg)
    data = json.loads(json.dumps(plan.to_dict(), allow_nan=False))
    assert data["format"] == 1
    assert data["parameters"]["stem.weight"]["group"] == "slow"
    assert pickle.loads(pickle.dumps(plan)) == resolve(Net(), cfg)


def test_the_plan_shows_the_average_and_the_rounding_if_they_are_set():
    plan = resolve(Net(), compose("weight_average.decay=0.99", "weight_rounding=master"))
    assert str(plan).startswith("AdamW, average decay=0.99, master rounding: trains")
    assert plan.to_dict()["weight_average"] == {"decay": 0.99, "warmup": False}
    assert plan.to_dict()["weight_rounding"] == "master"


def test_a_config_pickled_without_the_newer_keys_gets_their_defaults():
    old = OptimConfig(torch.optim.AdamW)
    del old.weight_average, old.weight_rounding
    assert pickle.loads(pickle.dumps(old)) == OptimConfig(torch.optim.AdamW)


def test_diff_ignores_grouping_and_back_end_and_finds_each_difference():
    model = Net()
    groups = [
        {"params": [p], "weight_decay": 0.05 * (p.ndim > 1)} for p in list(model.parameters())[::-1]
    ]
    plan = resolve(model, compose())
    by_hand = torch.optim.AdamW(groups, foreach=True)
    torch.optim.lr_scheduler.LambdaLR(by_hand, lambda _: 0.5)
    assert plan.diff(by_hand) == plan.diff(timm.optim.Lookahead(by_hand)) == []
    assert (
        plan.diff(resolve(model, compose("optimizer=fusedadamw", "optimizer.weight_decay=0.05")))
        == []
    )

    groups[0]["betas"], groups[1]["weight_decay"] = (0.8, 0.999), 0.0
    del by_hand.param_groups[-1]
    assert sorted(plan.diff(by_hand)) == [
        "head.bias: betas (0.9, 0.999) here, (0.8, 0.999) there",
        "head.weight: weight_decay 0.05 here, 0.0 there",
        "stem.weight: trained here only",
    ]
    assert "optimizer AdamW here, Adam there" in plan.diff(torch.optim.Adam(model.parameters()))[0]
    assert plan.diff(torch.optim.AdamW(Net().parameters()))[-1].endswith("trained there only")


@pytest.mark.parametrize("name", optimizer_presets())
def test_a_plan_equals_the_optimizer_built_from_it(name):
    model, cfg = Net(), compose(f"optimizer=lookahead_{name}", "group=muon", "grad_clip.norm=1")
    optimizer = build_optimizer(model, cfg)
    assert resolve(model, cfg).diff(optimizer) == []
    cfg.optimizer.lr *= 2
    assert len(resolve(model, cfg).diff(optimizer)) == 8


def test_diff_sees_timed_freezes_and_arguments_outside_the_groups():
    model = model_of({"w": [2]})
    late = {
        "optimizer": torch.optim.AdamW,
        "group": {"late": {"select": "all", "freeze_until": 20}},
    }
    found = resolve(model, late).diff(torch.optim.AdamW(model.parameters()))
    assert found == ["w: freeze_until 20 here, None there"]
    other = timm.optim.Adahessian(model.parameters(), n_samples=4)
    found = resolve(model, {"optimizer": timm.optim.Adahessian}).diff(other)
    assert found == ["w: n_samples 1 here, 4 there"]
