"""An optimizer whose constructor takes only groups, and reads all its settings from them."""

import pytest
import torch
import yaml

from hydra_optim import ConfigError, OptimWarning, build_optimizer, build_scheduler, export, resolve
from tests.helpers import model_of, unit_step

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


class Descent(torch.optim.Optimizer):
    def __init__(self, param_groups):
        super().__init__(param_groups, {})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.mul_(1 - group["lr"] * group.get("weight_decay", 0))
                p.sub_(p.grad, alpha=group["lr"] * group.get("gain", 1))


class Plain(torch.optim.Optimizer):
    step = Descent.step

    def __init__(self, groups, *, verbose=False):
        super().__init__(groups, {"lr": 1.0})
        self.verbose = verbose


def fixed_sgd(groups):
    return torch.optim.SGD(groups, lr=5.0)


def ones():
    model = model_of({"a": [1], "b": [1]})
    for p in model.parameters():
        p.data.fill_(1)
    return model


def test_the_nodes_settings_reach_the_groups():
    model = ones()
    cfg = {
        "optimizer": {"_target_": Descent, "lr": 0.1, "weight_decay": 0.5, "gain": 2},
        "group": {"b": {"select": {"name": "b"}, "lr_mult": 2, "options": {"gain": 3}}},
        "schedule": {"kind": "linear"},
    }
    optimizer = build_optimizer(model, cfg)
    build_scheduler(optimizer, cfg, 10)
    unit_step(model, optimizer)
    assert [model.a.item(), model.b.item()] == pytest.approx([0.95 - 0.2, 0.9 - 0.6])
    optimizer.load_state_dict(optimizer.state_dict())
    assert resolve(model, cfg).diff(optimizer) == []
    assert resolve(model, yaml.safe_load(export(model, optimizer))).diff(resolve(model, cfg)) == []


@pytest.mark.parametrize("node", [{"_target_": Plain, "verbose": True}, {"_target_": fixed_sgd}])
def test_the_configs_lr_replaces_its_own(node):
    model = ones()
    unit_step(model, build_optimizer(model, {"optimizer": node | {"lr": 0.25}}))
    assert model.a.item() == 0.75
    with pytest.raises(ConfigError, match="lr is not set"):
        resolve(model, {"optimizer": node})


def test_a_setting_that_its_defaults_lack_is_a_doubt():
    with pytest.warns(OptimWarning, match="optimizer.gian goes into the groups"):
        build_optimizer(ones(), {"optimizer": {"_target_": Plain, "lr": 0.1, "gian": 2}})


def test_export_and_diff_see_all_that_the_groups_hold():
    model = ones()
    old = Descent([{"params": [model.a], "lr": 0.1}, {"params": [model.b], "lr": 0.1, "gain": 3}])
    bare = {"optimizer": {"_target_": Descent, "lr": 0.1}}
    assert resolve(model, bare).diff(old) == ["b: gain not set here, 3 there"]
    unit_step(model, build_optimizer(model, yaml.safe_load(export(model, old))))
    assert [model.a.item(), model.b.item()] == pytest.approx([0.9, 0.7])
