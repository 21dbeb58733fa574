"""The check that both adapters make when training starts."""

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.run import Run


class Wrapper:
    def __init__(self, inner):
        self.anything, self.param_groups = [inner], inner.param_groups


def run_of(model, *overrides):
    return Run(model, model, hydra_optim.compose(*overrides), prints=False)


def test_an_optimizer_made_from_our_groups_is_not_ours():
    run = run_of(nn.Linear(2, 2), "optimizer=sgd")
    run.check_is_what_trains(Wrapper(Wrapper(run.optimizer)), {})
    with pytest.raises(ConfigError, match="would step Adam in place"):
        run.check_is_what_trains(Wrapper(torch.optim.Adam(run.optimizer.param_groups)), {})


def test_only_what_nothing_trains_or_froze_is_named():
    model = nn.Linear(2, 2)
    run = run_of(model, "+group.still={select:{name:bias},freeze:true}")
    others = {"scale": nn.Parameter(torch.ones(1)), "teacher": torch.ones(1)}
    with pytest.warns(OptimWarning, match="Nothing trains scale: ") as caught:
        run.check_is_what_trains(run.optimizer, dict(model.named_parameters()) | others)
    assert len(caught) == 1
