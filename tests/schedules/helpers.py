"""Two weights with an lr of 1, so that a group's lr is its schedule's shape."""

import contextlib
import re

import pytest

from hydra_optim import OptimWarning, build_optimizer, build_scheduler
from tests.helpers import model_of, unit_step

UNIT = {"_target_": "torch.optim.SGD", "lr": 1, "weight_decay": 0.04}
TORCH = "torch.optim.lr_scheduler."


def built(total, model=None, epoch=None, **cfg):
    model = model or model_of({"a": [1], "b": [1]})
    cfg = {"optimizer": UNIT, **cfg}
    optimizer = build_optimizer(model, cfg)
    return model, optimizer, build_scheduler(optimizer, cfg, total, steps_per_epoch=epoch)


def curves(total, steps=None, key="lr", **cfg):
    _, optimizer, scheduler = built(total, **cfg)
    rows = []
    for _ in range(steps or total):
        rows.append([group[key] for group in optimizer.param_groups])
        scheduler.step()
    return [list(curve) for curve in zip(*rows, strict=True)]


def rule_for_b(**rule):
    return {"b": {"select": {"name": "b"}, **rule}}


def run(model, optimizer, steps, *after_each):
    for _ in range(steps):
        unit_step(model, optimizer, 1e-3)
        for action in after_each:
            action()


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(OptimWarning) as caught:
        yield
    [warning] = [w for w in caught if w.category is OptimWarning]
    assert re.search(pattern, str(warning.message)), warning.message
