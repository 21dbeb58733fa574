import json
import math
import random

import pytest
import torch
from torch.optim import lr_scheduler

from hydra_optim import (
    ConfigError,
    OptimWarning,
    build_optimizer,
    build_scheduler,
    compose,
    resolve,
)
from hydra_optim.schedules.preview import preview_schedule
from tests.helpers import (
    Net,
    assert_identical,
    distributed_round_trip,
    loss_at,
    model_of,
    presets,
    through_a_file,
    train,
    unit_step,
    weights,
)
from tests.schedules.helpers import TORCH, UNIT, built, curves, rule_for_b

pytestmark = pytest.mark.filterwarnings(
    "error::hydra_optim.OptimWarning", "ignore:torch.distributed is disabled"
)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"kind": "constant", "warmup": 2}, [0, 0.5, 1, 1, 1, 1]),
        ({"kind": "constant", "warmup": "50%", "start_ratio": 0.2}, [0.2, 0.6, 1, 1, 1, 1]),
        ({"kind": "linear"}, [1, 0.75, 0.5, 0.25, 0, 0]),
        ({"kind": "linear", "warmup": 0.5, "end_ratio": 0.2}, [0.2, 0.6, 1, 0.6, 0.2, 0.2]),
        ({"kind": "linear", "extend": 1}, [1, 0.8, 0.6, 0.4, 0, 0]),
        ({"kind": "linear", "cycles": 2}, [1, 0.5, 1, 0.5, 0, 0]),
        ({"kind": "cosine", "warmup": 1}, [0, 1, 0.75, 0.25, 0, 0]),
        ({"kind": "poly", "power": 2}, [1, 9 / 16, 1 / 4, 1 / 16, 0, 0]),
        ({"kind": "wsd", "warmup": 1, "cooldown": 2}, [0, 1, 1, 0.5, 0, 0]),
        ({"kind": "multistep", "milestones": [1, 0.7], "gamma": 0.5}, [1, 0.5, 0.5] + [0.25] * 3),
        ({"kind": "multistep", "milestones": 1, "warmup": 2}, [0, 0.05] + [0.1] * 4),
        ({"kind": "multistep", "milestones": [1, 2], "min_lr": 0.05}, [1, 0.1] + [0.05] * 4),
    ],
)
def test_shapes_worked_out_by_hand(schedule, expected):
    assert curves(4, 6, schedule=schedule) == [pytest.approx(expected)]


def test_weight_decay_rises_and_zero_stays_zero():
    schedule = {"kind": "linear", "end_ratio": 10}
    rules = rule_for_b(weight_decay_mult=0)
    found = curves(2, 3, "weight_decay", weight_decay_schedule=schedule, group=rules)
    assert found == [pytest.approx([0.04, 0.22, 0.4]), [0, 0, 0]]


def test_a_rules_schedule_runs_over_its_unfrozen_steps():
    rules = rule_for_b(schedule={"kind": "linear"}, freeze_until=2, freeze_from=0.75)
    assert curves(8, group=rules) == [[1] * 8, [0, 0, 1, 0.75, 0.5, 0.25, 0, 0]]


def test_a_share_is_not_thrown_off_by_binary_fractions():
    assert curves(100, group=rule_for_b(freeze_until=0.07))[1].index(1) == 7


def test_multipliers_above_the_floor_split_groups_with_one_lr():
    rules = {"a": {"select": {"name": "a"}, "lr": 0.5}, **rule_for_b(lr_mult=0.5)}
    cfg = {"schedule": {"kind": "constant", "min_lr": 0.2, "mult_above_min": True}}
    assert curves(1, group=rules, **cfg) == [[0.5], [pytest.approx(0.6)]]
    with pytest.raises(ConfigError, match="different lr multipliers"):
        build_scheduler(built(1, group=rules)[1], cfg, 1)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_equals_torch_after_warm_up_and_across_a_resume(mode):
    cfg = {"schedule": {"kind": "plateau", "mode": mode, "patience": 2, "gamma": 0.7, "warmup": 3}}
    _, optimizer, scheduler = built(60, **cfg)
    for _ in range(3):
        scheduler.step(0.0)  # ignored during warm-up
        scheduler.step()
    plain = torch.optim.SGD(Net().parameters(), lr=1)
    reference = lr_scheduler.ReduceLROnPlateau(plain, mode, factor=0.7, patience=2)
    rng = random.Random(0)
    for step in range(50):
        metric = math.nan if step == 9 else 1 + rng.choice([0.1, 1e-4]) * rng.gauss(0, 1)
        scheduler.step(metric)
        reference.step(metric)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(plain.param_groups[0]["lr"])
        saved = json.loads(json.dumps(scheduler.state_dict()))
        _, optimizer, scheduler = built(60, **cfg)
        scheduler.load_state_dict(saved)
    assert scheduler.last_epoch == 3
    assert plain.param_groups[0]["lr"] < 0.1


def test_a_metric_for_another_kind_is_refused():
    with pytest.raises(ConfigError, match="only a plateau"):
        built(4)[2].step(0.5)


def test_ratios_hold_at_every_step_without_a_shared_floor():
    for seed in range(80):
        rng = random.Random(seed)
        kind = presets("schedule")[seed % 10]
        is_preset = seed < 10 or kind == "one_cycle"
        schedule = dict(compose(f"schedule={kind}").schedule) if is_preset else None
        if schedule is None:
            own = {"wsd": {"cooldown": 2}, "multistep": {"milestones": [0.3, 0.6]}}
            inner = {
                "kind": "cosine" if kind == "stages" else kind,
                "warmup": rng.choice([0, 2, 0.2]),
                "start_ratio": rng.choice([None, 0.3]),
                "end_ratio": rng.choice([None, 0.1]),
                **own.get(kind, {"patience": 0} if kind == "plateau" else {}),
            }
            staged = {"kind": "stages", "stages": [{"steps": 0.5, "schedule": inner}] * 2}
            schedule = staged if kind == "stages" else inner
            schedule["cycles"] = 1 if kind in ("plateau", "inverse_sqrt") else rng.choice([1, 3])
        ratio, total = rng.uniform(0.01, 10), rng.randrange(20, 50)
        _, _, scheduler = built(total, schedule=schedule, group=rule_for_b(lr_mult=ratio))
        for _ in range(total):
            first, second = scheduler.get_last_lr()
            assert 0 <= first <= 1
            assert second == pytest.approx(first * ratio, rel=1e-12, abs=0), seed
            if scheduler.needs_metric:
                scheduler.step(rng.random())
            scheduler.step()


@pytest.mark.parametrize("name", ["adamw", "rmsproptf", "lamb", "fusedlamb"])
def test_a_timed_freeze_holds_weights_and_state_and_stays_out_of_the_norm(name):
    rule = "+group.window={select:{name:stem},freeze_until:2,freeze_from:5}"
    cfg = compose(f"optimizer={name}", rule, "lookahead.k=3", "grad_clip.norm=0.5")
    model, optimizer, scheduler = built(10, Net(), **cfg)

    def stem():
        held = [g.get("step", 0) * 1.0 for g in optimizer.param_groups if "frozen" in g]
        moments = through_a_file(optimizer.state.get(model.stem.weight, {}))
        return weights(model.stem), moments, list(map(float, held))

    for step in range(10):
        before = stem()
        loss_at(model, step).backward()
        others = [p.grad.flatten() for n, p in model.named_parameters() if not n.startswith("stem")]
        norm_without_stem = torch.cat(others).norm().item()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if 2 <= step < 5:
            assert not torch.equal(before[0]["weight"], model.stem.weight)
        else:
            assert_identical(stem(), before)
            assert optimizer.grad_norm.item() == pytest.approx(norm_without_stem)


@pytest.mark.parametrize(("frozen", "free"), ["ab", "ba"])
def test_lookahead_keeps_its_beat_whichever_group_is_frozen(frozen, free):
    rules = {"late": {"select": {"name": frozen}, "freeze_until": 3}}
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1}
    model, optimizer, scheduler = built(6, optimizer=sgd, group=rules, lookahead={"k": 2})
    paths = {"a": [], "b": []}
    for _ in range(6):
        unit_step(model, optimizer)
        scheduler.step()
        for name, weight in model.named_parameters():
            paths[name].append(weight.item())
    assert paths[free] == pytest.approx([0.9, 0.9, 0.8, 0.8, 0.7, 0.7])
    assert paths[frozen] == pytest.approx([1, 1, 1, 0.95, 0.85, 0.85])


@pytest.mark.parametrize("how", ["scheduler first", "optimizer first", "distributed"])
@pytest.mark.parametrize("extras", [("optimizer=lamb",), ("group=muon", "lookahead.k=3")])
def test_a_resume_in_or_around_a_freeze_equals_the_unbroken_run(how, extras, tmp_path):
    cfg = compose(
        "schedule=cosine",
        "schedule.warmup=3",
        "weight_decay_schedule={kind:cosine,end_ratio:10}",
        "+group.window={select:{name:hidden},freeze_until:2,freeze_from:5}",
        *extras,
    )
    unbroken, optimizer, scheduler = built(7, Net(), **cfg)
    train(unbroken, optimizer, range(7), scheduler)
    for stop in range(7):
        first = built(7, Net(), **cfg)
        train(*first[:2], range(stop), first[2])
        saved = through_a_file([part.state_dict() for part in first])
        model = Net(seed=1)
        optimizer = build_optimizer(model, cfg)
        if how == "optimizer first":
            optimizer.load_state_dict(saved[1])
        scheduler = build_scheduler(optimizer, cfg, 7)
        scheduler.load_state_dict(saved[2])
        if how == "scheduler first":
            optimizer.load_state_dict(saved[1])
        if how == "distributed":
            distributed_round_trip(tmp_path / str(stop), first[:2], (model, optimizer))
        else:
            model.load_state_dict(saved[0])
        train(model, optimizer, range(stop, 7), scheduler)
        assert_identical(model, unbroken)


WARM = {"_target_": TORCH + "LinearLR", "start_factor": 0.1, "total_iters": 3}
COSINE = {"_target_": TORCH + "CosineAnnealingLR", "T_max": 10}


@pytest.mark.parametrize(
    ("node", "by_hand"),
    [
        (COSINE, lambda o: lr_scheduler.CosineAnnealingLR(o, 10)),
        (
            {"_target_": TORCH + "OneCycleLR", "max_lr": [2, 0.2]},
            lambda o: lr_scheduler.OneCycleLR(o, [2, 0.2], 10),
        ),
        (
            {"_target_": TORCH + "SequentialLR", "schedulers": [WARM, COSINE], "milestones": [3]},
            lambda o: lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o, 0.1, 1, 3), lr_scheduler.CosineAnnealingLR(o, 10)], [3]
            ),
        ),
    ],
)
def test_a_torch_scheduler_by_target_with_a_resume_at_every_step(node, by_hand):
    cfg = {"optimizer": {**UNIT, "momentum": 0.9}, "group": rule_for_b(lr_mult=0.1)}
    model, optimizer, scheduler = built(10, schedule=node, **cfg)
    groups = [{"params": [model.a]}, {"params": [model.b], "lr": 0.1}]
    plain = torch.optim.SGD(groups, lr=1, momentum=0.9)
    reference = by_hand(plain)
    for _ in range(9):
        for pair in ((optimizer, scheduler), (plain, reference)):
            unit_step(model, pair[0])
            pair[1].step()
        saved = json.dumps(scheduler.state_dict()), optimizer.state_dict()
        _, optimizer, scheduler = built(10, model, schedule=node, **cfg)
        optimizer.load_state_dict(saved[1])
        scheduler.load_state_dict(json.loads(saved[0]))
        for ours, theirs in zip(optimizer.param_groups, plain.param_groups, strict=True):
            assert (ours["lr"], ours["momentum"]) == (theirs["lr"], theirs["momentum"])


@pytest.mark.parametrize(
    ("schedule", "rule", "message"),
    [
        ({"_target_": TORCH + "OneCycleLR", "max_lr": 1}, {"lr_mult": 0.1}, "erase the ratios"),
        (COSINE, {"freeze_until": 2}, "cannot follow the freeze_until"),
        (COSINE, {"schedule": {"kind": "linear"}}, "cannot follow the schedule"),
        (None, {"freeze_until": 6, "freeze_from": 0.5}, "never train"),
        ({"kind": "wsd", "warmup": 6, "cooldown": 6}, {"lr_mult": 2}, "does not fit"),
        ({"kind": "cosine", "warmup": 1.0}, {"lr_mult": 2}, "ambiguous"),
    ],
)
def test_what_cannot_work_is_refused(schedule, rule, message):
    with pytest.raises(ConfigError, match=message):
        built(10, schedule=schedule, group=rule_for_b(**rule))


@pytest.mark.parametrize(
    ("schedule", "rule", "message"),
    [
        ({"kind": "cosine", "warmup": 500}, {}, "warmup=500 is longer"),
        ({"kind": "cosine", "cycles": 50}, {}, "cycles=50"),
        ({"kind": "cosine", "min_lr": 5}, {}, "nothing will decay"),
        ({"kind": "multistep", "milestones": [5, 30]}, {}, r"\[30\], beyond"),
        (
            {"kind": "stages", "stages": {"steps": 4, "schedule": {"kind": "linear"}}},
            {},
            "end before",
        ),
        (None, {"freeze_until": 500}, "frozen for all 10"),
        (None, {"freeze_from": 0}, "frozen for all 10"),
    ],
)
def test_a_setting_that_the_run_never_reaches_warns(schedule, rule, message):
    with pytest.warns(OptimWarning, match=message):
        built(10, schedule=schedule, group=rule_for_b(lr_mult=2, **rule))


def test_a_shared_floor_never_raises_a_group():
    found = curves(2, 3, schedule={"kind": "linear", "min_lr": 0.5}, group=rule_for_b(lr=0.1))
    assert found == [[1, 0.75, 0.5], [0.1] * 3]


def test_a_group_added_later_joins_the_schedule():
    _, optimizer, scheduler = built(4, schedule={"kind": "linear"})
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.2})
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.75, 0.15])


def test_the_preview_needs_only_the_plan():
    cfg = {"optimizer": UNIT, "schedule": {"kind": "linear"}, "group": rule_for_b(freeze_from=2)}
    plan = resolve(model_of({"a": [1], "b": [1]}), cfg)
    expected = {"default": [1, 0.75, 0.5, 0.25], "b": [1, 0.75, 0, 0]}
    assert preview_schedule(plan, cfg, 4) == ([0, 1, 2, 3], {"lr": expected})


def test_a_longer_run_follows_its_scheduler_and_a_forgotten_one_warns():
    cfg = {"schedule": {"kind": "linear"}, "group": rule_for_b(freeze_from=0.5)}
    model, old, old_scheduler = built(4, **cfg)
    for _ in range(4):
        unit_step(model, old)
        old_scheduler.step()
    _, optimizer, scheduler = built(16, model, **cfg)
    scheduler.load_state_dict(old_scheduler.state_dict())
    optimizer.load_state_dict(old.state_dict())
    assert scheduler.get_last_lr() == [0.75, 0.75]
    with pytest.warns(OptimWarning, match="from 0 to 0.75, because the length"):
        unit_step(model, optimizer)

    _, optimizer, scheduler = built(16, model, **cfg)
    optimizer.load_state_dict(old.state_dict())
    with pytest.warns(OptimWarning, match="saved at step 4.*at step 0"):
        unit_step(model, optimizer)


def test_a_hand_built_optimizer_keeps_its_tensor_lr_and_timms_layer_decay():
    lr, (a, b) = torch.tensor(1.0), model_of({"a": [1], "b": [1]}).parameters()
    optimizer = torch.optim.SGD([{"params": [a], "lr": lr}, {"params": [b], "lr_scale": 0.5}], 1)
    scheduler = build_scheduler(optimizer, {"schedule": {"kind": "linear"}}, 4)
    before = scheduler.get_last_lr()
    scheduler.step()
    assert (before, lr, optimizer.param_groups[1]["lr"]) == ([1, 0.5], 0.75, 0.375)


def test_milestones_can_raise_weight_decay_up_to_a_ceiling():
    schedule = {"kind": "multistep", "milestones": [1, 2], "gamma": 2, "end_ratio": 3}
    found = curves(3, key="weight_decay", weight_decay_schedule=schedule)
    assert found == [pytest.approx([0.04, 0.08, 0.12])]
