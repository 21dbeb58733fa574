"""The manual's rows for timm's and transformers' schedulers, run beside the real ones.

The keys come from the manual's table. A case adds only the numbers that its row names.
"""

import re

import pytest
import torch
import yaml
from timm.scheduler import create_scheduler_v2

from hydra_optim import build_optimizer, build_scheduler
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

LR, EPOCH, EPOCHS, STEPS = 0.5, 3, 10, 30
METRICS = [3, 4, 4, 4, 4, 2, 2, 2, 2, 2]
ROWS = dict(
    re.findall(
        r"^\| ((?:timm|transformers).*?) \| `(.*?)`",
        (ROOT / "docs/migrating.md").read_text(encoding="utf-8"),
        re.MULTILINE,
    )
)


def keys_for(words):
    [keys] = [keys for habit, keys in ROWS.items() if re.match(words, habit)]
    return yaml.safe_load(f"{{{keys}}}")


def stock(**group):
    return torch.optim.SGD([{"params": torch.nn.Linear(1, 1).parameters(), **group}], lr=LR)


def lrs_of(optimizer, steps, after_step, after_epoch):
    lrs = []
    for done in range(1, steps + 1):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        after_step(done)
        if done % EPOCH == 0:
            after_epoch(done // EPOCH, METRICS[(done // EPOCH - 1) % len(METRICS)])
    return lrs


def ours(schedule, steps=STEPS, **cfg):
    cfg = {"optimizer": {"_target_": "torch.optim.SGD", "lr": LR}, "schedule": schedule, **cfg}
    optimizer = build_optimizer(torch.nn.Linear(1, 1), cfg)
    scheduler = build_scheduler(optimizer, cfg, steps, EPOCH)

    def after_epoch(_, metric):
        if scheduler.needs_metric:
            scheduler.step(metric)

    return lrs_of(optimizer, steps, lambda _: scheduler.step(), after_epoch)


def timms(name, group=None, **arguments):
    optimizer = stock(**group or {})
    usual = {"warmup_epochs": 2, "warmup_lr": 0.05, "min_lr": 0.001, "updates_per_epoch": EPOCH}
    scheduler, epochs = create_scheduler_v2(optimizer, name, EPOCHS, **usual | arguments)
    return lrs_of(optimizer, epochs * EPOCH, scheduler.step_update, scheduler.step)


def transformers_own(name, warmup, **arguments):
    get_scheduler = pytest.importorskip("transformers.optimization").get_scheduler
    scheduler = get_scheduler(name, optimizer := stock(), warmup, STEPS, arguments)
    if "plateau" in name:
        return lrs_of(optimizer, STEPS, lambda _: None, lambda _, metric: scheduler.step(metric))
    return lrs_of(optimizer, STEPS, lambda _: scheduler.step(), lambda *_: None)


TIMM_NUMBERS = {"warmup": "2 epochs", "start_ratio": 0.05 / LR, "min_lr": 0.001}


@pytest.mark.parametrize(
    ("name", "arguments", "numbers"),
    [
        ("cosine", {}, {}),
        ("poly", {"decay_rate": 2}, {"power": 2}),
        ("step", {"decay_epochs": 3, "decay_rate": 0.5}, {"drop_every": "3 epochs", "gamma": 0.5}),
        ("multistep", {"decay_milestones": [5, 8]}, {"milestones": ["4 epochs", "7 epochs"]}),
        ("wsd", {"decay_epochs": 4}, {"cooldown": "4 epochs"}),
        ("constant", {}, {}),
        (
            "plateau",
            {"patience_epochs": 1, "decay_rate": 0.5, "warmup_epochs": 0},
            {"patience": 1, "gamma": 0.5, "warmup": 0},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_schedulers(name, arguments, numbers):
    if name in ("wsd", "constant"):
        pytest.importorskip("timm.scheduler.wsd_lr", reason="this timm is too old to have them")
    schedule = keys_for(f"timm `{name}`") | TIMM_NUMBERS | numbers
    assert ours(schedule) == pytest.approx(timms(name, **arguments))


@pytest.mark.parametrize(
    ("option", "arguments", "epochs"),
    [
        ("warmup_prefix", {"warmup_prefix": True}, 12),
        ("cooldown_epochs", {"cooldown_epochs": 2}, 12),
        ("sched_on_updates", {"step_on_epochs": False}, 10),
    ],
)
def test_timms_options(option, arguments, epochs):
    schedule = keys_for("timm `cosine`") | TIMM_NUMBERS | keys_for(f"timm's `{option}`")
    assert ours(schedule, epochs * EPOCH) == pytest.approx(timms("cosine", **arguments))


def test_timms_layer_decay_scales_the_floor_too():
    schedule = keys_for("timm `cosine`") | TIMM_NUMBERS | {"min_lr": None, "end_ratio": 0.001 / LR}
    lrs = ours(schedule, group={"low": {"select": "all", "lr_mult": 0.25}})
    assert lrs == pytest.approx(timms("cosine", {"lr_scale": 0.25}))


@pytest.mark.parametrize(
    ("name", "warmup", "arguments", "numbers"),
    [
        ("linear", 4, {}, {}),
        ("cosine", 4, {}, {}),
        ("constant", 0, {}, {}),
        ("constant_with_warmup", 4, {}, {}),
        ("inverse_sqrt", 4, {}, {}),
        ("polynomial", 4, {"power": 2}, {"power": 2}),
        ("cosine_with_min_lr", 4, {"min_lr_rate": 0.1}, {"end_ratio": 0.1}),
        ("cosine_with_restarts", 0, {"num_cycles": 3}, {"cycles": 3}),
        (
            "warmup_stable_decay",
            4,
            {"num_decay_steps": 8, "min_lr_ratio": 0.1},
            {"cooldown": 8, "end_ratio": 0.1},
        ),
        ("reduce_lr_on_plateau", 0, {"patience": 1, "factor": 0.5}, {"patience": 1, "gamma": 0.5}),
    ],
)
def test_transformers_schedulers(name, warmup, arguments, numbers):
    schedule = keys_for(f"transformers .*`{name}`") | {"warmup": warmup} | numbers
    assert ours(schedule) == pytest.approx(transformers_own(name, warmup, **arguments), rel=1e-9)


def test_transformers_timescale():
    optimization = pytest.importorskip("transformers.optimization")
    scheduler = optimization.get_inverse_sqrt_schedule(optimizer := stock(), 4, timescale=9)
    theirs = lrs_of(optimizer, STEPS, lambda _: scheduler.step(), lambda *_: None)
    assert ours({"kind": "inverse_sqrt", "warmup": 4, "timescale": 9}) == pytest.approx(theirs)


def test_transformers_restarts_after_a_warmup():
    stages = [
        {"steps": 6, "schedule": {"kind": "constant", "warmup": "100%"}},
        {"schedule": {"kind": "cosine", "cycles": 3}},
    ]
    theirs = transformers_own("cosine_with_restarts", 6, num_cycles=3)
    assert ours({"kind": "stages", "stages": stages}) == pytest.approx(theirs)


def test_transformers_other_cosine_counts_from_one():
    name = "cosine_warmup_with_min_lr"
    lrs = ours(keys_for(f"transformers `{name}`") | {"warmup": 4, "end_ratio": 0.1})
    assert lrs == pytest.approx(transformers_own(name, 4, min_lr_rate=0.1))
