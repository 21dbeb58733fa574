"""`adopt(average=)` goes on from an EMA that other code has kept."""

import copy

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn

from hydra_optim import ConfigError, OptimWarning, adopt, build_optimizer, eval_weights
from tests.helpers import leaves_unchanged, through_a_file

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")
ADAM = {"_target_": "torch.optim.Adam", "lr": 0.05}
SGD = {"_target_": "torch.optim.SGD", "lr": 0.05, "momentum": 0.9}


def step(model, optimizer, number):
    batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(number)) + number
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


class OldRun:
    """Five steps with timm's EMA, which averages the statistics too."""

    def __init__(self, node=ADAM, every=1):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
        self.optimizer, self.every = self.hand_built(self.model, node), every
        self.ema, self.node = ModelEmaV3(self.model, decay=0.8), node
        self.train(range(1, 6))

    def hand_built(self, model, node):
        options = {key: value for key, value in node.items() if key != "_target_"}
        return getattr(torch.optim, node["_target_"].split(".")[-1])(model.parameters(), **options)

    def train(self, steps):
        for number in steps:
            step(self.model, self.optimizer, number)
            if number % self.every == 0:
                self.ema.update(self.model)

    def moved_over(self, **average):
        model, old = copy.deepcopy((self.model, self.optimizer))
        cfg = {"optimizer": self.node, "weight_average": {"decay": 0.8, **average}}
        return model, build_optimizer(model, cfg), old


@pytest.mark.parametrize(
    ("node", "every", "steps"), [(ADAM, 1, None), (ADAM, 2, None), (SGD, 1, None), (SGD, 3, 5)]
)
@pytest.mark.parametrize("resumes", [False, True])
def test_the_average_and_its_statistics_end_as_the_old_ones(node, every, steps, resumes):
    run = OldRun(node, every)
    model, optimizer, old = run.moved_over(every=every)
    adopt(optimizer, old, average=run.ema.state_dict(), steps=steps)
    if resumes:
        saved = through_a_file(optimizer.state_dict())
        model, optimizer, _ = run.moved_over(every=every)
        optimizer.load_state_dict(saved)
    run.train(range(6, 10))  # first, so that a shared tensor would show
    for number in range(6, 10):
        step(model, optimizer, number)
    with eval_weights(optimizer):
        for name, expected in run.ema.module.state_dict().items():
            if expected.is_floating_point():
                torch.testing.assert_close(model.state_dict()[name], expected)


def test_an_average_that_starts_again_is_warned_of_until_that_is_said():
    model, optimizer, old = OldRun().moved_over()
    with pytest.warns(OptimWarning, match="pass its state dict to adopt as average="):
        adopt(optimizer, old)
    adopt(optimizer, old, average=model.state_dict())


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({}, lambda ema: ema, r"expected its state_dict\(\)"),
        ({}, lambda ema: {"shadow_params": list(ema.parameters())}, "has no 0.weight"),
        ({}, lambda ema: ema.state_dict() | {"2.bias": torch.ones(3)}, r"2.bias .* shape \[3\]"),
        ({"decay": None}, nn.Module.state_dict, "weight_average.decay is not set"),
        ({"warmup": True}, nn.Module.state_dict, "Give it to adopt as steps="),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(config, change, message):
    run = OldRun(SGD)
    model, optimizer, old = run.moved_over(**config)
    with leaves_unchanged(model, optimizer), pytest.raises(ConfigError, match=message):
        adopt(optimizer, old, average=change(run.ema))
