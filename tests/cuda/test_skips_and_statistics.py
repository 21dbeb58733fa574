"""Skipping, clipping by rule and the averaged statistics never make the host wait."""

import math
import warnings

import pytest
import torch
from torch import nn

from tests.cuda.cases import PRECISIONS, two_steps
from tests.cuda.models import placed, small

RULE = {"select": {"name": "head"}, "grad_clip": {"norm": 0.5, "value": 0.1}}
KEYS = {
    "only skipping": {"grad_clip": {"norm": math.inf}},
    "sigma": {"grad_clip": {"skip_above_sigma": 6, "max_skips": 5}},
    "rule": {"group": {"rule": RULE}},
    "all": {"group": {"rule": RULE}, "grad_clip": {"norm": 1, "skip_above_sigma": 6}},
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("keys", KEYS)
def test_no_key_adds_a_wait(gpus, build, keys, precision):
    model = placed(small(8), PRECISIONS[precision][0], "cuda:1")
    optimizer = build(model, "optimizer=adamw", **KEYS[keys])
    gpus.scalar = math.inf
    with pytest.warns(match="skipped: step 1"):
        first, second = two_steps(gpus, optimizer)
    assert not first.waits + second.waits
    assert {gpu for _, gpu in first.operators + second.operators} == {1}
    assert optimizer.skipped_steps == 2


@pytest.mark.parametrize(("has_peers", "raised_at"), [(False, 3), (True, 10)])
@pytest.mark.parametrize("behind", [0, 2])
def test_max_skips_raises_a_little_later(gpus, build, monkeypatch, has_peers, raised_at, behind):
    """Among several ranks, at a step that does not depend on when each hears from its GPU."""
    optimizer = build(placed(small(8), torch.float32), grad_clip={"max_skips": 2})
    monkeypatch.setattr("hydra_optim.optimizers.stages.skips._has_peers", lambda: has_peers)
    gpus.scalar = math.nan
    with gpus.counting() as counts, warnings.catch_warnings(action="ignore"):
        for step in range(1, raised_at):
            gpus.is_behind = step <= behind
            optimizer.step()
        gpus.is_behind = False
        with pytest.raises(FloatingPointError, match="2 optimizer steps in a row"):
            optimizer.step()
    assert not counts.waits


def test_skips_that_have_not_been_heard_of_are_saved(gpus, build):
    optimizer, fresh = (build(placed(small(8), torch.float32), grad_clip={"norm": 1}) for _ in "ab")
    gpus.scalar, gpus.is_behind = math.inf, True
    two_steps(gpus, optimizer)
    gpus.scalar = 2.0
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.skipped_steps == 2


def test_the_statistics_take_as_many_operators_for_any_number_of_layers(gpus, build):
    def counts(layers, buffers):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(layers)))
        for layer in placed(model, torch.float32, "cuda:1"):
            layer.running_mean, layer.running_var = (torch.ones(8, device="cuda:1") for _ in "ab")
        average = {"decay": 0.9, "buffers": buffers}
        first, second = two_steps(gpus, build(model, grad_clip={"norm": 1}, weight_average=average))
        assert not first.waits + second.waits
        return len(second.operators)

    assert 0 < counts(2, True) - counts(2, False) == counts(6, True) - counts(6, False) <= 20
