"""`weight_average` and `eval_weights`."""

import math

import pytest
import schedulefree
import torch

import hydra_optim
from hydra_optim import ConfigError, OptimWarning, eval_weights
from tests.helpers import SGD, Net, assert_identical, build, model_of, train, unit_step, weights

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def evaluated(model, optimizer):
    with eval_weights(optimizer):
        return weights(model)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("extras", "expected"),
    [
        # The weight goes 0.9, 0.8, 0.7; under Lookahead 0.9, 0.9, 0.8.
        ({"weight_average": {"decay": 0.5}}, [0.95, 0.875, 0.7875]),
        ({"weight_average": {"decay": 0.5}, "lookahead": {"k": 2}}, [0.95, 0.925, 0.8625]),
        # The decays are 2/11, 3/12 and 0.3.
        ({"weight_average": {"decay": 0.3, "warmup": True}}, [0.918182, 0.829545, 0.738864]),
        ({"lookahead": {"k": 2}}, [1, 0.9, 0.9]),
        ({}, [0.9, 0.8, 0.7]),
    ],
)
def test_steps_worked_out_by_hand(extras, expected, fused, kernels, monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", kernels)
    model, found = model_of({"w": [1]}), []
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": SGD | {"fused": fused}} | extras)
    for _ in range(3):
        unit_step(model, optimizer)
        found.append(evaluated(model, optimizer)["w"].item())
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("optimizer=fusedlamb", "grad_clip.norm=0.1"),
        ("optimizer=fusednovograd", "lookahead.k=2"),
        ("group=muon", "weight_rounding=nearest", "lookahead.k=3"),
        ("+group.early={select:{name:stem},freeze_from:2}", "lookahead.k=3"),
    ],
    ids=" ".join,
)
def test_it_is_the_average_of_the_weights_as_they_were(overrides, dtype):
    model = Net().to(dtype)
    model.unused = torch.nn.Linear(2, 2)
    roles = "+roles={head:{name:head},input_layer:{name:stem}}"  # `unused` leaves them in doubt
    _, optimizer = build(*overrides, roles, "weight_average.decay=0.9", model=model)
    scheduler = hydra_optim.build_scheduler(optimizer, {}, 7)
    torch.nn.init.ones_(model.norm.bias)  # as loading pretrained weights after the build does
    expected = {name: weight.double() for name, weight in weights(model).items()}
    for step in range(7):
        train(model, optimizer, [step], scheduler)
        expected = {k: 0.9 * expected[k] + 0.1 * w.double() for k, w in weights(model).items()}
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        for name, index in zip(group["param_names"], group["params"], strict=True):
            torch.testing.assert_close(
                saved["state"][index]["weight_average"], expected[name].float()
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_evaluating_changes_no_bit_of_training(dtype):
    overrides = ("weight_average.decay=0.9", "lookahead.k=3")
    (model, optimizer), (twin, reference) = (build(*overrides, model=Net().to(dtype)) for _ in "ab")
    for step in range(5):
        train(model, optimizer, [step])
        with eval_weights(optimizer), eval_weights(optimizer):
            assert not torch.equal(model.head.weight, twin.head.weight) or step == 0
    train(twin, reference, range(5))
    assert_identical(model, twin)
    assert_identical(evaluated(model, optimizer), evaluated(twin, reference))


def test_a_step_or_a_save_in_the_block_is_refused_and_the_weights_come_back():
    model, optimizer = build("weight_average.decay=0.9", "lookahead.k=3")
    train(model, optimizer, range(2))
    before = weights(model)
    for action in (optimizer.step, optimizer.state_dict, optimizer.slow_weights().__enter__):
        with pytest.raises(RuntimeError, match=r"eval_weights|both"), eval_weights(optimizer):
            action()
    assert_identical(model, before)


def test_a_skipped_step_is_not_averaged():
    model = model_of({"w": [1]})
    cfg = {"optimizer": SGD, "grad_clip": {"norm": 9}, "weight_average": {"decay": 0.5}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    unit_step(model, optimizer)
    with pytest.warns(OptimWarning, match="not finite"):
        unit_step(model, optimizer, math.nan)
    assert evaluated(model, optimizer)["w"].item() == pytest.approx(0.95)


def test_an_average_that_is_turned_on_at_a_resume_starts_there():
    model = model_of({"w": [1]})
    first = hydra_optim.build_optimizer(model, {"optimizer": SGD})
    unit_step(model, first)
    second = hydra_optim.build_optimizer(
        model, {"optimizer": SGD, "weight_average": {"decay": 0.5}}
    )
    with pytest.warns(OptimWarning, match="weight_average is now on"):
        second.load_state_dict(first.state_dict())
    unit_step(model, second)
    assert evaluated(model, second)["w"].item() == pytest.approx(0.85)


@pytest.mark.parametrize("extras", [{}, {"grad_clip": {"norm": 1e3}}])
def test_a_schedule_free_optimizer_is_evaluated_at_its_own_average(extras):
    model, twin = Net(), Net()
    node = {"_target_": schedulefree.AdamWScheduleFree, "lr": 0.01}
    optimizer = hydra_optim.build_optimizer(model, {"optimizer": node, **extras})
    reference = schedulefree.AdamWScheduleFree(twin.parameters(), lr=0.01)
    for each, stepper in ((model, optimizer), (twin, reference)):
        stepper.train()
        train(each, stepper, range(4))
    found = evaluated(model, optimizer)
    assert_identical(model, twin)
    reference.eval()
    assert_identical(found, twin)
    assert not torch.equal(model.head.weight, twin.head.weight)
    train(model, optimizer, [4])  # it raises unless it is back in training


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"decay": 1}, "must be below 1"),
        (0.99, r"such as \{decay: 0.99\}"),
        ({"beta": 1}, "unknown"),
    ],
)
def test_a_mistake_is_explained(value, message):
    with pytest.raises(ConfigError, match=message):
        hydra_optim.build_optimizer(Net(), {"optimizer": SGD, "weight_average": value})


def ramp(step, total_steps):
    return [0.0, 1.0, 0.5, 0.75][min(step, 3)]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(
    ("average", "expected"),
    [
        # The weight goes 0.9, 0.8, 0.7, 0.6.
        ({"decay": 0.5, "every": 2}, [1, 0.9, 0.9, 0.75]),
        ({"decay": {"function": ramp}}, [0.9, 0.9, 0.8, 0.75]),
        ({"decay": {"function": ramp}, "every": 3}, [1, 1, 0.85, 0.85]),
        ({"decay": {"points": [[0, 0], [4, 1]]}}, [0.9, 0.825, 0.7625, 0.721875]),
    ],
)
def test_an_interval_and_a_curve_worked_out_by_hand(average, expected, kernels, monkeypatch):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", kernels)
    model, cfg, found = model_of({"w": [1]}), {"optimizer": SGD, "weight_average": average}, []
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, 4)
    for _ in range(4):
        unit_step(model, optimizer)
        scheduler.step()
        found.append(evaluated(model, optimizer)["w"].item())
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_curve_whose_value_is_missing_stops_the_step():
    model = model_of({"w": [1]})
    cfg = {"optimizer": SGD, "weight_average": {"decay": {"function": ramp}}}
    optimizer = hydra_optim.build_optimizer(model, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, 4)
    del optimizer.param_groups[0]["average_decay"]
    with pytest.raises(ConfigError, match="is a curve, but no scheduler"):
        unit_step(model, optimizer)
    assert (model.w.item(), scheduler.last_epoch) == (1, 0)
