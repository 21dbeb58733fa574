"""Seeded fuzzing: whatever the config, the library does its job or raises ConfigError.

Pure noise would never get past the first check, so configs are drawn valid and then damaged.
"""

import json
import math
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import pytest
import torch
from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.schedules.torch_schedules import TorchSchedules
from tests.small_model import SmallModel, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(4)
CONFIGS_PER_SEED = 250
OVERRIDES = 40

JUNK = [
    *(None, True, False, 0, 1, -1, 2, 7, 10**30, 10**400, 0.0, 0.5, 1.0, 1e-320, 1e308),
    *(math.nan, math.inf, -math.inf, 1j, b"x", {1}, torch.tensor(0.5), torch.ones(2), int),
    *("", " ", "abc", "all", "0,1", "1e-3", "5%", "9 epochs", "%", "???", "${nope}", "${", "视觉"),
    *("*", "[", "(", "\\", ".", "a.b", ":", "::0", "\n", "\0", "torch", "torch.nn.Linear"),
    *([], [[]], [None], [0, 0], ["a", 1], {}, {1: 2}, {None: None}, {"_target_": "no.such"}),
]
OPTIMIZERS = [
    {"_target_": "torch.optim.AdamW", "lr": 1e-3, "weight_decay": 0.1, "betas": [0.9, 0.99]},
    {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True},
    {"_target_": "torch.optim.RMSprop", "alpha": 0.9, "eps": 1e-8},
    {"_target_": "timm.optim.Lamb", "lr": 1e-3, "max_grad_norm": 1.0},
    {"_target_": "timm.optim.Adafactor", "lr": None},
    hydra_optim.compose("optimizer=fusedlamb").optimizer,
    hydra_optim.compose("optimizer=fusednovograd").optimizer,
]
SELECTOR_KEYS = {
    "name": ["head", "*.bias", "text.blocks.1", ["vision", "connector"]],
    "contains": ["weight", "blocks"],
    "regex": [r"\d", "^(head|text)"],
    "module": ["Linear", "torch.nn.LayerNorm"],
    "min_ndim": [0, 1, 2],
    "max_ndim": [1, 4],
    "blocks": [0, "-2:", "::2"],
    "role": ["bias", "norm", "head", "vision", "text", "no_decay", "hidden_matrix", "embedding"],
    "from_model": ["parameters", "named_parameters", "training", "forward"],
    "keywords_from_model": ["no_weight_decay_keywords", "head"],
}
EFFECTS = {
    "lr": [0, 0.01],
    "lr_mult": [0, 0.1, 10],
    "weight_decay": [0, 0.1],
    "weight_decay_mult": [0, 2],
    "layer_decay": [0.75],
    "lr_mult_from_model": ["lr_table"],
    "options": [{"maximize": True}, {"eps": 1e-6}, {"betas": [0.5, 0.9]}],
    "optimizer": OPTIMIZERS,
    "freeze": [True, False],
    "freeze_until": [2, "50%", "1 epoch"],
    "freeze_from": [3, 0.9],
    "forbid": [False],
}
SHAPES = [
    *({"kind": kind} for kind in ("constant", "linear", "cosine", "inverse_sqrt")),
    {"kind": "cosine", "cycles": 2, "extend": 1},
    {"kind": "linear", "min_lr": 1e-5, "mult_above_min": True},
    {"kind": "poly", "power": 2, "end_ratio": 0.1},
    {"kind": "wsd", "cooldown": "20%"},
    {"kind": "multistep", "milestones": [2, 0.8], "gamma": 0.5},
    {"kind": "plateau", "mode": "max", "patience": 0, "gamma": 0.5},
]
WARMUPS = {"warmup": [1, 0.2, "0.5 epochs"], "start_ratio": [0.1], "warmup_method": ["constant"]}
TORCH_SCHEDULERS = [
    {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2, "gamma": 0.5},
    {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 10},
]
KEYS = [*SELECTOR_KEYS, *EFFECTS, *WARMUPS, "any", "select", "exclude", "kind", "_target_", "", 0]


def some_of(rng, options, most):
    keys = rng.sample(list(options), rng.randint(1, most))
    return {key: rng.choice(options[key]) for key in keys}


def draw_selector(rng):
    return rng.choice(
        [
            lambda: "all",
            lambda: {"any": [draw_selector(rng), some_of(rng, SELECTOR_KEYS, 1)]},
            lambda: some_of(rng, SELECTOR_KEYS, 1) | {"exclude": some_of(rng, SELECTOR_KEYS, 1)},
            *[lambda: some_of(rng, SELECTOR_KEYS, 2)] * 4,
        ]
    )()


def draw_schedule(rng):
    if rng.random() < 0.15:
        stages = [{"steps": steps, "schedule": draw_schedule(rng)} for steps in (0.5, "50%")]
        return {"kind": "stages", "stages": stages}
    return rng.choice(SHAPES) | some_of(rng, WARMUPS, 2)


def draw_rule(rng):
    rule = {"select": draw_selector(rng), "optional": rng.random() < 0.8}
    own_schedule = {"schedule": draw_schedule(rng)} if rng.random() < 0.15 else {}
    return rule | some_of(rng, EFFECTS, 2) | own_schedule


def draw_config(rng):
    extras = {
        "roles": [{"vision": draw_selector(rng)}, {"mine": {"role": "text"}}],
        "lookahead": [{"k": 2, "alpha": 0.5, "slow_init": "first_sync"}],
        "grad_clip": [{"norm": 1, "norm_type": 2}, {"value": 0.5}],
        "schedule": [draw_schedule(rng), draw_schedule(rng), rng.choice(TORCH_SCHEDULERS)],
        "weight_decay_schedule": [{"kind": "cosine", "end_ratio": 10}],
    }
    rules = {f"rule{index}": draw_rule(rng) for index in range(rng.randint(0, 3))}
    return copied({"optimizer": rng.choice(OPTIMIZERS), "group": rules} | some_of(rng, extras, 4))


def copied(node):
    if isinstance(node, Mapping):
        return {key: copied(value) for key, value in node.items()}
    return [copied(item) for item in node] if isinstance(node, list | ListConfig) else node


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def damage(rng, cfg):
    """Replace a value by junk or by another part of the config, or drop or rename its key."""
    everywhere = list(places(cfg))
    (parent, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    how = rng.random()
    if how < 0.7:
        parent[key] = copied(rng.choice(JUNK))
    elif how < 0.8:
        parent[key] = copied(other[other_key])
    elif how < 0.9 or isinstance(parent, list):
        del parent[key]
    else:
        parent[rng.choice(KEYS)] = parent.pop(key)


def try_config(cfg, total_steps, steps_per_epoch=None):
    """How far the config gets. Whatever is accepted must give usable learning rates throughout."""
    model = SmallModel()
    before = snapshot(model)
    try:
        plan = hydra_optim.resolve(model, cfg)
        assert str(plan) and plan.explain("*") and json.dumps(plan.to_dict(), allow_nan=False)
        optimizer = hydra_optim.build_optimizer(model, cfg)
    except ConfigError:
        assert snapshot(model) == before
        return "refused"
    try:
        scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps, steps_per_epoch)
    except ConfigError:
        return "schedule refused"
    if isinstance(scheduler.group_schedules, TorchSchedules):
        return "accepted"  # how torch's own schedulers step is not ours to check
    for _ in range((total_steps or 10) + 1):
        scheduler.step()
        for group in optimizer.param_groups:
            assert 0 <= (group["lr"] or 0) < math.inf
            assert 0 <= group.get("weight_decay", 0) < math.inf
    return "accepted"


@pytest.mark.parametrize("seed", SEEDS)
def test_any_config_is_accepted_or_refused_with_a_config_error(seed):
    rng = random.Random(seed)
    outcomes = Counter()
    for _ in range(CONFIGS_PER_SEED):
        cfg = draw_config(rng)
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            damage(rng, cfg)
        if rng.random() < 0.2:
            with suppress(OmegaConfBaseException):
                cfg = OmegaConf.create(cfg, flags={"allow_objects": True})
        try:
            outcomes[try_config(cfg, rng.choice([1, 4, 10, None]), rng.choice([None, 3]))] += 1
        except Exception as error:
            error.add_note(f"config: {cfg!r}")
            raise
    # The generator is of use only while it reaches both ends.
    assert min(outcomes["accepted"], outcomes["refused"]) > CONFIGS_PER_SEED / 10


def draw_override(rng):
    keys = ["optimizer", "optimizer.lr", "group", "group.no_decay.select", "recipe", "schedule"]
    keys += ["schedule.warmup", "lookahead.k", "group@roles", "defaults", "hydra.mode", "a/b", ""]
    values = [*map(str, JUNK), "sgd", "none", "null", "[none,muon]", "{a:1}", "range(2)", "int(a)"]
    return f"{rng.choice(['', '', '+', '++', '~'])}{rng.choice(keys)}={rng.choice(values)}"


def test_any_override_is_accepted_or_refused_with_a_config_error():
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(OVERRIDES):
        try:
            outcomes[try_config(hydra_optim.compose(draw_override(rng)), 10)] += 1
        except ConfigError:
            outcomes["not composed"] += 1
    assert outcomes.keys() >= {"accepted", "refused", "not composed"}
