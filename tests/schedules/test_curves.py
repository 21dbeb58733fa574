"""Curves for the lr, weight decay and options. Expected values are worked out by hand."""

import copy
import math
import pickle

import pytest
import timm.optim
import torch
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim import ConfigError, OptimWarning, build_optimizer, build_scheduler, compose
from hydra_optim.schedules.preview import preview_schedule
from tests.helpers import (
    ADAMW,
    Net,
    assert_identical,
    model_of,
    through_a_file,
    train,
    unit_step,
)
from tests.schedules.helpers import TORCH, UNIT, built, curves, one_warning, rule_for_b, run

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
approx = pytest.approx

HEAVY = UNIT | {"momentum": 0.9}
RISE = {"points": [[0, 0.5], [4, 0.9]]}
HERE = "tests.schedules.test_curves."


def ramp(step, total_steps):
    return step / total_steps / 2


def lrs(total, steps=None, **schedule):
    [found] = curves(total, steps, epoch=schedule.pop("epoch", None), schedule=schedule)
    return found


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("linear", [1, 1, 0.75, 0.5, 0.25, 0, 0.5, 0.5]),
        ("cosine", [1, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4, 0, 0.5, 0.5]),
        ("step", [1, 1, 1, 1, 1, 0, 0.5, 0.5]),
    ],
)
def test_points_are_joined_and_the_ends_hold(between, expected):
    points = [[1, 1], [5, 0], [6, 0.5]]
    assert lrs(8, kind="curve", points=points, between=between) == approx(expected)


def test_points_take_every_kind_of_duration_also_in_a_rule_and_a_config_read_twice():
    schedule = {"kind": "curve", "points": [[0, 0], ["1 epoch", 1], [0.5, 2], ["100%", 0]]}
    expected = approx([0, 0.5, 1, 1.5, 2, 1.5, 1, 0.5])
    assert curves(8, epoch=2, group=rule_for_b(schedule=schedule))[1] == expected
    read = hydra_optim.resolve(Net(), {"optimizer": UNIT, "schedule": schedule})._config
    assert curves(8, epoch=2, **vars(read)) == [expected]


@pytest.mark.parametrize("function", [HERE + "ramp", ramp, lambda t, n: torch.tensor(t / n / 2)])
def test_a_function_gives_the_share(function):
    found = curves(4, schedule={"kind": "curve", "function": function}, group=rule_for_b(lr_mult=2))
    assert found == [[0, 0.125, 0.25, 0.375], [0, 0.25, 0.5, 0.75]]


def test_rules_keep_their_own_functions_apart_and_their_state_stays_plain():
    def at(share):
        return {"kind": "curve", "function": lambda t, n: share}

    rules = {
        name: {"select": {"name": name}, "schedule": at(s)} for name, s in (("a", 2), ("b", 3))
    }
    _, optimizer, scheduler = built(4, group=rules)
    assert scheduler.get_last_lr() == [2, 3]
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    with pytest.raises(ConfigError, match="does not have the function"):
        build_scheduler(optimizer, {"schedule": None}, 4)


def test_a_table_with_one_entry_for_each_step_is_enough():
    table = [1, 0.5, 0.25]
    assert lrs(3, 4, kind="curve", function=lambda t, n: table[t]) == [1, 0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("t/w", [0, 1 / 3, 2 / 3, 1]),
        ("(t+1)/w", [1 / 3, 2 / 3, 1, 1]),
        ("(t + 1) / (w + 1)", [1 / 4, 2 / 4, 3 / 4, 1]),
        ("t/(w-1)", [0, 0.5, 1, 1]),
    ],
)
def test_warmup_ramps(name, expected):
    assert lrs(4, kind="constant", warmup=3, warmup_ramp=name) == approx(expected)
    assert lrs(2, kind="constant", warmup=1, warmup_ramp=name)[1] == 1


def test_counting_from_one_shifts_the_warmup_and_the_decay():
    assert lrs(6, kind="linear", warmup=2, count_from=1) == [0.5, 1, 0.75, 0.5, 0.25, 0]


def test_points_joined_by_an_exponential():
    points = [[0, 1], ["100%", 1e-4]]
    assert lrs(4, kind="curve", points=points, between="exponential") == approx(
        [1, 0.1, 0.01, 1e-3]
    )


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"schedule": {"kind": "curve", "points": [[0, 1], [1, 0]]}}, "write '100%'"),
        ({"schedule": {"kind": "curve", "points": [[0, 0], [5, 1e-3]]}}, "shares of each group's"),
        ({"schedule": {"kind": "cosine"}, "optimizer": UNIT | {"lr": 0}}, "Every lr is 0"),
    ],
)
def test_an_lr_that_stays_near_zero_by_mistake_is_warned_of(cfg, message):
    with one_warning(message):
        built(10, **cfg)


def test_a_decay_from_the_start_runs_under_the_warmup():
    assert lrs(5, kind="linear", warmup=2, decay_from_start=True) == approx([0, 0.5, 0.6, 0.4, 0.2])
    found = lrs(4, kind="linear", warmup=1, decay_from_start=True, extend=6)
    assert found == approx([0, 0.9, 0.8, 0.7])


def test_every_holds_the_value_and_follow_rises_through_it():
    held = lrs(8, epoch=2, kind="linear", warmup="2 epochs", every="1 epoch")
    assert held == approx([0, 0, 0.5, 0.5, 1, 1, 0.5, 0.5])
    keys = {"warmup": 4, "every": 2, "decay_from_start": True, "warmup_method": "follow"}
    assert lrs(8, kind="linear", **keys) == approx([0, 1 / 4, 3 / 8, 9 / 16, 0.5, 0.5, 0.25, 0.25])
    assert lrs(5, epoch=2.5, kind="linear", every="1 epoch") == approx([1, 1, 1, 0.5, 0.5])


def test_every_steps_a_torch_scheduler_once_an_epoch():
    node = {"_target_": TORCH + "StepLR", "step_size": 1, "gamma": 0.5, "every": "1 epoch"}
    assert lrs(6, epoch=2, **node) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    model, optimizer, scheduler = built(
        40, epoch=10, schedule={"_target_": TORCH + "CosineAnnealingLR", "T_max": 4, "every": 10}
    )
    run(model, optimizer, 40, scheduler.step)


@pytest.mark.parametrize(
    ("shape", "fall"),
    [
        ("linear", [0.75, 0.5, 0.25]),
        ("cosine", [(2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
        ("one_minus_sqrt", [0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
    ],
)
def test_cooldown_shapes(shape, fall):
    assert lrs(6, 7, kind="wsd", cooldown=4, cooldown_shape=shape) == approx([1, 1, 1, *fall, 0])


def test_a_rules_schedule_may_span_its_whole_run():
    rule = rule_for_b(schedule={"kind": "wsd", "cooldown": "100%"})
    assert curves(4, group=rule)[1] == [1, 0.75, 0.5, 0.25]


def test_the_last_stage_may_be_open_ended():
    stages = [{"steps": 2, "schedule": {"kind": "constant"}}, {"schedule": {"kind": "linear"}}]
    assert lrs(6, kind="stages", stages=stages) == [1, 1, 1, 0.75, 0.5, 0.25]
    stages[1] = {"schedule": {"kind": "inverse_sqrt", "timescale": 1}}
    assert lrs(None, 6, kind="stages", stages=stages)[5] == 0.5
    with pytest.raises(ConfigError, match="only the last stage"):
        lrs(6, kind="stages", stages=stages[::-1])


@pytest.mark.parametrize("optimizer_steps, scheduler_steps", [(30, 1), (1, 30)])
def test_on_its_own_clock_the_scheduler_counts_calls_quietly(optimizer_steps, scheduler_steps):
    total = 4 * scheduler_steps
    model, optimizer, scheduler = built(total, schedule={"kind": "linear", "own_clock": True})
    seen = []
    for _ in range(4):
        seen += scheduler.get_last_lr()
        run(model, optimizer, optimizer_steps)
        for _ in range(scheduler_steps):
            scheduler.step()
    assert seen == [1, 0.75, 0.5, 0.25]


def test_a_rules_curves_replace_the_runs_and_wait_for_its_thaw():
    rule = rule_for_b(
        freeze_until=2,
        weight_decay_schedule={"kind": "linear", "end_ratio": 0},
        option_schedules={"momentum": {"points": [[0, 0], ["100%", 0.4]]}},
    )
    cfg = {
        "optimizer": HEAVY,
        "group": rule,
        "weight_decay_schedule": {"kind": "curve", "points": [[0, 1], [4, 5]]},
        "option_schedules": {"momentum": RISE},
    }
    decays = curves(4, key="weight_decay", **cfg)
    assert decays == [approx([0.04, 0.08, 0.12, 0.16]), approx([0.04, 0.04, 0.04, 0.02])]
    assert curves(4, key="momentum", **cfg) == [approx([0.5, 0.6, 0.7, 0.8]), [0, 0, 0, 0.2]]


def test_momentum_is_beta1_only_where_there_is_no_other():
    cfg = compose("group=muon", "option_schedules={momentum:{points:[[0,0.5]]}}")
    cfg = OmegaConf.to_container(cfg, resolve=True)
    cfg["option_schedules"] |= {"beta2": {"points": [[0, 0.7]]}, "ns_steps": {"points": [[0, 3]]}}
    optimizer = build_optimizer(Net(), cfg)
    build_scheduler(optimizer, cfg)
    adam, *_, muon = optimizer.param_groups
    assert adam["betas"] == (0.5, 0.7)
    assert (muon["momentum"], muon["betas"], repr(muon["ns_steps"])) == (0.5, (0.9, 0.7), "3")


CLASSES = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, foreach=False, weight_decay=0.1),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1),
    "rmsprop": lambda w: torch.optim.RMSprop(w, 0.01, 0.9, momentum=0.9, weight_decay=0.1),
    "lion": lambda weights: timm.optim.Lion(weights, 0.01, weight_decay=0.1),
    "lamb": lambda weights: timm.optim.Lamb(weights, 0.01, weight_decay=0.1),
}


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("stages", [(), ("weight_average.decay=0.5",)])
@pytest.mark.parametrize("name", CLASSES)
def test_every_kernel_takes_the_momentum_of_its_step(name, stages, kernels, monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", kernels)
    values = [0, 0.3, 0.6, 0, 0.4, 0.8]
    cfg = compose(
        *(f"optimizer={name}", "optimizer.lr=0.01", "optimizer.weight_decay=0.1", "group=none"),
        f"+option_schedules.momentum.points={list(map(list, enumerate(values)))}",
        *stages,
    )
    model, twin = Net(), Net()
    optimizer, theirs = build_optimizer(model, cfg), CLASSES[name](twin.parameters())
    train(model, optimizer, range(6), build_scheduler(optimizer, cfg))
    [group] = theirs.param_groups
    for step, value in enumerate(values):
        group |= {"betas": (value, group["betas"][1])} if "betas" in group else {"momentum": value}
        if name == "rmsprop" and not value:  # it makes its buffer in the first step or never
            group["momentum"] = 1e-20
        train(twin, theirs, [step])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_curves_resume_from_the_step_alone(scheduler_first):
    cfg = {
        "optimizer": ADAMW,
        "schedule": {"kind": "curve", "function": HERE + "ramp"},
        "option_schedules": {"momentum": RISE},
        "group": {
            "head": {
                "select": {"name": "head"},
                "option_schedules": {"beta2": {"function": HERE + "ramp"}},
                "weight_decay_schedule": {"kind": "cosine", "end_ratio": 10},
            }
        },
    }

    def start(model):
        optimizer = build_optimizer(model, cfg)
        return model, optimizer, build_scheduler(optimizer, cfg, 6)

    model, optimizer, scheduler = start(Net())
    train(model, optimizer, range(3), scheduler)
    copied = pickle.loads(pickle.dumps((model, optimizer, scheduler)))
    resumed = start(copy.deepcopy(model))
    loads = list(zip(resumed[1:], (optimizer, scheduler), strict=True))
    for new, old in loads[:: -1 if scheduler_first else 1]:
        new.load_state_dict(through_a_file(old.state_dict()))
    for each in (copied, resumed, (model, optimizer, scheduler)):
        train(each[0], each[1], range(3, 6), each[2])
    assert_identical(model, resumed[0])
    assert_identical(model, copied[0])


def test_replan_takes_up_a_curve_and_drops_one():
    model, optimizer, scheduler = built(8, optimizer=HEAVY)
    run(model, optimizer, 2, scheduler.step)
    cfg = {"optimizer": HEAVY, "schedule": {"kind": "constant"}}
    hydra_optim.replan(optimizer, model, cfg | {"option_schedules": {"momentum": RISE}})
    assert optimizer.param_groups[0]["momentum"] == approx(0.7)
    hydra_optim.replan(optimizer, model, cfg)
    run(model, optimizer, 1, scheduler.step)
    assert optimizer.param_groups[0]["momentum"] == 0.9


def test_one_cycle_moves_momentum_against_the_lr_where_there_is_some():
    def at_0_5_10(key, *overrides):
        cfg = OmegaConf.to_container(compose("schedule=one_cycle", *overrides), resolve=True)
        return curves(40, key=key, **cfg | {"group": {}})[0][:11:5]

    assert at_0_5_10("lr", "optimizer.lr=1") == approx([0.04, 0.52, 1])
    assert [beta for beta, _ in at_0_5_10("betas")] == approx([0.95, 0.9, 0.85])
    assert at_0_5_10("betas", "+option_schedules.beta1.points=[[0,0.5]]")[1] == (0.5, 0.999)
    assert at_0_5_10("betas", "schedule._momentum_=null")[1] == (0.9, 0.999)
    assert at_0_5_10("lr", "optimizer=adadelta") == approx([0.04, 0.52, 1])
    assert at_0_5_10("momentum", "optimizer=momentum", "optimizer.momentum=0") == [0, 0, 0]


def momentum(curve):
    return {"option_schedules": {"momentum": curve}}


def share(**keys):
    return {"schedule": {"kind": "curve", **keys}}


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (share(points=[[5, 1], [2, 0]]), r"schedule.points: step 2 is listed after step 5"),
        (share(points=[[5, 1], [5, 0]]), r"schedule.points: step 5 is listed after step 5"),
        (share(points=[[8, 1], ["50%", 0]]), r"50% is listed after step 8.* steps 5 and 8"),
        (share(points=[[0, 1], [3, -1]]), r"schedule.points at step 3=-1.0: must be at least 0"),
        (share(points=[[0, 1], [1.0, 0]]), r"points.1.0=1.0: this is ambiguous"),
        (share(points=[[0, 1], [5, 0]], between="exponential"), r"step 5=0.0: an exponential"),
        ({"option_schedules": {"betas": RISE}}, r"Name beta1 or beta2"),
        (share(points=[0, 1]), r"points.0=0: expected pairs"),
        (share(points=[[0, math.nan]]), r"points.0.1=nan: expected a finite"),
        (share(), r"needs either schedule.points or schedule.function"),
        (share(points=[[0, 1]], function=ramp), r"not both"),
        (share(points=[[0, 1]], end_ratio=0.1), r"end_ratio=0.1: has no effect on kind 'curve'"),
        (share(function="tests.no_such.ramp"), r"schedule.function=.*cannot be imported"),
        (share(function=lambda t: 1), r"schedule.function at step 0 raised TypeError.*total_steps"),
        (share(function=lambda t, n: None), r"schedule.function at step 0=None: expected a number"),
        (momentum({"points": [[0, 0.9], [4, 1.5]]}), r"momentum.points at step 4=1.5: .*at most 1"),
        (momentum({"points": [[4, 1]]}), r"momentum.points at step 4=1.0: must be below 1"),
        (momentum(0.9), r"option_schedules.momentum=0.9: expected a mapping, such as {points"),
        ({"option_schedules": {"beta3": RISE}}, r"beta3: AdamW has no number 'beta3'"),
        ({"option_schedules": {"amsgrad": RISE}}, r"AdamW has no number 'amsgrad'"),
        ({"option_schedules": {"lr": RISE}}, r"Write it as schedule"),
        ({"option_schedules": {"beta1": RISE, "momentum": RISE}}, r"one option in AdamW"),
        ({"group": rule_for_b(option_schedules={"rho": RISE})}, r"group.b.option_schedules.rho"),
        ({"weight_average": {"decay": {"points": [[2, 1.1]]}}}, r"decay.points at step 2=1.1"),
        (
            {"group": rule_for_b(schedule={"kind": "linear", "own_clock": True})},
            r"count the same steps",
        ),
        (
            momentum(RISE) | {"schedule": {"_target_": TORCH + "OneCycleLR", "max_lr": 1}},
            r"option_schedules.momentum and OneCycleLR both set the momentum",
        ),
    ],
)
def test_a_bad_curve_is_named_and_changes_nothing(cfg, message):
    model, cfg, groups = model_of({"a": [1], "b": [1]}), {"optimizer": ADAMW} | cfg, []
    with pytest.raises(ConfigError, match=message):
        optimizer = build_optimizer(model, cfg)
        groups = optimizer.param_groups
        build_scheduler(optimizer, cfg, 10)
    assert all((group["lr"], group["betas"]) == (1e-3, (0.9, 0.999)) for group in groups)


@pytest.mark.parametrize(
    ("late", "message"),
    [(lambda: math.nan, "=nan"), (lambda: 1 / 0, " raised ZeroDivision"), (lambda: 2, "=2: must")],
)
def test_a_function_that_fails_later_leaves_the_groups_as_they_were(late, message):
    curve = {"function": lambda t, n: 0.5 if t < 2 else late()}
    cfg = {"optimizer": HEAVY, "schedule": {"kind": "linear"}, **momentum(curve)}
    _, optimizer, scheduler = built(4, **cfg)
    scheduler.step()
    with pytest.raises(ConfigError, match=f"option_schedules.momentum.function at step 2{message}"):
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.75


def test_curves_that_nothing_carries_out_are_said():
    model = model_of({"a": [1], "b": [1]})
    with one_warning("option_schedules is configured but was never built"):
        unit_step(model, build_optimizer(model, {"optimizer": HEAVY, **momentum(RISE)}))
    optimizer = build_optimizer(model, {"optimizer": HEAVY, "group": rule_for_b(**momentum(RISE))})
    with pytest.raises(ConfigError, match=r"group.b.option_schedules needs a scheduler"):
        unit_step(model, optimizer)
    with pytest.warns(OptimWarning, match=r"group.b.options.momentum has no effect"):
        built(4, optimizer=HEAVY, group=rule_for_b(options={"momentum": 0.5}), **momentum(RISE))


def test_the_plan_and_its_preview_show_curves():
    cfg = {"optimizer": ADAMW, "group": rule_for_b(**momentum(RISE))}
    cfg |= {"weight_average": {"decay": {"points": [[0, 0], [2, 1]]}}}
    plan = hydra_optim.resolve(model_of({"a": [1], "b": [1]}), cfg)
    assert "average decay 0 to 1" in str(plan)
    assert "momentum 0.5 to 0.9 (group.b)" in plan.explain("b")
    values = preview_schedule(plan, cfg, 3).values
    assert values["beta1"] == {"b": approx([0.5, 0.6, 0.7])}
    assert values["average_decay"]["default"] == [0, 0.5, 1]


def test_newer_keys_at_their_defaults_store_nothing():
    schedule = {"kind": "wsd", "cooldown": 2}
    defaults = {"warmup_ramp": "t/w", "cooldown_shape": "linear", "decay_from_start": False}
    old = {"optimizer": ADAMW, "group": rule_for_b(schedule=schedule)}
    new = {"optimizer": ADAMW, "option_schedules": {}, "grad_clip": {"max_skips": None}}
    new |= {"group": rule_for_b(schedule=schedule | defaults, independent_decay=False)}
    model = model_of({"a": [1], "b": [1]})
    states = [build_optimizer(model, cfg).state_dict() for cfg in (old, new)]
    assert states[0] == states[1]
    stored = str([hydra_optim.resolve(model, new).to_dict(), states[1]])
    assert not [key for key in (*defaults, "option_schedules", "grad_clips") if key in stored]
