"""The checks that both adapters make."""

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.clipping import hand_clipping_to_deepspeed, takes_over_clipping
from hydra_optim.integrations.run import Run, config_of


class Wrapper:
    def __init__(self, inner):
        self.anything, self.param_groups = [inner], inner.param_groups


def run_of(model, *overrides):
    return Run(model, model, hydra_optim.compose(*overrides), prints=False)


def test_an_optimizer_made_from_our_groups_is_not_ours():
    run = run_of(nn.Linear(2, 2), "optimizer=sgd")
    run.refuse_another_optimizer(Wrapper(Wrapper(run.optimizer)))
    with pytest.raises(ConfigError, match="would step Adam in place"):
        run.refuse_another_optimizer(Wrapper(torch.optim.Adam(run.optimizer.param_groups)))


def test_only_what_nothing_trains_or_froze_is_named():
    model = nn.Linear(2, 2)
    run = run_of(model, "+group.still={select:{name:bias},freeze:true}")
    others = {"scale": nn.Parameter(torch.ones(1)), "teacher": torch.ones(1)}
    with pytest.warns(OptimWarning, match="Nothing trains scale: ") as caught:
        run.warn_of_untrained(dict(model.named_parameters()) | others)
    assert len(caught) == 1


def test_whether_a_schedule_fits_depends_on_its_length_alone():
    """Only one of the two optimizers has the option that the curve moves."""
    curve = "option_schedules={eps:{points:[[0,1e-6],[10,1e-8]]}}"
    second = "+group.plain={select:{name:bias},optimizer:{_target_:torch.optim.SGD,lr:0.1}}"
    assert run_of(nn.Linear(2, 2), curve, second).schedule_fits(None, None)
    run = run_of(nn.Linear(2, 2), curve, second, "schedule=cosine")
    assert run.schedule_fits(100, None)
    assert not run.schedule_fits(None, None)
    assert run.optimizer.param_groups[0]["eps"] == 1e-8  # AdamW's own, which no trial has moved


@pytest.mark.parametrize(
    ("overrides", "engines", "ours"),
    [
        ("grad_clip.norm=2", 2, None),
        ("grad_clip.norm=inf", "its own", float("inf")),
        ("grad_clip.norm=2 grad_clip.skip_above_sigma=6", 0, 2),
        ("grad_clip.norm=2 +group.own={select:{name:bias},grad_clip:{value:1}}", 0, 2),
        ("+group.own={select:{name:bias},grad_clip:{norm:1}}", "its own", None),
        ("grad_clip.skip_above_sigma=6", "its own", None),
        ("grad_clip.max_skips=3", "its own", None),
    ],
)
def test_deepspeed_gets_only_a_plain_norm_and_nothing_is_clipped_twice(overrides, engines, ours):
    cfg, engine = hydra_optim.compose(*overrides.split()), {"gradient_clipping": "its own"}
    left = config_of(hand_clipping_to_deepspeed(cfg, engine))
    assert (engine["gradient_clipping"], left.grad_clip.norm) == (engines, ours)
    assert takes_over_clipping(cfg, "max_grad_norm", None) == (engines != "its own")
