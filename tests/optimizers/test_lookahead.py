import copy

import pytest
import timm.optim
import torch

import hydra_optim
from hydra_optim import ConfigError, Lookahead
from tests.helpers import SGD, Net, build, model_of, through_a_file, train, unit_step, weights


@pytest.fixture(params=["alone", "built"])
def wrap(request):
    def make(model, **settings):
        if request.param == "alone":
            return Lookahead(torch.optim.SGD(model.parameters(), lr=0.1), k=2, **settings)
        cfg = {"optimizer": SGD, "lookahead": {"k": 2, **settings}}
        return hydra_optim.build_optimizer(model, cfg)

    return make


@pytest.mark.parametrize("stop", range(6))
@pytest.mark.parametrize(
    ("slow_init", "expected"),
    [("start", [0.9, 0.9, 0.8, 0.8, 0.7, 0.7]), ("first_sync", [0.9, 0.8, 0.7, 0.7, 0.6, 0.6])],
)
def test_steps_worked_out_by_hand_with_a_resume_anywhere(wrap, slow_init, expected, stop):
    model, path = model_of({"w": [1]}), []
    optimizer = wrap(model, slow_init=slow_init)
    for step in range(6):
        if step == stop:
            saved = through_a_file(optimizer.state_dict())
            optimizer = wrap(model, slow_init=slow_init)
            optimizer.load_state_dict(saved)
        unit_step(model, optimizer)
        path.append(model.w.item())
    assert path == pytest.approx(expected)


def test_first_sync_equals_timm():
    model, twin = Net(), Net()
    ours = Lookahead(torch.optim.AdamW(model.parameters()), 3, 0.3, "first_sync")
    train(model, ours, range(10))
    train(twin, timm.optim.Lookahead(torch.optim.AdamW(twin.parameters()), 0.3, 3), range(10))
    torch.testing.assert_close(weights(model), weights(twin))


def test_a_checkpoint_of_timms_lookahead_goes_on():
    twin = Net()
    theirs = timm.optim.Lookahead(torch.optim.AdamW(twin.parameters()), 0.5, 3)
    train(twin, theirs, range(4))
    model = copy.deepcopy(twin)
    ours = Lookahead(torch.optim.AdamW(model.parameters()), 3, 0.5, "first_sync")
    ours.load_state_dict(theirs.state_dict())
    train(model, ours, range(4, 8))
    train(twin, theirs, range(4, 8))
    torch.testing.assert_close(weights(model), weights(twin))


def test_evaluation_sees_slow_weights_and_training_goes_on(wrap):
    model = model_of({"w": [1]})
    optimizer = wrap(model)
    for _ in range(3):
        unit_step(model, optimizer)
    with pytest.raises(RuntimeError, match="slow_weights"), optimizer.slow_weights():
        with optimizer.slow_weights():
            assert model.w.item() == pytest.approx(0.9)
        optimizer.step()
    assert model.w.item() == pytest.approx(0.8)
    unit_step(model, optimizer)
    assert model.w.item() == pytest.approx(0.8)


def test_the_inner_optimizer_follows_an_lr_set_after_a_load(wrap):
    model = model_of({"w": [1]})
    optimizer = wrap(model)
    optimizer.load_state_dict(optimizer.state_dict())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.1)
    unit_step(model, optimizer)
    assert model.w.item() == pytest.approx(0.99)


def test_a_parameter_with_no_gradient_at_the_sync_is_synced(wrap):
    model = model_of({"a": [1], "b": [1]})
    optimizer = wrap(model)
    unit_step(model, optimizer)
    model.b.grad = None
    optimizer.step()
    assert [model.a.item(), model.b.item()] == pytest.approx([0.9, 0.95])


def test_it_holds_one_copy_of_the_trainable_weights(wrap):
    model = model_of({"a": [5], "frozen": [7]})
    model.frozen.requires_grad_(False)
    optimizer = wrap(model)
    for _ in range(3):
        unit_step(model, optimizer)
    first, second = (optimizer.state_dict()["state"] for _ in range(2))
    assert [tensor.numel() for entry in first.values() for tensor in entry.values()] == [5]
    assert first[0]["lookahead_slow"] is second[0]["lookahead_slow"]


def test_two_lookaheads_are_refused():
    with pytest.raises(ConfigError, match="already has Lookahead"):
        Lookahead(build("optimizer=lookahead_adamw")[1])


def test_the_inner_optimizer_can_be_loaded_by_itself(wrap):
    model = model_of({"w": [1]})
    optimizer = wrap(model)
    unit_step(model, optimizer)
    optimizer.optimizer.load_state_dict(torch.optim.SGD(model.parameters(), lr=0.2).state_dict())
    for _ in range(2):
        unit_step(model, optimizer)
    assert model.w.item() == pytest.approx(0.7)  # from 0.9 to 0.5, and halfway back


def test_a_scalars_slow_weight_is_loaded_onto_its_device(wrap):
    model = model_of({"w": []})
    optimizer = wrap(model)
    unit_step(model, optimizer)
    moved = wrap(model_of({"w": []}).to("meta"))
    moved.load_state_dict(optimizer.state_dict())
    assert moved.state_dict()["state"][0]["lookahead_slow"].is_meta


def test_its_settings_can_be_changed(wrap):
    model = model_of({"w": [1]})
    optimizer = wrap(model)
    optimizer.k, optimizer.alpha = 1, 0.25
    unit_step(model, optimizer)
    assert model.w.item() == pytest.approx(0.975)


def test_it_goes_around_a_clipped_optimizer():
    model = model_of({"w": [4]})
    clipped = hydra_optim.build_optimizer(model, {"optimizer": SGD, "grad_clip": {"norm": 1}})
    optimizer = Lookahead(clipped, k=2)
    unit_step(model, optimizer)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    unit_step(model, optimizer)
    assert model.w.tolist() == pytest.approx([0.95] * 4)
    assert (optimizer.grad_norm.item(), list(optimizer.optimizers)) == (2, ["default"])
