"""Two weights with an lr of 1, so that a group's lr is its schedule's shape."""

from hydra_optim import build_optimizer, build_scheduler
from tests.helpers import model_of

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
