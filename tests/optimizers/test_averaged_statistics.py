"""Norm layers' running statistics in the average. The oracle is torch's `AveragedModel`."""

import copy
import math
import pickle

import pytest
import timm.layers
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hydra_optim
from hydra_optim import OptimWarning, eval_weights
from tests.helpers import SGD, assert_identical, loss_at, through_a_file, train
from tests.optimizers.saving import WAYS

pytestmark = pytest.mark.filterwarnings(
    "error::hydra_optim.OptimWarning", "ignore:torch.distributed is disabled"
)

DECAY = 0.8


def normed(norm=None, seed=0):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Conv2d(2, 4, 2), norm or nn.BatchNorm2d(4), nn.Flatten())
    return nn.Sequential(body, nn.Sequential(nn.Linear(16, 3), nn.BatchNorm1d(3)))


def config(average=(), **keys):
    sgd = SGD | {"momentum": 0.9}
    return {"optimizer": sgd, "weight_average": {"decay": DECAY, **dict(average)}, **keys}


def started(steps=3, model=None, **keys):
    model = model or normed()
    optimizer = hydra_optim.build_optimizer(model, config(**keys))
    train(model, optimizer, range(steps))
    return model, optimizer


def live(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def evaluated(model, optimizer):
    with eval_weights(optimizer):
        return live(model)


def changed_buffers(model, optimizer):
    before, found = live(model), evaluated(model, optimizer)
    return {name for name, _ in model.named_buffers() if not torch.equal(before[name], found[name])}


def statistics_of(*layers):
    return {f"{layer}.running_{moment}" for layer in layers for moment in ("mean", "var")}


class Rebinding(nn.Module):
    """A user's norm, which makes new buffers at each pass, beside some that are no statistics."""

    def __init__(self):
        super().__init__()
        for name in ("moving_mean", "running_count", "mask", "cached_running_mean", "scale"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, inputs):
        if self.training:
            for name, buffer in list(self.named_buffers()):
                setattr(self, name, buffer.lerp(inputs.detach().mean((0, 2, 3)), 0.3))
        return inputs


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4, affine=False, momentum=None),
        lambda: nn.BatchNorm2d(4).requires_grad_(False),
        lambda: nn.SyncBatchNorm(4),
        lambda: nn.InstanceNorm2d(4, track_running_stats=True),
        lambda: timm.layers.BatchNormAct2d(4),
        lambda: timm.layers.EvoNorm2dB0(4),
    ],
)
def test_it_equals_torchs_averaged_model(norm, dtype, every):
    model = normed(norm())
    optimizer = hydra_optim.build_optimizer(model, config({"every": every}))
    model.to(dtype)
    oracle = AveragedModel(
        copy.deepcopy(model).double(), multi_avg_fn=get_ema_multi_avg_fn(DECAY), use_buffers=True
    )
    for step in range(1, 8):
        loss_at(model, step).backward()
        if step == 1:
            oracle.update_parameters(copy.deepcopy(model).double())
        optimizer.step()
        optimizer.zero_grad()
        if step % every == 0:
            oracle.update_parameters(copy.deepcopy(model).double())
    expected = {
        name: value.to(dtype) if value.is_floating_point() else live(model)[name]
        for name, value in oracle.module.state_dict().items()
    }
    torch.testing.assert_close(evaluated(model, optimizer), expected)
    assert "0.1.running_var" in changed_buffers(model, optimizer)


def test_counters_masks_and_caches_are_left_alone():
    found = changed_buffers(*started(model=normed(Rebinding())))
    assert found == {"0.1.moving_mean", *statistics_of("1.1")}


def test_without_buffers_the_statistics_are_the_live_ones():
    assert not changed_buffers(*started(average={"buffers": False}))


def test_a_frozen_block_and_a_layer_of_another_model_keep_their_live_statistics():
    teacher = normed()
    teacher[0].requires_grad_(False)
    assert changed_buffers(*started(model=teacher)) == statistics_of("1.1")
    model = normed()
    optimizer = hydra_optim.build_optimizer(model[0], config())
    train(model, optimizer, range(3))
    assert changed_buffers(model, optimizer) == statistics_of("0.1")


def test_they_go_with_the_weights_when_those_are_frozen_later():
    model, optimizer = started()
    model.requires_grad_(False)  # as a GAN's loop does, under which the weights' average goes on
    assert changed_buffers(model, optimizer) == statistics_of("0.1", "1.1")
    model.requires_grad_(True)
    frozen = {"still": {"select": {"name": "0"}, "freeze": True}}
    hydra_optim.replan(optimizer, model, config(group=frozen))
    assert changed_buffers(model, optimizer) == statistics_of("1.1")


@pytest.mark.parametrize("norm", [Rebinding, lambda: nn.BatchNorm2d(4, momentum=None)])
def test_a_training_pass_in_the_block_changes_nothing_after_it(norm):
    (model, optimizer), twin = (started(model=normed(norm())) for _ in "ab")
    with torch.inference_mode(), eval_weights(optimizer):
        loss_at(model, 9)
    for pair in ((model, optimizer), twin):
        train(*pair, range(3, 5))
    assert_identical(live(model), live(twin[0]))
    assert_identical(evaluated(model, optimizer), evaluated(*twin))


def test_a_cast_in_the_block_keeps_the_live_statistics():
    model, optimizer = started()
    before = model[0][1].running_mean.clone()
    with eval_weights(optimizer):
        model.double()
    assert_identical(model[0][1].running_mean, before.double())


def _replaced_buffers(model, optimizer):
    model.double().float()
    return model, optimizer


def _synchronised(model, optimizer):
    return _replaced_buffers(nn.SyncBatchNorm.convert_sync_batchnorm(model), optimizer)


def _replanned(model, optimizer):
    hydra_optim.replan(optimizer, {"net": model}, config())
    return model, optimizer


def _adopted(model, optimizer):
    new = hydra_optim.build_optimizer({"net": model}, config())
    hydra_optim.adopt(new, optimizer)
    return model, new


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize(
    "change",
    [
        _replaced_buffers,
        _synchronised,
        _replanned,
        _adopted,
        lambda *pair: copy.deepcopy(_replaced_buffers(*pair)),
        lambda *pair: pickle.loads(pickle.dumps(pair)),
    ],
)
def test_they_go_on_after(change, stop):
    model, optimizer = change(*started(stop))
    assert_identical(evaluated(model, optimizer), evaluated(*started(stop)))
    train(model, optimizer, range(stop, 6))
    assert_identical(evaluated(model, optimizer), evaluated(*started(6)))


def test_a_layer_keeps_its_own_average_when_another_takes_its_name():
    model, optimizer = started()
    before = evaluated(model, optimizer)["0.1.running_mean"]
    model[0].insert(1, nn.BatchNorm2d(4))
    model[1][1] = nn.BatchNorm1d(3)
    hydra_optim.replan(optimizer, model, config())
    assert_identical(evaluated(model, optimizer)["0.2.running_mean"], before)
    assert changed_buffers(model, optimizer) == statistics_of("0.2")


def test_a_resized_statistic_starts_again():
    model, optimizer = started(model=normed(Rebinding()))
    model[0][1].eval().moving_mean = torch.full((5,), 2.0)
    train(model, optimizer, [3])
    model[0][1].moving_mean.fill_(3)
    train(model, optimizer, [4])
    assert evaluated(model, optimizer)["0.1.moving_mean"].tolist() == pytest.approx([2.2] * 5)


def test_they_start_again_with_the_state():
    model, optimizer = started()
    optimizer.state.clear()
    assert not changed_buffers(model, optimizer)
    train(model, optimizer, [3])
    assert not changed_buffers(model, optimizer)


def test_a_skipped_step_does_not_move_them():
    model, optimizer = started(grad_clip={"norm": 1})
    before = evaluated(model, optimizer)["0.1.running_mean"]
    (math.nan * loss_at(model, 3)).backward()
    with pytest.warns(OptimWarning, match="not finite"):
        optimizer.step()
    assert_identical(evaluated(model, optimizer)["0.1.running_mean"], before)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_statistic_that_is_not_finite_is_reported_and_leaves_no_trace(steps):
    model, optimizer = started(steps)
    model[0][1].running_var[0] = math.inf
    train(model, optimizer, [3])
    with pytest.warns(OptimWarning, match=r"^0\.1\.running_var: .* not finite"):
        evaluated(model, optimizer)
    model[0][1].reset_running_stats()
    train(model, optimizer, [4])
    assert evaluated(model, optimizer)["0.1.running_var"].isfinite().all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("stop", "destination_steps"), [(0, 0), (3, 0), (3, 5)])
def test_they_resume(way, stop, destination_steps, tmp_path, mesh):
    keys = {"average": {"every": 2}}
    model, optimizer = started(destination_steps, normed(seed=1), **keys)
    WAYS[way](tmp_path, started(stop, **keys), (model, optimizer))
    assert_identical(evaluated(model, optimizer), evaluated(*started(stop, **keys)))
    train(model, optimizer, range(stop, 6))
    assert_identical(evaluated(model, optimizer), evaluated(*started(6, **keys)))


def test_they_resume_inside_a_lookahead_of_the_users():
    (model, optimizer), (twin, fresh) = started(), started(0)
    saved = through_a_file(hydra_optim.Lookahead(optimizer).state_dict())
    twin.load_state_dict(model.state_dict())
    hydra_optim.Lookahead(fresh).load_state_dict(saved)
    assert_identical(evaluated(twin, fresh), evaluated(model, optimizer))


def test_only_a_state_that_has_them_is_of_the_newer_format():
    def version(optimizer):
        return max(group["planned"]["format"] for group in optimizer.state_dict()["param_groups"])

    assert version(started()[1]) == 1.2
    assert version(started(average={"buffers": False})[1]) == 1
