"""Muon on stacked experts. Those on shards are in tests/integrations/test_strategies.py."""

import copy

import pytest
import torch
from timm.optim import Muon
from torch import nn

import hydra_optim
from tests.integrations.toy import DECAY, EXPERTS_ON_MUON, LR, Experts, experts_by_hand
from tests.optimizers.muon_cases import iterating_in_fp32


def train(model, optimizer, steps, closure=False):
    for _ in range(steps):
        optimizer.zero_grad()
        if closure:
            optimizer.step(lambda: model().backward())
        else:
            model().backward()
            optimizer.step()


def test_the_preset_orthogonalises_each_expert_alone():
    model = Experts()
    whole = nn.ModuleDict({"stem": nn.Linear(4, 8), "mlp": model, "head": nn.Linear(8, 2)})
    before = model.experts.detach().clone()
    cfg = hydra_optim.compose("group=muon", "optimizer.weight_decay=0")
    train(model, hydra_optim.build_optimizer(whole, cfg), 1)
    assert torch.linalg.cond(model.experts.detach() - before).max() < 2.5
    assert torch.equal(model.experts.grad, model.gradient)


@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"algo": "adamuon"}])
@pytest.mark.parametrize("closure", [False, True])
@iterating_in_fp32()
def test_a_stack_trains_as_its_experts_would_through_a_resume_and_a_copy(options, closure):
    cfg = {"optimizer": EXPERTS_ON_MUON["optimizer"] | options}
    first = hydra_optim.build_optimizer(model := Experts(), cfg)
    train(model, first, 2, closure)
    second = hydra_optim.build_optimizer(model, cfg)
    second.load_state_dict(first.state_dict())
    model, third = copy.deepcopy((model, second))
    train(model, third, 2, closure)
    assert type(third) is Muon
    expected = experts_by_hand(3, steps=4, **options)
    torch.testing.assert_close(model.experts.data, expected, rtol=0, atol=1e-6)


def test_a_convolution_stays_one_matrix():
    model = nn.Conv1d(8, 8, 8, bias=False)
    twin = copy.deepcopy(model)
    model.weight.grad, twin.weight.grad = torch.randn(8, 8, 8).expand(2, -1, -1, -1).clone()
    hydra_optim.build_optimizer(model, EXPERTS_ON_MUON).step()
    Muon(twin.parameters(), lr=LR, weight_decay=DECAY).step()
    assert torch.equal(model.weight, twin.weight)
