"""The contract of saving: each shape of optimizer, through each way, equals the unbroken run."""

import pytest
import torch
from torch import nn

from hydra_optim import ConfigError
from tests.helpers import assert_identical, build, distributed_round_trip, train, unit_step
from tests.optimizers.saving import SHAPES, WAYS, Run, check_resume
from tests.training.helpers import torchrun

pytestmark = pytest.mark.filterwarnings(
    "error::hydra_optim.OptimWarning", "ignore:torch.distributed is disabled"
)


@pytest.mark.parametrize("stop", [0, pytest.param(2, marks=pytest.mark.slow), 4])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_optimizer_resumes(shape, way, stop, tmp_path, mesh):
    check_resume(shape, way, stop, tmp_path)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", ["plain", "lookahead", "stateless_lookahead", "all"])
def test_a_run_goes_back_to_an_earlier_checkpoint(shape, way, tmp_path, mesh):
    check_resume(shape, way, 4, tmp_path, destination_steps=7)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [["all"], sorted(SHAPES.keys() - {"all"})])
def test_two_fsdp2_ranks_resume(shapes, tmp_path):
    done = torchrun(2, "-m", "tests.optimizers.saving", str(tmp_path), *shapes)
    assert done.stdout.count("resumed") == 2 * len(shapes) * len(WAYS) * 2


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_of_the_module_around_the_planned_one_resumes(way, tmp_path, mesh):
    source, destination = Run("all", 0).train_to(4), Run("all", 1)
    pairs = [(nn.ModuleDict({"net": run.model}), run.optimizer) for run in (source, destination)]
    WAYS[way](tmp_path, *pairs)
    destination.scheduler.load_state_dict(source.scheduler.state_dict())
    assert_identical(destination.train_to(8).model, source.train_to(8).model)


def test_slow_weights_that_a_flattened_load_would_miss_are_an_error(tmp_path):
    source, destination = Run("first_sync", 0).train_to(4), Run("first_sync", 1).train_to(1)
    with pytest.raises(ConfigError, match="into a new optimizer"):
        WAYS["flattened"](tmp_path, source.pair, destination.pair)


def test_a_warm_ups_first_step_counts_even_with_zero_gradients():
    run = Run("lookahead", 0)
    assert {group["lr"] for group in run.optimizer.param_groups} == {0}
    for gradient in (0.0, 1.0):
        unit_step(*run.pair, gradient)
        run.scheduler.step()
    assert run.optimizer.state[run.model.head.bias]["step"] == 2
    assert run.optimizer.param_groups[0]["lookahead_step"] == 2


def test_slow_weights_that_a_trainer_writes_into_the_state_are_used():
    model, optimizer = build("lookahead.k=2", "lookahead.alpha=1e-9")
    train(model, optimizer, [0])
    optimizer.state[model.head.bias]["lookahead_slow"] = torch.full((3,), 7.0)
    optimizer.state[model.norm.bias] = {
        key: value + 7 * (key == "lookahead_slow")
        for key, value in optimizer.state[model.norm.bias].items()
    }
    train(model, optimizer, [1])
    assert {*model.head.bias.tolist(), *model.norm.bias.tolist()} == {7}


def test_a_checkpoint_taken_before_any_step_does_not_fix_the_slow_weights(tmp_path):
    (model, optimizer), (twin, reference) = build("lookahead.k=2"), build("lookahead.k=2")
    distributed_round_trip(tmp_path, (model, optimizer), build("lookahead.k=2"))
    for each, stepper in ((model, optimizer), (twin, reference)):
        nn.init.ones_(each.head.weight)
        train(each, stepper, range(2))
    assert_identical(model, twin)
