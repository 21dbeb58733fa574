"""`export`, checked by training on: the diff that it checks itself with is no oracle here."""

import copy
import random

import pytest
import pytorch_optimizer
import timm
import timm.optim
import torch
import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from omegaconf import OmegaConf
from torch import nn

from hydra_optim import (
    ConfigError,
    Lookahead,
    OptimWarning,
    build_optimizer,
    compose,
    export,
    resolve,
)
from tests.helpers import Net, assert_identical, build, model_of, train
from tests.recipes.test_recipes import CASES, model_for

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def exported(model, old):
    """The config, once its plan is seen to give each tensor the old lr and decay."""
    text = export(model, old)
    cfg = yaml.safe_load(text)
    assert OmegaConf.to_container(OmegaConf.create(text), resolve=True) == cfg
    plan = resolve(model, cfg)
    olds = old if isinstance(old, list) else [old]
    groups = {p: g for each in olds for g in each.param_groups for p in g["params"]}
    for name, entry in plan.items():
        tensor = plan._tensors[name]
        assert entry.frozen == (tensor not in groups or not tensor.requires_grad), name
        if not entry.frozen:
            group = groups[tensor]
            lr = group.get("initial_lr", group["lr"]) * group.get("lr_scale", 1)
            expected = pytest.approx((lr, group["weight_decay"]), rel=1e-9, abs=0)
            assert (entry.lr, entry.weight_decay) == expected, name
    return cfg


def by_name(model, settings, cls=torch.optim.AdamW, **defaults):
    """A group for each tensor, as detectron2 and mmengine make them."""
    pairs = ((p, settings(name, p)) for name, p in model.named_parameters())
    return cls([{"params": [p], **own} for p, own in pairs if own is not None], **defaults)


def meta(name, **options):
    with torch.device("meta"):
        return timm.create_model(name, **options)


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "resnet18", "convnext_atto"]
)
def test_timms_layer_decay_takes_two_rules(name):
    model = meta(name)
    old = timm.optim.create_optimizer_v2(model, "adamw", 5e-4, 0.05, layer_decay=0.65)
    cfg = exported(model, old)
    assert cfg["optimizer"] == {"_target_": "torch.optim.AdamW", "lr": 5e-4, "weight_decay": 0.05}
    assert list(cfg["group"]) == ["no_decay", "layer_decay"]
    assert cfg["group"]["layer_decay"] == {"select": "all", "layer_decay": 0.65}


def test_each_tower_gets_its_own_layer_decay():
    towers = {key: meta("vit_tiny_patch16_224", depth=4) for key in ("left", "right")}
    groups = [
        group
        for tower, rate in zip(towers.values(), (0.9, 0.6), strict=True)
        for group in timm.optim.param_groups_layer_decay(tower, 0.05, layer_decay=rate)
    ]
    rules = exported(towers, torch.optim.AdamW(groups, lr=1e-4))["group"]
    assert rules.keys() == {"no_decay", "left", "right"}
    assert rules["right"] == {"select": {"name": "right"}, "layer_decay": 0.6}


@pytest.mark.parametrize(
    "undecayed",
    [
        lambda name, p: p.ndim < 2,
        lambda name, p: "bias" in name or "norm" in name,
        lambda name, p: name.endswith("bias"),
        lambda name, p: p.ndim < 2 or "embed" in name or "cls_token" in name,
    ],
)
def test_the_usual_decay_splits_take_one_short_rule(undecayed):
    model = meta("vit_tiny_patch16_224", depth=3)
    old = by_name(model, lambda n, p: {"weight_decay": 0} if undecayed(n, p) else {})
    [rule] = exported(model, old)["group"].values()
    assert len(str(rule)) < 110 and "blocks" not in str(rule)


def vit_scale(name, rate):
    """As BEiT and MAE count the layers of four blocks: the last norm is at the top."""
    if name.startswith("blocks"):
        return rate ** (4 - int(name.split(".")[1]))
    return 1 if name.startswith(("norm", "head")) else rate**5


@pytest.mark.parametrize("in_the_lr", [False, True])
def test_an_lr_scale_counts_once(in_the_lr):
    def settings(name, _):
        scale = vit_scale(name, 0.5)
        return {"lr_scale": scale, "lr": 0.1 * scale if in_the_lr else 0.1}

    model = meta("vit_tiny_patch16_224", depth=4)
    cfg = yaml.safe_load(export(model, by_name(model, settings)))
    rule = {"select": "all", "exclude": {"name": "norm"}, "layer_decay": 0.5}
    assert (cfg["optimizer"]["lr"], cfg["group"]) == (0.1, {"layer_decay": rule})


def test_a_run_of_blocks_is_a_slice():
    model = meta("vit_tiny_patch16_224", depth=8)
    middle = set(model.blocks[2:6].parameters())
    old = by_name(model, lambda _, p: {"lr": 2e-3} if p in middle else {})
    [rule] = exported(model, old)["group"].values()
    assert rule == {"select": {"blocks": "2:6"}, "lr_mult": 2}


def test_a_key_that_only_the_loop_reads_is_named_until_it_is_applied():
    model = Net()
    old = by_name(model, lambda n, _: {"lr_multiplier": 5 if "head" in n else 1, "label": n})
    with pytest.warns(OptimWarning, match="differ in lr_multiplier, which AdamW"):
        assert "# The groups differ in lr_multiplier" in export(model, old)
    for group in old.param_groups:
        group["lr"] *= group["lr_multiplier"]
    assert exported(model, old)["group"]["head"]["lr_mult"] == 5


class Secretive(torch.optim.SGD):
    def __init__(self, params, lr=0.1, trust=1.0):
        super().__init__(params, lr)
        self.eta = trust


class Wrapper(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups


def test_what_a_class_hides_is_named():
    model = Net()
    with pytest.warns(OptimWarning, match="Secretive does not show what it was given for trust"):
        export(model, Secretive(model.parameters(), trust=0.5))
    with pytest.warns(OptimWarning, match="inside Wrapper"):
        export(model, Wrapper(torch.optim.SGD(model.parameters())))


def test_factors_that_stack_stay_apart():
    model = meta("resnet18")

    def settings(name, p):
        slow, bias = name.startswith(("layer1", "layer2")), name.endswith("bias")
        return {
            "lr": 0.02 * (0.1 if slow else 1) * (2 if bias else 1) * (7 if "bn2" in name else 1)
        }

    rules = exported(model, by_name(model, settings, torch.optim.SGD, lr=0.02))["group"]
    assert sorted(rule["lr_mult"] for rule in rules.values()) == [0.1, 2, 7]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_recipe_takes_about_as_many_rules_as_its_own(case):
    model, parts = model_for(case), {}
    for name, expected in case["expected"].items():
        group = {"params": [model.get_parameter(name)], **expected}
        parts.setdefault(group.pop("optimizer", None), []).append(group)
    rules = exported(model, [torch.optim.AdamW(groups) for groups in parts.values()])["group"]
    own = [rule for rule in compose(*case["overrides"]).group.values() if rule]
    assert len(rules.keys() - {"frozen"}) <= len(own)


def several(model):
    rest = [p for name, p in model.named_parameters() if not name.startswith("head")]
    return [
        torch.optim.Adam(rest, 0.01, betas=(0.8, 0.9), foreach=True),
        torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9, nesterov=True),
    ]


def options(model):
    own = {"head.weight": {"betas": (0.5, 0.9), "eps": 1e-3, "lr": 0.007}, "stem.bias": None}
    return by_name(model, lambda name, p: own.get(name, {}), lr=0.003, amsgrad=True)


@pytest.mark.parametrize(
    "make",
    [
        several,
        options,
        lambda model: timm.optim.create_optimizer_v2(model, "lookahead_adamw", 0.01, 0.1),
        lambda model: timm.optim.Lamb(model.parameters(), 0.01, max_grad_norm=None),
        lambda model: timm.optim.create_optimizer_v2(model, "muon", 0.01, 0.1),
        lambda model: timm.optim.Adafactor(model.parameters()),
        lambda model: Lookahead(torch.optim.RMSprop(model.parameters(), 1e-3), k=3),
        lambda model: build("optimizer=fusedlamb", "grad_clip.norm=0.1", model=model)[1],
    ],
)
def test_the_config_trains_as_the_old_optimizer_does(make, monkeypatch):
    # With timm's very products, whose sums have another order than those in fp32.
    monkeypatch.setattr("hydra_optim.optimizers.update.muon.cpu_multiplies_bf16", lambda: True)
    model, twin = Net(), Net()
    old = make(model)
    new = build_optimizer(twin, OmegaConf.create(export(model, old)))
    for step in range(13):
        olds = old if isinstance(old, list) else [old]
        train(model, type("All", (), {"step": lambda olds=olds: [o.step() for o in olds]}), [step])
        train(twin, new, [step])
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_what_the_optimizer_leaves_out_is_frozen():
    model = meta("vit_tiny_patch16_224", depth=6)
    model.patch_embed.requires_grad_(False)
    trained = [*model.blocks[-2:].parameters(), *model.head.parameters()]
    [rule] = exported(model, torch.optim.AdamW(trained))["group"].values()
    assert rule["freeze"] and len(str(rule)) < 110


def test_a_scheduled_optimizer_gives_its_first_lrs_and_says_so():
    model = Net()
    old = torch.optim.SGD(model.parameters(), 0.3)
    torch.optim.lr_scheduler.LinearLR(old, start_factor=0.01)
    assert exported(model, old)["optimizer"]["lr"] == 0.3
    assert "old scheduler" in export(model, old)
    train(model, by_hand := torch.optim.Adam(model.parameters()), [0])
    assert "present ones" in export(model, by_hand)


def test_wrappers_and_ties_do_not_show():
    model = nn.ModuleDict({"wte": nn.Embedding(4, 4), "mid": nn.Linear(4, 4), "z": nn.Linear(4, 4)})
    model.z.weight = model.wte.weight
    wrapped = nn.DataParallel(model)
    old = by_name(wrapped, lambda name, p: {"lr": 0.01} if "wte" in name else {})
    assert "module." not in str(exported(wrapped, old))


@pytest.mark.parametrize("name", ["on", "1e3", "0", "a[0]", "${x}", "???", "a: #b", "视觉", "*"])
def test_any_name_survives_yaml_and_globs(name):
    model = model_of({f"{part}.{leaf}": [2, 2] for part in (name, "a0", "x") for leaf in "uv"})
    old = by_name(model, lambda own, p: {"lr": 0.01} if own.startswith(f"{name}.") else {})
    assert len(exported(model, old)["group"]) == 1


def test_any_grouping_can_be_said():
    rng, model = random.Random(0), meta("vit_tiny_patch16_224", depth=2)
    choices = [None, {}, {"lr": 0}, {"lr": 1 / 3}, {"lr": 2e-3, "weight_decay": 0}, {"eps": 1.0}]
    for _ in range(3):
        exported(model, by_name(model, lambda *_: rng.choice(choices)))


@pytest.mark.parametrize(
    "settings", [lambda *_: {}, lambda name, _: {"weight_decay": 0} if "head" in name else {}]
)
def test_it_serves_as_a_recipe_and_leaves_nothing_of_the_defaults(tmp_path, settings):
    model = Net()
    old = by_name(model, settings, torch.optim.SGD, lr=0.1, weight_decay=0.01)
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(export(model, old))
    app = "{defaults: [optim, _self_], hydra: {searchpath: ['pkg://hydra_optim.conf']}}"
    (tmp_path / "app.yaml").write_text(app)
    with initialize_config_dir(config_dir=str(tmp_path), version_base="1.3"):
        assert resolve(model, hydra_compose("app", ["recipe=mine"])).diff(old) == []


def test_it_changes_nothing():
    model = Net()
    old = options(model)
    train(model, old, range(2))
    before = copy.deepcopy(old.state_dict())
    export(model, old)
    assert all(p.requires_grad for p in model.parameters())
    assert_identical(old.state_dict()["state"], before["state"])
    assert old.state_dict()["param_groups"] == before["param_groups"]


def test_what_no_config_can_say_is_refused():
    class Local(torch.optim.SGD):
        pass

    model = Net()
    plain = torch.optim.SGD(model.parameters())
    halves = [torch.optim.SGD(part.parameters()) for part in (model.stem, model.head)]
    for old, message in [
        (torch.optim.SGD(Net().parameters()), "not this model's"),
        ([plain, torch.optim.Adam(model.head.parameters())], "head.weight is updated twice"),
        (Local(model.parameters()), "cannot be imported"),
        ([Lookahead(halves[0]), halves[1]], "differ in lookahead"),
        (pytorch_optimizer.DAdaptAdam(model.parameters(), d0=1), "differs .* given for d0"),
        (plain.state_dict(), "expected an optimizer"),
        (by_name(model, lambda n, p: {"lr": -0.1} if "head" in n else {}), "No config can"),
    ]:
        with pytest.raises(ConfigError, match=message):
            export(model, old)


def test_lrs_that_wait_for_a_hand_written_warmup_are_warned_of():
    model = torch.nn.Linear(2, 2)
    with pytest.warns(OptimWarning, match="Every lr is 0"):
        export(model, torch.optim.SGD(model.parameters(), lr=0))
