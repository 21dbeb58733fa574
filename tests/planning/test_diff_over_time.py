"""`diff` is empty only if training would be the same: intervals, curves and the whole run."""

import math

import pytest
import timm.scheduler
import torch
import yaml
from torch.optim import lr_scheduler

from hydra_optim import ConfigError, build_optimizer, build_scheduler, compose, export, resolve
from tests.helpers import Net, assert_identical, model_of, train

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

SGD = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
MODEL = model_of({"a": [1], "b": [1], "c": [1]})
HELD = {"kind": "cosine", "every": "1 epoch"}
RISE = {"points": [[0, 0.8], [10, 0.9]]}


def plan(**keys):
    return resolve(MODEL, {"optimizer": SGD} | keys)


def old_with(make):
    old = torch.optim.SGD(MODEL.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    return old, make(old)


def cosine(old):
    return lr_scheduler.CosineAnnealingLR(old, 20)


@pytest.mark.parametrize("make", [cosine, lambda old: timm.scheduler.CosineLRScheduler(old, 20)])
@pytest.mark.parametrize(
    ("length", "counted"), [((20, 1), "20 of 20 epochs"), ((200, 10), "of 200 steps")]
)
def test_a_scheduler_that_is_stepped_once_an_epoch_needs_every(make, length, counted):
    old = old_with(make)
    assert plan(schedule=HELD).diff(*old, *length) == []
    [line] = plan(schedule={"kind": "cosine"}).diff(*old, *length)
    assert counted in line
    assert plan(schedule=HELD | {"every": "2 epochs"}).diff(*old, *length)


def test_a_shape_that_is_flat_within_epochs_needs_no_every():
    old = old_with(lambda old: lr_scheduler.MultiStepLR(old, [3]))
    in_epochs, in_steps = (
        plan(schedule={"kind": "multistep", "milestones": [when]}) for when in ("3 epochs", 3)
    )
    assert in_epochs.diff(*old, 20, 1) == []
    assert "within epoch 0; 3 of 20 epochs" in in_steps.diff(*old, 20, 1)[0]
    assert in_steps.diff(*old, 20, 1, scheduler_interval="step") == []
    assert "give scheduler_interval='epoch'" in in_epochs.diff(*old, 200, 10)[0]
    assert in_epochs.diff(*old, 200, 10, scheduler_interval="epoch") == []


def test_a_stated_interval_is_the_only_one_tried():
    old = old_with(cosine)
    assert plan(schedule=HELD).diff(*old, 200, 10, scheduler_interval="step")
    [line] = plan(schedule={"kind": "cosine"}).diff(*old, 200, 10, scheduler_interval="epoch")
    assert line.endswith("at step 1; 180 of 200 steps differ")
    for arguments, message in [((None, "epoch"), "steps_per_epoch"), ((10, "batch"), "'step' or")]:
        with pytest.raises(ConfigError, match=message):
            plan().diff(*old, 200, *arguments)


def test_every_also_equals_a_scheduler_that_holds_the_lr_itself():
    old = old_with(
        lambda old: lr_scheduler.LambdaLR(old, lambda n: (1 + math.cos(n // 10 * math.pi / 20)) / 2)
    )
    assert plan(schedule=HELD).diff(*old, 200, 10) == []


def test_each_scheduler_has_its_interval_and_its_place_in_the_run():
    old, both = old_with(lambda old: [lr_scheduler.MultiStepLR(old, [n]) for n in (2, 45)])
    old.step()
    for scheduler, calls in zip(both, (3, 32), strict=True):
        for _ in range(calls):
            scheduler.step()
    ours = plan(schedule={"kind": "multistep", "milestones": ["2 epochs", 46]})
    [line] = ours.diff(old, both, 60, 10, ["epoch", "step"])
    assert line.endswith("at step 45; 1 of 28 steps differ")


def test_a_scheduler_that_ends_too_early_is_named():
    old = old_with(lambda old: lr_scheduler.OneCycleLR(old, 0.1, total_steps=20))
    with pytest.raises(ConfigError, match=r"fails after step 20 .*scheduler_interval='epoch'"):
        plan().diff(*old, 200, 10)


def test_one_cycles_momentum_is_matched_by_a_curve():
    old = old_with(lambda old: lr_scheduler.OneCycleLR(old, 0.1, total_steps=20, pct_start=0.5))
    lr = {"kind": "curve", "points": [[0, 0.04], [9, 1], [19, 4e-6]], "between": "cosine"}
    momentum = {"points": [[0, 0.95], [9, 0.85], [19, 0.95]], "between": "cosine"}
    assert plan(schedule=lr, option_schedules={"momentum": momentum}).diff(*old, 20) == []
    [line] = plan(schedule=lr).diff(*old, 20)
    assert "momentum 0.9 here, 0.95 there at step 0" in line


def test_a_fixed_difference_is_said_once_and_equal_curves_by_other_words_not_at_all():
    assert plan().diff(plan(optimizer=SGD | {"momentum": 0.5}), total_steps=5)[0] == (
        "a: momentum 0.9 here, 0.5 there"
    )
    flat = {"momentum": {"points": [[0, 0.5]]}}
    assert plan(option_schedules=flat).diff(plan(), total_steps=5)
    assert plan(option_schedules=flat).diff(plan(optimizer=SGD | {"momentum": 0.5}), None, 5) == []
    timed = {"schedule": {"kind": "linear"}, "option_schedules": {"momentum": RISE}}
    assert plan(**timed).diff(plan(group={"x": {"select": "all"} | timed}), total_steps=20) == []


def rule(**effects):
    return {"group": {"x": {"select": {"name": ["a", "b"]}, **effects}}}


NEW_KEYS = [
    {"option_schedules": {"momentum": RISE}},
    {"weight_decay_schedule": {"kind": "linear", "end_ratio": 2}},
    {"weight_average": {"decay": 0.9}},
    {"weight_average": {"decay": RISE, "every": 2}},
    rule(option_schedules={"momentum": RISE}),
    rule(weight_decay_schedule={"kind": "linear", "end_ratio": 2}),
    rule(grad_clip={"norm": 1}),
]


@pytest.mark.parametrize("total_steps", [None, 20])
@pytest.mark.parametrize("keys", NEW_KEYS)
def test_two_plans_differ_by_any_of_these(keys, total_steps):
    assert plan(**keys).diff(plan(**keys), total_steps=total_steps) == []
    assert plan(**keys).diff(plan(), total_steps=total_steps)
    assert plan().diff(plan(**keys), total_steps=total_steps)
    assert plan().diff(build_optimizer(MODEL, {"optimizer": SGD} | keys))


def test_what_text_or_curves_would_hide():
    first, second = (
        plan(option_schedules={"momentum": {"function": lambda t, total, v=v: v}})
        for v in (0.1, 0.2)
    )
    assert first.diff(second) and not first.diff(first)
    first, second = (plan(schedule={"kind": "plateau", "patience": n}) for n in (1, 2))
    assert first.diff(second, total_steps=20) and not first.diff(first, total_steps=20)
    assert first.diff(old_with(bool)[0], total_steps=20)
    apart = {name: {"select": {"name": name}, "grad_clip": {"norm": 1}} for name in "ab"}
    assert len(plan(group=apart).diff(plan(**rule(grad_clip={"norm": 1})))) == 2
    half = torch.nn.Linear(1, 1).bfloat16()
    first, second = (resolve(half, compose(f"weight_rounding={r}")) for r in ("auto", "nearest"))
    assert first.diff(second) == ["weight_rounding: stochastic here, nearest there"]


def test_what_the_manual_says_is_ignored():
    other = plan(grad_clip={"norm": 1}, lookahead={"k": 5}, schedule={"kind": "cosine"})
    assert plan().diff(other) == []


RULES = """
optimizer: {_target_: torch.optim.AdamW, lr: 0.01, weight_decay: 0.1}
option_schedules: {beta2: {points: [[0, 0.9], [8, 0.99]]}}
group:
  wide: {select: {name: [head, hidden]}, grad_clip: {norm: 0.02}}
  head:
    select: {name: head}
    grad_clip: {value: 0.001}
    option_schedules: {beta1: {points: [[0, 0.5], [8, 0.9]]}}
  stem:
    select: {name: stem}
    weight_decay: 0.002
    independent_decay: true
    weight_decay_schedule: {kind: linear, end_ratio: 3}
"""


@pytest.mark.parametrize("cfg", [yaml.safe_load(RULES), compose("schedule=one_cycle")])
def test_our_own_optimizer_is_exported_whole_in_mid_run(cfg):
    def started(cfg, steps):
        optimizer = build_optimizer(model := Net(), cfg)
        train(model, optimizer, range(steps), scheduler := build_scheduler(optimizer, cfg, 10))
        return model, optimizer, scheduler

    model, old, scheduler = started(cfg, 4)
    written = yaml.safe_load(export(model, old))
    assert resolve(model, cfg).diff(old) == resolve(model, written).diff(old, scheduler, 10) == []
    assert_identical(started(written, 4)[0].state_dict(), model.state_dict())


def test_a_function_that_came_as_an_object_cannot_be_exported():
    cfg = {"optimizer": SGD} | rule(option_schedules={"momentum": {"function": lambda t, n: 0.5}})
    with pytest.raises(ConfigError, match="dotted path"):
        export(MODEL, build_optimizer(MODEL, cfg))


def test_the_averages_decay_is_compared_as_lr_transfer_has_raised_it():
    def config(decay, **keys):
        return {"optimizer": SGD, "weight_average": {"decay": decay}} | keys

    doubled = config(0.5, lr_transfer={"base_batch_size": 8, "batch_size": 16})
    transferred = resolve(MODEL, doubled)
    assert transferred.diff(build_optimizer(MODEL, doubled)) == []
    with_twice_the_lr = {"optimizer": SGD | {"lr": 0.2}}
    assert transferred.diff(resolve(MODEL, config(0.25, **with_twice_the_lr))) == []
    [line] = transferred.diff(resolve(MODEL, config(0.5, **with_twice_the_lr)))
    assert line == "weight_average: {'decay': 0.25} here, {'decay': 0.5} there"
