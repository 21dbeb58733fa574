"""Someone else changes what we schedule, or the loop and the schedule part ways."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.swa_utils import SWALR

from hydra_optim import build_optimizer, build_scheduler
from tests.helpers import Net, distributed_round_trip, loss_at, model_of, through_a_file, train
from tests.schedules.helpers import TORCH, UNIT, built, one_warning, rule_for_b, run

pytestmark = pytest.mark.filterwarnings(
    "error::hydra_optim.OptimWarning",
    "ignore:torch.distributed is disabled",
    "ignore:Detected call of",
)

COSINE = {"kind": "cosine"}
PLATEAU = {"kind": "plateau", "patience": 0, "gamma": 0.5}
ONE_CYCLE = {"_target_": TORCH + "OneCycleLR", "max_lr": [1, 0.1]}
SLOW_B = rule_for_b(lr_mult=0.1)


def resumed(parts, total, order, **cfg):
    model, saved, scheduler_state = parts[0], *through_a_file([p.state_dict() for p in parts[1:]])
    cfg = {"optimizer": UNIT, **cfg}
    optimizer = build_optimizer(model, cfg)
    if order == "optimizer first":
        optimizer.load_state_dict(saved)
    scheduler = build_scheduler(optimizer, cfg, total)
    scheduler.load_state_dict(scheduler_state)
    if order == "scheduler first":
        optimizer.load_state_dict(saved)
    return model, optimizer, scheduler


each_order = pytest.mark.parametrize("order", ["optimizer first", "scheduler first"])


@pytest.mark.parametrize("extra", [{}, {"lookahead": {"k": 2}}])
@pytest.mark.parametrize(
    ("key", "value", "cfg"),
    [
        ("lr", 0.5, {"schedule": COSINE}),
        ("lr", 0.5, {}),
        ("weight_decay", 0.5, {"weight_decay_schedule": COSINE | {"end_ratio": 2}}),
        ("momentum", 0.5, {"schedule": ONE_CYCLE, "optimizer": UNIT | {"momentum": 0.9}}),
        (
            "betas",
            (0.5, 0.9),
            {"schedule": ONE_CYCLE, "optimizer": {"_target_": "torch.optim.Adam"}},
        ),
    ],
)
def test_an_overwritten_value_warns_once(key, value, cfg, extra):
    model, optimizer, scheduler = built(20, group=SLOW_B, **cfg, **extra)
    run(model, optimizer, 3, scheduler.step)
    with one_warning(rf"{key}=\(?0.5.* in group 'b'.*replan"):
        run(
            model,
            optimizer,
            9,
            scheduler.step,
            lambda: optimizer.param_groups[1].update({key: value}),
        )


def test_values_that_we_do_not_schedule_are_the_users():
    model, optimizer, scheduler = built(9, schedule=COSINE)
    optimizer.param_groups[0].update(weight_decay=0.5, momentum=0.5)
    run(model, optimizer, 9, scheduler.step)
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


def test_a_tensor_lr_changed_in_place_in_a_hand_built_optimizer():
    model, lr = model_of({"a": [1]}), torch.tensor(1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scheduler = build_scheduler(optimizer, {"schedule": COSINE}, 9)
    run(model, optimizer, 3, scheduler.step)
    lr.fill_(0.5)
    with one_warning("lr=0.5"):
        scheduler.step()


def test_two_schedulers_at_once():
    model, optimizer, scheduler = built(20, schedule=COSINE, group=SLOW_B)
    with one_warning("two schedulers"):
        run(model, optimizer, 20, scheduler.step, lr_scheduler.ExponentialLR(optimizer, 0.5).step)


@pytest.mark.parametrize("moment", ["fresh", "loaded", "loaded, with its scheduler built"])
def test_an_lr_set_before_the_scheduler_is_built_or_loaded(moment):
    cfg = {"optimizer": UNIT, "schedule": COSINE}
    model, old, old_scheduler = built(9, **cfg)
    run(model, old, 3, old_scheduler.step)
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, 9) if "built" in moment else None
    if moment != "fresh":
        optimizer.load_state_dict(old.state_dict())
    optimizer.param_groups[0]["lr"] = 0.3
    with one_warning("lr=0.3"):
        (scheduler or build_scheduler(optimizer, cfg, 9)).load_state_dict(
            old_scheduler.state_dict()
        )


@pytest.mark.parametrize("every", [1, 6])
@pytest.mark.parametrize("total", [10, 40])
def test_swa_takes_over_in_silence(every, total):
    model, optimizer, scheduler = built(total, schedule=COSINE)
    swa = SWALR(optimizer, swa_lr=0.05, anneal_epochs=2)
    run(model, optimizer, 10, scheduler.step)
    for _ in range(30 // every):
        run(model, optimizer, every)
        swa.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05)


@each_order
def test_a_resume_keeps_the_lr_of_whoever_took_over(order):
    parts = model, optimizer, scheduler = built(20, schedule=COSINE)
    run(model, optimizer, 10, scheduler.step)
    run(model, optimizer, 5, SWALR(optimizer, 0.1, 10, "linear").step)
    model, optimizer, scheduler = resumed(parts, 20, order, schedule=COSINE)
    run(model, optimizer, 30)
    assert scheduler.get_last_lr() == pytest.approx([0.3])  # half way from 0.5 to 0.1


@pytest.mark.parametrize(
    ("steps", "cfg", "pattern"),
    [
        (0, {"schedule": COSINE}, "so schedule is not carried out"),
        (0, {"schedule": COSINE | {"warmup": 3}}, "once after each optimizer step"),
        (2, {"group": rule_for_b(freeze_until=9)}, "timed freeze of group 'b'"),
    ],
)
def test_a_takeover_that_loses_part_of_the_config(steps, cfg, pattern):
    model, optimizer, scheduler = built(20, **cfg)
    run(model, optimizer, steps, scheduler.step)
    with one_warning(pattern):
        run(model, optimizer, 15, lr_scheduler.ExponentialLR(optimizer, 0.9).step)


def test_a_waiting_swa_does_not_hide_a_scheduler_stepped_by_the_epoch():
    model, optimizer, scheduler = built(30, schedule=COSINE)
    SWALR(optimizer, swa_lr=0.05)
    with one_warning("once after each optimizer step"):
        for _ in range(3):
            run(model, optimizer, 10)
            scheduler.step()


@pytest.mark.parametrize(
    ("total", "cfg", "pattern"),
    [
        (10, {"schedule": COSINE}, "step 11.*10 steps by total_steps"),
        (10, {"schedule": COSINE | {"min_lr": 1e-6}}, "step 11.*total_steps"),
        (10, {"schedule": COSINE | {"end_ratio": 0.1}}, "step 21.*total_steps"),
        (10, {"group": rule_for_b(schedule={"kind": "linear"})}, "total_steps"),
        (10, {"schedule": ONE_CYCLE | {"max_lr": 1}}, "total_steps"),
        (
            30,
            {"schedule": {"_target_": TORCH + "CosineAnnealingLR", "T_max": 15}},
            "schedule.T_max",
        ),
        (
            None,
            {"schedule": {"kind": "stages", "stages": {"steps": 9, "schedule": COSINE}}},
            "stages",
        ),
    ],
)
@each_order
def test_a_run_that_outlives_its_schedule_after_a_resume(total, cfg, pattern, order):
    parts = built(total, **cfg)
    run(*parts[:2], 8, parts[2].step)
    model, optimizer, scheduler = resumed(parts, total, order, **cfg)
    with one_warning(pattern):
        run(model, optimizer, 22, scheduler.step)


def test_a_scheduler_that_is_stopped_at_its_end_is_not_called_slow():
    model, optimizer, scheduler = built(10, schedule=COSINE)
    run(model, optimizer, 11, scheduler.step)  # one step over is a common way to count
    with one_warning("total_steps"):
        run(model, optimizer, 20)


@pytest.mark.parametrize(
    "cfg",
    [
        {"schedule": {"kind": "constant", "warmup": "20%"}},
        {"schedule": {"kind": "inverse_sqrt", "warmup": 2}},
        {"schedule": {"kind": "multistep", "milestones": [2, 4, 6]}},
        {"group": rule_for_b(schedule=COSINE, freeze_from=5)},
    ],
)
def test_a_shape_with_no_end_may_run_on(cfg):
    model, optimizer, scheduler = built(10, **cfg)
    run(model, optimizer, 30, scheduler.step)
    assert scheduler.get_last_lr()[0] > 0


@pytest.mark.parametrize("stepped", [True, False])
@pytest.mark.parametrize("schedule", [PLATEAU, {"_target_": TORCH + "ReduceLROnPlateau"}])
def test_a_plateau_without_metrics_warns_half_way(schedule, stepped):
    model, optimizer, scheduler = built(20, schedule=schedule)
    actions = [scheduler.step] * stepped
    run(model, optimizer, 10, *actions)
    with one_warning("no metric in 10 steps.*integrations"):
        run(model, optimizer, 15, *actions)


def test_a_long_run_hears_of_it_once_no_drop_could_come():
    model, optimizer, scheduler = built(12_012, schedule={"kind": "plateau"})
    with one_warning("no metric in 1001 steps"):
        run(model, optimizer, 1002, scheduler.step)


def test_metrics_alone_serve_a_plateau_unless_it_has_a_warm_up():
    def epochs(model, optimizer, scheduler):
        for metric in range(4):
            run(model, optimizer, 5)
            scheduler.step(float(metric))
        return scheduler.get_last_lr()

    assert epochs(*built(20, schedule=PLATEAU)) == [1 / 8]
    with one_warning(r"step\(metric\).*integrations"):
        assert epochs(*built(20, schedule=PLATEAU | {"warmup": 2})) == [0]


def test_a_plateau_in_a_late_stage_needs_no_metric_before_it():
    stages = [{"steps": 0.8, "schedule": COSINE}, {"steps": 0.2, "schedule": PLATEAU}]
    model, optimizer, scheduler = built(20, schedule={"kind": "stages", "stages": stages})
    run(model, optimizer, 18, scheduler.step)
    with one_warning("no metric"):
        run(model, optimizer, 1)


def test_saving_skipped_steps_round_trips_and_copies_are_no_interference(tmp_path):
    cfg = {"schedule": COSINE | {"warmup": 2}, "weight_decay_schedule": COSINE | {"end_ratio": 2}}
    model, optimizer, scheduler = built(20, Net(), **cfg)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(12):
        scaler.scale(loss_at(model, step) * (torch.inf if step % 4 == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % 5 == 0:  # plain SGD has no state, so every save takes the hidden step
            distributed_round_trip(tmp_path / str(step), (model, optimizer), (model, optimizer))
        scheduler.step()
        if step == 7:
            optimizer.load_state_dict(optimizer.state_dict())  # as accelerate does
    model, optimizer, scheduler = copy.deepcopy((model, optimizer, scheduler))
    train(model, optimizer, range(8), scheduler)
    assert scheduler.get_last_lr() == [0]


@pytest.mark.parametrize(
    ("node", "pattern"),
    [
        ({"_target_": "CosineAnnealingLR", "T_max": 9, "eta_min": 0.5}, "schedule.eta_min=0.5"),
        ({"_target_": "CosineAnnealingWarmRestarts", "T_0": 3, "eta_min": "1e-1"}, "eta_min"),
        ({"_target_": "ReduceLROnPlateau", "min_lr": [0, 0.2]}, "schedule.min_lr"),
    ],
)
def test_a_torch_floor_at_or_above_a_slow_group(node, pattern):
    node = node | {"_target_": TORCH + node["_target_"]}
    with one_warning(rf"{pattern}.* group 'b' \(lr 0.1\),"):
        built(9, schedule=node, group=SLOW_B)


def test_a_floor_inside_a_sequence_of_torch_schedulers():
    inner = {"_target_": TORCH + "CosineAnnealingLR", "T_max": 9, "eta_min": 0.5}
    node = {"_target_": TORCH + "SequentialLR", "schedulers": [inner], "milestones": []}
    with one_warning("schedule.schedulers.0.eta_min"):
        built(9, schedule=node, group=SLOW_B)
    built(9, schedule=node, group=rule_for_b(lr_mult=0.6))
