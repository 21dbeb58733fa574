"""Which classes `independent_decay` accepts. The answers are from each one's published update."""

import random

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hydra_optim import ConfigError, compose, resolve
from hydra_optim.planning.targets import read_target
from tests.helpers import model_of


def decouples(target, **arguments):
    return read_target({"_target_": target, "lr": 0.1, **arguments}, "optimizer").decouples_decay


@pytest.mark.parametrize(
    ("target", "arguments", "expected"),
    [
        ("torch.optim.AdamW", {"capturable": True, "amsgrad": True}, True),
        ("torch.optim.Adam", {}, False),
        ("torch.optim.NAdam", {"decoupled_weight_decay": True}, True),
        ("torch.optim.RAdam", {"decoupled_weight_decay": True}, True),
        ("torch.optim.SGD", {}, False),
        ("torch.optim.SGD", {"momentum": 0.5}, False),
        ("torch.optim.RMSprop", {}, False),
        ("torch.optim.Rprop", {}, False),
        ("timm.optim.SGDW", {"momentum": 0.9}, True),
        ("timm.optim.Muon", {}, True),
        ("timm.optim.Lion", {"corrected_weight_decay": True}, False),  # lr² / the first lr
        ("timm.optim.RMSpropTF", {"decoupled_decay": True, "momentum": 0.9}, True),
        ("schedulefree.AdamWScheduleFree", {}, False),  # it decays the iterate that it averages
        ("pytorch_optimizer.AdamS", {}, False),  # divided by the gradients' size
        ("pytorch_optimizer.RAdam", {}, True),
        ("pytorch_optimizer.Ranger", {}, True),
        ("pytorch_optimizer.StableAdamW", {}, True),
        ("pytorch_optimizer.AdaBelief", {}, True),
        ("pytorch_optimizer.AdaBelief", {"weight_decouple": False}, False),
        ("pytorch_optimizer.AdaBelief", {"fixed_decay": True}, False),  # not times the lr
    ],
)
def test_a_class_and_its_options(target, arguments, expected):
    assert decouples(target, **arguments) is expected


@pytest.mark.parametrize(
    ("preset", "expected"),
    [(name, True) for name in ("adamw", "fusedadamw", "lion", "adamp")]
    + [(name, False) for name in ("fusedadam", "fusedlamb", "lamb", "lars", "fusedsgd")],
)
def test_the_presets(preset, expected):
    plan = resolve(model_of({"w": [2, 2]}), compose(f"optimizer={preset}", "group=none"))
    assert plan._targets["default"].decouples_decay is expected


def test_a_rules_options_count():
    rule = {"select": "all", "weight_decay": 1e-4, "independent_decay": True}
    cfg = {"optimizer": {"_target_": "torch.optim.NAdam", "lr": 0.01}, "group": {"a": rule}}
    with pytest.raises(ConfigError, match="not decoupled"):
        resolve(model_of({"w": [2]}), cfg)
    rule["options"] = {"decoupled_weight_decay": True}
    assert resolve(model_of({"w": [2]}), cfg)["w"].weight_decay == pytest.approx(0.01)


class Noisy(torch.optim.NAdam):
    def step(self, closure=None):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * (torch.randn_like(weight) + random.random() + np.random.rand())


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), torch.inference_mode])
def test_nobody_notices_the_trial(context):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    calls, before = [], states()
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        with context():
            assert decouples(Noisy, decoupled_weight_decay=True)
        assert (calls, states()) == ([], before)
        torch.optim.SGD([torch.ones(1)]).step()
    assert calls == [1]


class OnGpu(torch.optim.Optimizer):
    def __init__(self, params, lr, adam_w_mode=True):
        raise RuntimeError("no CUDA")


class AdamW8bit(OnGpu):
    def __init__(self, params, lr):
        super().__init__(params, lr)


def test_a_class_that_cannot_be_stepped_is_judged_by_its_switch_or_name():
    assert decouples(OnGpu) and decouples(AdamW8bit)
    assert not decouples(OnGpu, adam_w_mode=False)
    assert not decouples(type("Adam8bit", (OnGpu,), {"__init__": AdamW8bit.__init__}))
