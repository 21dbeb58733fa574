"""A class that would not do what the plan says is warned of, or refused."""

import pytest
import pytorch_optimizer
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

import hydra_optim
from benchmarks import lr_ratio_survey as survey
from hydra_optim import ConfigError, OptimWarning
from tests.helpers import Net, assert_identical, loss_at

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


@pytest.mark.slow
def test_each_class_follows_a_ratio_or_says_that_it_does_not():
    outcomes = {name: survey.measure(cls) for name, cls in survey.classes()}
    measured = {name: outcome for name, outcome in outcomes.items() if outcome.ratio is not None}
    assert len(measured) > 150
    warned = {name for name, outcome in measured.items() if "own step size" in outcome.said}
    assert warned == {name for name, outcome in measured.items() if not survey.follows(outcome)}


def test_prodigy_warns_only_of_a_ratio():
    outcome = survey.measure(pytorch_optimizer.Prodigy, lr=1.0)
    assert outcome.ratio == pytest.approx(1)
    assert "Prodigy sets its own step size, so the groups 'default' and 'slow'" in outcome.said
    cfg = {"optimizer": pytorch_optimizer.Prodigy, "schedule": {"kind": "cosine"}}
    hydra_optim.build_optimizer(Net(), cfg)


def test_an_option_decides_whether_the_lr_is_ignored():
    outcome = survey.measure(pytorch_optimizer.AdaFactor, relative_step=False)
    assert survey.follows(outcome) and not outcome.said
    cfg = {"optimizer": pytorch_optimizer.AdaFactor, "schedule": {"kind": "cosine"}}
    with pytest.warns(OptimWarning, match=r"not follow the schedule\. Turn off its relative_step"):
        hydra_optim.build_optimizer(Net(), cfg)


def test_sam_gets_its_closure_and_is_refused_with_clipping():
    node = {"_target_": pytorch_optimizer.SAM, "base_optimizer": torch.optim.SGD, "lr": 0.1}
    model, twin = Net(), Net()
    ours = hydra_optim.build_optimizer(model, {"optimizer": node, "lookahead": {"k": 9}})
    theirs = pytorch_optimizer.SAM(twin.parameters(), torch.optim.SGD, lr=0.1)
    for each, optimizer in ((model, ours), (twin, theirs)):
        loss_at(each, 0).backward()
        optimizer.step(lambda each=each: loss_at(each, 0).backward())
    assert_identical(model, twin)
    with pytest.raises(ConfigError, match="evaluates the model itself"):
        hydra_optim.build_optimizer(model, {"optimizer": node, "grad_clip": {"norm": 1000}})


def test_zero_redundancy_is_refused_with_what_to_use():
    node = {"_target_": ZeroRedundancyOptimizer, "optimizer_class": torch.optim.AdamW, "lr": 0.1}
    with pytest.raises(ConfigError, match="fully_shard"):
        hydra_optim.build_optimizer(Net(), {"optimizer": node})


def test_a_class_that_wants_the_model_is_refused():
    with pytest.raises(ConfigError, match="AdamMini refuses this"):
        hydra_optim.build_optimizer(Net(), {"optimizer": pytorch_optimizer.AdamMini})


def test_an_option_that_bitsandbytes_ignores_in_a_group_is_refused():
    class StandIn(torch.optim.SGD):
        """AdamW8bit's signature says 32 bits, whatever it then uses."""

        __module__ = "bitsandbytes.optim.adamw"

        def __init__(self, params, lr=0.1, optim_bits=32):
            super().__init__(params, lr)

    rule = {"select": {"name": "stem"}, "options": {"optim_bits": 32}}
    with pytest.raises(ConfigError, match=r"optim_bits=32.*its own `optimizer`"):
        hydra_optim.build_optimizer(Net(), {"optimizer": StandIn, "group": {"exact": rule}})


def test_a_class_that_rounds_for_itself_is_left_to_it():
    node = {"_target_": pytorch_optimizer.StableAdamW}
    hydra_optim.build_optimizer(Net().bfloat16(), {"optimizer": node})
    with pytest.warns(OptimWarning, match="weight_rounding=master"):
        hydra_optim.build_optimizer(Net().bfloat16(), {"optimizer": node | {"kahan_sum": False}})
