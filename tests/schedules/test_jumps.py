"""An lr never jumps in silence: on a resume, a branch, an adopt, a new length or an added group."""

import copy

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import build_optimizer, build_scheduler
from tests.helpers import ADAMW, model_of, through_a_file, unit_step
from tests.schedules.helpers import TORCH, UNIT, built, one_warning, rule_for_b, run

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
approx = pytest.approx

WSD = {"kind": "wsd", "warmup": 0.05, "cooldown": 0.2}
LINEAR = {"kind": "linear"}


def resumed(old, new, steps=50, scheduler_first=False):
    model, optimizer, scheduler = built(**old)
    run(model, optimizer, steps, scheduler.step)
    _, *fresh = built(model=model, **new)
    loads = list(zip(fresh, (optimizer, scheduler), strict=True))
    for each, saved in loads[:: -1 if scheduler_first else 1]:
        each.load_state_dict(through_a_file(saved.state_dict()))
    run(model, fresh[0], 3, fresh[1].step)


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"total": 4000, "schedule": WSD}, "at step 50 from 1 to 0.25, because the length"),
        (
            {"total": 100, "schedule": LINEAR},
            "from 1 to 0.5, because.*was {kind: wsd.*kind: linear",
        ),
        ({"total": 100, "schedule": WSD | {"cooldown": 80}}, "from 1 to 0.625"),
    ],
)
def test_a_resume_that_moves_the_lr_gives_both_and_the_cause(new, message, scheduler_first):
    with one_warning(message):
        resumed({"total": 100, "schedule": WSD}, new, scheduler_first=scheduler_first)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (WSD, WSD | {"cooldown": 20}),
        (WSD, WSD | {"cooldown": 70, "cooldown_shape": "one_minus_sqrt"}),
        (None, WSD),
        (WSD, None),
        ({"kind": "multistep", "milestones": [50]}, {"kind": "multistep", "milestones": [50, 90]}),
    ],
)
@pytest.mark.parametrize("in_rule", [False, True])
def test_a_branch_that_leaves_the_lr_unbroken_is_quiet(old, new, in_rule):
    def cfg(schedule):
        return (
            {"group": rule_for_b(lr_mult=2, schedule=schedule)}
            if in_rule
            else {"schedule": schedule}
        )

    resumed({"total": 100, **cfg(old)}, {"total": 120, **cfg(new)})


def test_a_new_peak_is_said_once():
    with one_warning("Changed lr from 1.0 to 0.1"):
        new = {"total": 100, "schedule": LINEAR, "optimizer": UNIT | {"lr": 0.1}}
        resumed({"total": 100, "schedule": LINEAR}, new)


def test_a_metric_that_comes_after_the_save_is_no_jump():
    cfg = {"schedule": {"kind": "plateau", "patience": 0}}
    model, optimizer, scheduler = built(10, **cfg)
    run(model, optimizer, 2, scheduler.step, lambda: scheduler.step(1.0))
    _, new, new_scheduler = built(10, model, **cfg)
    new.load_state_dict(optimizer.state_dict())
    new_scheduler.load_state_dict(scheduler.state_dict())
    new_scheduler.step(1.0)
    unit_step(model, new)
    assert new_scheduler.get_last_lr() == approx([0.01])


def test_a_new_length_keeps_the_step_and_the_epochs():
    cfg = {"schedule": {"kind": "multistep", "milestones": ["3 epochs"]}}
    model, optimizer, scheduler = built(40, epoch=10, **cfg)
    run(model, optimizer, 20, scheduler.step)
    scheduler.set_length(30, 5, epochs_done=2)
    seen = []
    run(model, optimizer, 6, lambda: seen.extend(scheduler.get_last_lr()), scheduler.step)
    assert seen == [1, 1, 1, 1, 1, 0.1]

    model, optimizer, scheduler = built(40, schedule=LINEAR)
    run(model, optimizer, 20, scheduler.step)
    scheduler.set_length(25, None)
    with one_warning("from 0.5 to 0.2, because the length"):
        run(model, optimizer, 2, scheduler.step)


def adopted(schedule, make_old_scheduler, steps, every=1, cls=torch.optim.AdamW):
    model = model_of({"a": [1], "b": [1]})
    old = cls(model.parameters(), lr=1e-3)
    old_scheduler = make_old_scheduler(old)
    for step in range(1, steps + 1):
        unit_step(model, old)
        if step % every == 0:
            old_scheduler.step()
    cfg = {"optimizer": {"_target_": cls, "lr": 1e-3}, "schedule": schedule}
    optimizer = build_optimizer(model, cfg)
    scheduler = build_scheduler(optimizer, cfg, 400, 10)
    hydra_optim.adopt(optimizer, old)
    return model, optimizer, scheduler, old_scheduler


def warming(old):
    return torch.optim.lr_scheduler.LambdaLR(old, lambda step: min(1, step / 20))


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (torch.optim.AdamW, 'from step 50, but .* step 0, .* 0.001 to 0.*"last_epoch": 50'),
        (torch.optim.SGD, "from 0.001 to 0, .*last_epoch"),  # which has neither state nor a count
    ],
)
def test_adopt_does_not_warm_up_again_in_silence(cls, message):
    schedule = {"kind": "constant", "warmup": 20}
    model, optimizer, scheduler, _ = adopted(schedule, warming, 50, cls=cls)
    with one_warning(message):
        run(model, optimizer, 2, scheduler.step)
    model, optimizer, scheduler, _ = adopted(schedule, warming, 50, cls=cls)
    scheduler.load_state_dict({"last_epoch": 50})
    run(model, optimizer, 2, scheduler.step)


@pytest.mark.parametrize(
    ("steps", "jump"), [(210, ", so the lr jumps from 1e-05 to 0.001"), (90, "")]
)
def test_adopt_notices_a_scheduler_state_that_counts_epochs(steps, jump):
    schedule = {"kind": "multistep", "milestones": ["10 epochs", "20 epochs"]}
    made = adopted(schedule, lambda old: torch.optim.lr_scheduler.StepLR(old, 10), steps, every=10)
    model, optimizer, scheduler, old_scheduler = made
    scheduler.load_state_dict(old_scheduler.state_dict())
    with one_warning(f'at step {steps // 10}{jump}. This scheduler counts .*"last_epoch": {steps}'):
        unit_step(model, optimizer)


def test_adopt_is_quiet_if_the_loop_sets_the_lr_or_is_one_step_behind():
    model = model_of({"a": [1]})
    old = torch.optim.AdamW(model.parameters(), lr=1e-3 * 4 / 20)
    for _ in range(5):
        unit_step(model, old)
    by_hand = build_optimizer(model, {"optimizer": ADAMW})
    hydra_optim.adopt(by_hand, old)
    by_hand.param_groups[0]["lr"] = 1e-3 * 5 / 20
    unit_step(model, by_hand)

    cfg = {"optimizer": ADAMW, "schedule": {"kind": "constant", "warmup": 20}}
    optimizer = build_optimizer(model, cfg)
    hydra_optim.adopt(optimizer, old)
    scheduler = build_scheduler(optimizer, cfg)
    scheduler.load_state_dict({"last_epoch": 5})
    unit_step(model, optimizer)

    unscheduled = build_optimizer(model, {"optimizer": ADAMW})
    hydra_optim.adopt(unscheduled, old)
    with one_warning("from 0.0002 to 0.001, because the config gives"):
        unit_step(model, unscheduled)


HALVING = {"_target_": TORCH + "ExponentialLR", "gamma": 0.5}
CYCLE = {
    "_target_": TORCH + "OneCycleLR",
    "max_lr": [1],
    "anneal_strategy": "linear",
    "final_div_factor": 1e12,
}
ADDED = [
    (LINEAR, [0.3, 0.25, 0.2, 0.15]),
    (LINEAR | {"min_lr": 0.06}, [0.3, 0.26, 0.22, 0.18]),
    ({"kind": "multistep", "milestones": [2, 6]}, [0.3, 0.3, 0.03, 0.03]),
    (HALVING, [0.3, 0.15, 0.075, 0.0375]),
    (CYCLE, [0.3, 0.24, 0.18, 0.12]),
    (None, [0.3] * 4),
]


@pytest.mark.parametrize("stages", [{}, {"lookahead": {"k": 2}}])
@pytest.mark.parametrize(("schedule", "expected"), ADDED)
@pytest.mark.parametrize("added_again", ["before the scheduler", "before the load"])
def test_an_added_group_goes_on_from_its_lr_and_resumes(schedule, expected, added_again, stages):
    cfg = {"optimizer": UNIT | {"momentum": 0.9}, "schedule": schedule, **stages}

    def add(model, optimizer, lr):
        optimizer.add_param_group({"params": [model.b.requires_grad_()], "lr": lr})

    def go(model, optimizer, scheduler, seen):
        run(
            model,
            optimizer,
            2,
            lambda: seen.append(optimizer.param_groups[-1]["lr"]),
            scheduler.step,
        )

    model = model_of({"a": [1], "b": [1]})
    model.b.requires_grad_(False)
    twin, seen = copy.deepcopy(model), []
    _, optimizer, scheduler = built(10, model, **cfg)
    run(model, optimizer, 4, scheduler.step)
    add(model, optimizer, 0.3)
    go(model, optimizer, scheduler, seen)

    twin.load_state_dict(model.state_dict())
    again = build_optimizer(twin, cfg)
    if added_again == "before the scheduler":
        add(twin, again, 0.7)
    its_scheduler = build_scheduler(again, cfg, 10)
    if added_again == "before the load":
        add(twin, again, 0.7)
    again.load_state_dict(through_a_file(optimizer.state_dict()))
    its_scheduler.load_state_dict(scheduler.state_dict())
    go(twin, again, its_scheduler, seen_again := [])
    go(model, optimizer, scheduler, seen)
    assert seen == approx(expected)
    assert seen_again == approx(expected[2:])
    torch.testing.assert_close(twin.b, model.b)


def test_a_group_added_to_a_hand_built_optimizer_goes_on_too():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    scheduler = build_scheduler(optimizer, {"schedule": LINEAR}, 4)
    scheduler.step()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.3})
    scheduler.step()
    assert scheduler.get_last_lr() == approx([0.5, 0.2])


@pytest.mark.parametrize(("given", "lr"), [({}, 0.5), ({"initial_lr": 0.2}, 0.1)])
def test_a_group_with_a_peak_or_no_lr_joins_the_schedule(given, lr):
    model, optimizer, scheduler = built(4, schedule=LINEAR)
    run(model, optimizer, 2, scheduler.step)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], **given})
    assert optimizer.param_groups[-1]["lr"] == lr


def test_a_group_that_the_schedule_takes_far_from_its_lr_is_warned_of():
    model, optimizer, scheduler = built(20, schedule={"kind": "constant", "warmup": 10})
    run(model, optimizer, 1, scheduler.step)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.01})
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.5, "name": "new"})
    with one_warning("'new' was added while the schedule was low.* on the way to 5"):
        run(model, optimizer, 12, scheduler.step)

    model, optimizer, scheduler = built(4, schedule=LINEAR)
    run(model, optimizer, 4, scheduler.step)
    with one_warning("added with lr=0.3, but at step 4 the schedule is at its floor"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.3})
