import pytest
import torch

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from tests.helpers import (
    Net,
    assert_identical,
    build,
    distributed_round_trip,
    leaves_unchanged,
    model_of,
    through_a_file,
    train,
    unit_step,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

ADAM = {"_target_": "torch.optim.Adam", "lr": 0.1}
SHAPES = {"a": [2], "b": [2]}


def saved_by(make, **cfg):
    """One step with gradient 1 on `a` and 2 on `b`."""
    model = model_of(SHAPES)
    optimizer = (
        make(model) if make else hydra_optim.build_optimizer(model, {"optimizer": ADAM} | cfg)
    )
    model.a.grad, model.b.grad = torch.ones(2), torch.full((2,), 2.0)
    optimizer.step()
    return through_a_file(optimizer.state_dict())


def loaded(saved, shapes=SHAPES, **cfg):
    model = model_of(shapes)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": ADAM} | cfg)
    optimizer.load_state_dict(saved)
    moments = {
        name: round(optimizer.state[p]["exp_avg"][0].item(), 6)
        for name, p in model.named_parameters()
        if p in optimizer.state
    }
    return optimizer, moments


def test_moments_follow_names_when_the_order_changes():
    assert loaded(saved_by(None), {"b": [2], "a": [2]})[1] == {"a": 0.1, "b": 0.2}


def test_a_hand_built_named_checkpoint_of_a_wrapped_model_loads_by_name():
    def make(model):
        named = [(f"module._orig_mod.{name}", p) for name, p in model.named_parameters()]
        return torch.optim.Adam(named[::-1], lr=0.1)

    assert loaded(saved_by(make))[1] == {"a": 0.1, "b": 0.2}


def test_the_config_wins_and_one_warning_lists_the_changes():
    with pytest.warns(OptimWarning) as caught:
        optimizer, moments = loaded(
            saved_by(None), {"c": [2], "b": [2]}, optimizer={**ADAM, "lr": 0.01}
        )
    assert moments == {"b": 0.2}
    assert optimizer.param_groups[0]["lr"] == 0.01
    [warning] = caught
    for part in (
        "lr from 0.1 to 0.01: b",
        "Not saved, so starting with no state: c",
        "but not in this optimizer: a",
    ):
        assert part in str(warning.message)


def test_state_follows_a_parameter_into_another_instance_but_not_another_algorithm():
    moved = {"select": {"name": "b"}, "optimizer": ADAM}
    assert loaded(saved_by(None), group={"moved": moved})[1] == {"a": 0.1, "b": 0.2}
    moved["optimizer"] = {"_target_": "timm.optim.Lion"}
    with pytest.warns(OptimWarning, match="state starts again: b"):
        assert loaded(saved_by(None), group={"moved": moved})[1] == {"a": 0.1}


@pytest.mark.parametrize("turned", ["on", "off"])
def test_lookahead_can_be_switched(turned):
    before, after = ({"k": k} for k in ((None, 2) if turned == "on" else (2, None)))
    with pytest.warns(OptimWarning, match=f"Lookahead is now {turned}"):
        optimizer, moments = loaded(saved_by(None, lookahead=before), lookahead=after)
    assert moments == {"a": 0.1, "b": 0.2}
    assert all(len(entry) == 3 for entry in optimizer.state.values())


def test_a_checkpoint_without_names_loads_as_in_torch():
    assert loaded(saved_by(lambda m: torch.optim.Adam([m.a, m.b], lr=0.1)))[1]["a"] == 0.1
    with pytest.warns(OptimWarning, match=r"0\.5 replaces the plan's 0\.1.*hydra_optim\.adopt"):
        optimizer, moments = loaded(saved_by(lambda m: torch.optim.Adam([m.b, m.a], lr=0.5)))
    assert moments == {"a": 0.2, "b": 0.1}
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["fused"]) == (0.5, True)


def test_torch_can_load_our_state():
    model = model_of(SHAPES)
    plain = torch.optim.Adam(model.parameters())
    plain.load_state_dict(saved_by(None))
    assert plain.state[model.b]["exp_avg"].tolist() == pytest.approx([0.2, 0.2])


def unnamed(model):
    return torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("extras", [{}, {"lookahead": {"k": 2}, "grad_clip": {"norm": 9}}])
@pytest.mark.parametrize(
    ("shapes", "saved", "message"),
    [
        ({"a": [2], "b": [3]}, lambda: saved_by(None), r"b has shape \[3\].*saved with \[2\]"),
        ({"a": [2], "b": [3]}, lambda: saved_by(unnamed), r"b has shape \[3\]"),
        ({"a": [2]}, lambda: saved_by(unnamed), "no names"),
        ({"x": [2], "y": [2]}, lambda: saved_by(None), "another model: it has a, b"),
        (SHAPES, lambda: saved_by(lambda m: torch.optim.SGD(m.parameters())), "another kind"),
        (SHAPES, lambda: model_of(SHAPES).state_dict(), "not an optimizer's state dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(shapes, saved, message, extras):
    model = model_of(shapes)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": ADAM, **extras})
    unit_step(model, optimizer)
    with leaves_unchanged(model, optimizer), pytest.raises(ConfigError, match=message):
        optimizer.load_state_dict(saved())


def test_a_failure_in_the_last_optimizer_undoes_the_first():
    second = {"second": {"select": {"name": "b"}, "optimizer": ADAM}}
    saved = saved_by(None, group=second)
    del saved["state"][1]["step"]
    model = model_of(SHAPES)
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": ADAM, "group": second})
    unit_step(model, optimizer, 7.0)
    with leaves_unchanged(model, optimizer), pytest.raises(KeyError):
        optimizer.load_state_dict(saved)


def test_a_newer_format_is_refused():
    saved = saved_by(None)
    saved["param_groups"][0]["planned"]["format"] = 2
    with pytest.raises(ConfigError, match="format 2"):
        loaded(saved)


def test_a_load_copies_tensors_and_keeps_text():
    saved = saved_by(None)
    saved["state"][0]["note"] = "warm"
    before = through_a_file(saved["state"][1])
    optimizer, _ = loaded(saved)
    a, b = optimizer.param_groups[0]["params"]
    b.grad = torch.ones(2)
    optimizer.step()
    assert_identical(saved["state"][1], before)
    assert optimizer.state[a]["note"] == "warm"


@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize("route", ["load", "convert"])
def test_fused_kernels_stay_right_when_the_layout_changes(name, route):
    twin, reference = build(f"optimizer={name}", "+optimizer.fused=false")
    train(twin, reference, range(4))
    model, optimizer = build(f"optimizer={name}")
    train(model, optimizer, range(2))
    model.to(memory_format=torch.channels_last)
    if route == "load":
        saved = optimizer.state_dict()
        model, optimizer = build(f"optimizer={name}", model=model)
        optimizer.load_state_dict(saved)
    assert not model.stem.weight.is_contiguous()
    train(model, optimizer, range(2, 4))
    torch.testing.assert_close(weights(model), weights(twin))


def test_an_unfused_checkpoint_leaves_the_optimizer_fused():
    model, plain = build("+optimizer.fused=false")
    train(model, plain, range(2))
    _, optimizer = build(model=Net())
    optimizer.load_state_dict(plain.state_dict())
    assert all(group["fused"] for group in optimizer.param_groups)


@pytest.mark.parametrize(
    "old",
    [
        {"schedule": {"kind": "linear"}},
        {"schedule": {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 1}},
        {"weight_decay_schedule": {"kind": "linear", "end_ratio": 10}},
        {"option_schedules": {"beta2": {"points": [[0, 0.5], [10, 0.6]]}}},
    ],
)
def test_values_that_an_old_schedule_set_do_not_outlive_it(old):
    model, new = Net(), {"optimizer": {**ADAM, "weight_decay": 0.04}}
    optimizer = hydra_optim.build_optimizer(model, new | old)
    train(model, optimizer, range(3), hydra_optim.build_scheduler(optimizer, old, 10))
    resumed = hydra_optim.build_optimizer(model, new)
    with pytest.warns(OptimWarning, match="schedules? (from|was)"):
        resumed.load_state_dict(optimizer.state_dict())
        resumed.step()
    [group] = resumed.param_groups
    assert (group["lr"], group["weight_decay"], group["betas"]) == (0.1, 0.04, (0.9, 0.999))


def test_changes_to_lookahead_and_clipping_are_listed():
    with pytest.warns(OptimWarning, match=r"lookahead from .*3.* to .*30.*grad_clip from"):
        loaded(saved_by(None, lookahead={"k": 3}, grad_clip={"norm": 9}), lookahead={"k": 30})


@pytest.mark.parametrize(
    ("preset", "change"),
    [("adamw", "amsgrad=true"), ("rmsprop", "centered=true"), ("adafactor", "betas=[0.9,0.99]")],
)
def test_an_option_that_needs_more_state_starts_it_again(preset, change):
    model, optimizer = build(f"optimizer={preset}")
    train(model, optimizer, range(2))
    (model, resumed), (twin, fresh) = (
        build(f"optimizer={preset}", f"++optimizer.{change}") for _ in range(2)
    )
    with pytest.warns(OptimWarning, match="starts again"):
        resumed.load_state_dict(optimizer.state_dict())
    train(model, resumed, [0])
    train(twin, fresh, [0])
    assert_identical(model, twin)


def test_merged_groups_keep_the_furthest_step_count():
    late = ("optimizer=lamb", "group=none", "+group.late={select:{name:stem},freeze_until:3}")
    model, optimizer = build(*late)
    train(model, optimizer, range(5), hydra_optim.build_scheduler(optimizer, {}, 5))
    _, resumed = build(*late[:2])
    with pytest.warns(OptimWarning, match="freeze_until from 3"):
        resumed.load_state_dict(optimizer.state_dict())
    assert [group["step"] for group in resumed.param_groups] == [5]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_regrouped_distributed_checkpoint_keeps_every_moment(tmp_path):
    source = build("group=none", "+group.slow={select:{name:stem},lr_mult:0.1}")
    train(*source, range(2))
    model, optimizer = build("group=none", "+group.slow={select:{name:'*.bias'},lr_mult:0.1}")
    with pytest.warns(OptimWarning, match="another plan"):
        distributed_round_trip(tmp_path, source, (model, optimizer))
    for ours, theirs in zip(model.parameters(), source[0].parameters(), strict=True):
        assert_identical(optimizer.state[ours], source[1].state[theirs])
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 1e-4]


def test_a_checkpoint_without_names_needs_groups_of_the_same_sizes():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(2)))
    first, *others = model.parameters()
    stock = torch.optim.AdamW([{"params": [first]}, {"params": others}])
    optimizer = hydra_optim.build_optimizer(model, hydra_optim.compose())
    with pytest.raises(ConfigError, match=r"hold \[1, 3\] tensors, while .* hold \[2, 2\]"):
        optimizer.load_state_dict(stock.state_dict())
