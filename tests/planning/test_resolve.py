import math
import random
import re

import pytest
import timm
import torch
from torch import nn

from hydra_optim import ConfigError, OptimWarning, build_optimizer, compose, resolve
from tests.helpers import ADAMW, model_of

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

SHAPES = {"backbone.weight": [2, 2], "backbone.bias": [2], "head.weight": [2, 2], "head.bias": [2]}
BACKBONE = {"name": "backbone"}


def plan_for(model=None, **rules):
    return resolve(model or model_of(SHAPES), {"optimizer": ADAMW, "group": rules})


def test_multipliers_stack_with_no_decay():
    cfg = compose("+group.backbone={select:{name:backbone},lr_mult:0.1}")
    plan = resolve(model_of(SHAPES), cfg)
    assert (plan["backbone.bias"].lr, plan["backbone.bias"].weight_decay) == (1e-4, 0)
    assert (plan["backbone.weight"].lr, plan["backbone.weight"].weight_decay) == (1e-4, 0.05)
    assert plan["backbone.bias"].rules == ["no_decay", "backbone"]
    assert plan["head.weight"].optimizer == "default"


def test_the_base_falls_back_to_the_class_default():
    entry = resolve(model_of(SHAPES), {"optimizer": torch.optim.AdamW})["head.bias"]
    assert (entry.lr, entry.weight_decay) == (1e-3, 0.01)


def test_fifty_layers_with_two_settings_make_two_groups():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(50)))
    groups = build_optimizer(model, compose()).param_groups
    assert [(g["name"], len(g["params"])) for g in groups] == [("default", 50), ("no_decay", 50)]


def test_equal_values_merge_however_they_were_reached():
    plan = plan_for(
        a={"select": BACKBONE, "lr_mult": 0.3},
        b={"select": {"name": "head"}, "lr": 3e-4, "options": {"eps": 1e-8}},
    )
    assert [group.rules for group in plan.groups] == [["a", "b"]]


def test_layer_decay_is_in_the_real_lr():
    model = timm.create_model("vit_tiny_patch16_224", depth=2)
    optimizer = build_optimizer(
        model, compose("group=layer_decay", "group.layer_decay.layer_decay=0.5")
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    names = ["pos_embed", "blocks.0.mlp.fc1.weight", "blocks.1.norm1.bias", "head.weight"]
    for factor in (1, 0.5):
        lrs = {n: g["lr"] / factor for g in optimizer.param_groups for n in g["param_names"]}
        assert [lrs[name] for name in names] == pytest.approx([1.25e-4, 2.5e-4, 5e-4, 1e-3])
        optimizer.step()
        scheduler.step()


def test_resolving_changes_nothing_and_building_lifts_a_freeze():
    model = model_of(SHAPES)
    model.head.requires_grad_(False)
    rules = {
        "everything": {"select": "all", "freeze": True},
        "biases": {"select": {"name": "*.bias"}, "freeze": False},
    }
    assert [entry.frozen for entry in plan_for(model, **rules).values()] == [True, False] * 2
    assert [p.requires_grad for p in model.parameters()] == [True, True, False, False]
    build_optimizer(model, {"optimizer": ADAMW, "group": rules})
    assert [p.requires_grad for p in model.parameters()] == [False, True] * 2


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"select": {"name": "*.bais"}, "lr_mult": 2}, r"group\.r\.select.*bais.*\.bias"),
        ({"select": "all", "exclude": {"name": "hed"}, "lr": 1}, r"group\.r\.exclude.*head"),
        ({"select": "all", "weight_decay_rate": 0}, r"group\.r\.weight_decay_rate.*'weight_decay"),
        ({"select": "all", "options": {"weight_decy": 0}}, r"group\.r\.options.*'weight_decay'"),
        ({"select": BACKBONE, "forbid": True}, r"group\.r\.forbid.*backbone\.weight"),
        ({"select": "all", "freeze": True}, "Nothing left to train"),
        ({"select": "all", "lr": 1, "lr_mult": 2}, "both lr=1.0 and lr_mult"),
        ({"select": "all", "lr": -1}, "maximize"),
        ({"lr": 1}, "select"),
    ],
)
def test_errors_name_the_rule_and_the_fix(rule, message):
    with pytest.raises(ConfigError, match=message):
        plan_for(r=rule)


def test_two_optimizers_for_one_parameter_are_an_error():
    with pytest.raises(ConfigError, match=r"group\.a\.optimizer and group\.b\.optimizer"):
        plan_for(
            a={"select": "all", "optimizer": ADAMW}, b={"select": BACKBONE, "optimizer": ADAMW}
        )


@pytest.mark.parametrize(
    ("rule", "later", "message"),
    [
        ({"select": {"name": ["backbone", "neck"]}, "lr_mult": 2}, None, "neck"),
        ({"select": BACKBONE, "lr": 1}, {"select": "all", "lr": 2}, "overridden by group.later"),
        ({"select": BACKBONE, "lr_mult": 2}, {"select": BACKBONE, "freeze": True}, "overridden"),
        ({"select": BACKBONE, "freeze": True}, {"select": "all", "freeze": False}, "overridden"),
        ({"select": {"name": "head.bias"}, "lr_mult": 2}, None, "already frozen"),
        ({"select": {"name": "head.weight"}, "lr_mult": 2}, None, "reaches twin.weight"),
        ({"select": BACKBONE, "lr": 1}, {"select": "all", "lr_mult": 2}, "not the final lr of any"),
    ],
)
def test_each_warning_and_that_optional_silences_it(rule, later, message):
    model = model_of({**SHAPES, "twin.weight": [2, 2]})
    model.twin.weight = model.head.weight
    model.head.bias.requires_grad_(False)
    with pytest.warns(OptimWarning, match=message) as caught:
        plan_for(model, r=rule, later=later)
    assert len(caught) == 1
    plan_for(model, r={**rule, "optional": True}, later=later)


def test_a_mistyped_redefinition_of_a_role_warns():
    with pytest.warns(OptimWarning, match=r"Did you mean roles\.vision"):
        resolve(model_of(SHAPES), compose("+roles.visoin.name=backbone"))
    resolve(model_of(SHAPES), compose("+roles.spare.name=backbone"))


def random_case(rng):
    words = ["enc", "dec", "fc", "norm"]
    shapes = {
        f"{rng.choice(words)}.{rng.choice(words)}.p{index}": [2] * rng.randrange(4)
        for index in range(12)
    }

    def selector():
        return rng.choice(
            [
                "all",
                {"name": rng.choice(words)},
                {"contains": rng.sample(words, 2), "min_ndim": rng.randrange(3)},
                {"regex": rf"p\d*[{rng.randrange(10)}1]$"},
            ]
        )

    rules = {}
    for index in range(rng.randrange(7)):
        rule = {"select": selector(), "optional": True}
        rule[rng.choice(["lr", "lr_mult"])] = rng.choice([0.1, 0.3, 2, None])
        rule[rng.choice(["weight_decay", "weight_decay_mult"])] = rng.choice([0, 0.5, None])
        rule["exclude"] = rng.choice([None, None, selector()])
        rule["freeze"] = rng.choice([None, None, None, True, False])
        rule["options"] = rng.choice([None, {"eps": rng.choice([1e-6, 1e-4])}])
        rules[f"rule{index}"] = rule
    return shapes, rules


def naively(name, weight, rules):
    def matches(selector):
        if selector in ("all", None):
            return selector == "all"
        if "name" in selector:
            return name.startswith(selector["name"] + ".")
        if "regex" in selector:
            return bool(re.search(selector["regex"], name))
        return any(w in name for w in selector["contains"]) and weight.ndim >= selector["min_ndim"]

    now = {"lr": 1e-3, "weight_decay": 0.05, "eps": 1e-8, "freeze": not weight.requires_grad}
    factors = {"lr": [], "weight_decay": []}
    for rule in rules.values():
        if matches(rule["select"]) and not matches(rule["exclude"]):
            for key, value in (rule | (rule["options"] or {})).items():
                if value is not None and key in now:
                    now[key] = value
                elif value is not None and key.endswith("_mult"):
                    factors[key.removesuffix("_mult")].append(value)
    values = [now[key] * math.prod(factors[key]) for key in factors]
    return None if now["freeze"] else [*values, now["eps"]]


def test_every_trainable_tensor_is_in_one_group_with_the_naive_values():
    for seed in range(200):
        rng = random.Random(seed)
        shapes, rules = random_case(rng)
        model = model_of(shapes)
        for weight in model.parameters():
            weight.requires_grad_(rng.random() > 0.15)
        expected = {
            weight: naively(name, weight, rules) for name, weight in model.named_parameters()
        }
        cfg = {"optimizer": ADAMW, "group": rules}
        if not any(expected.values()):
            with pytest.raises(ConfigError, match="to train"):
                build_optimizer(model, cfg)
            continue
        groups = build_optimizer(model, cfg).param_groups
        settings = [[group["lr"], group["weight_decay"], group["eps"]] for group in groups]
        for weight, values in expected.items():
            group_values = [
                s for s, g in zip(settings, groups, strict=True) for p in g["params"] if p is weight
            ]
            assert group_values == ([pytest.approx(values, rel=1e-11)] if values else []), seed
            assert weight.requires_grad == bool(values)
        assert len({f"{s[0]:.9e} {s[1]:.9e} {s[2]}" for s in settings}) == len(groups)
        assert len({group["name"] for group in groups}) == len(groups)
