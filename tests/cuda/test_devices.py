"""Weights on several devices, and when the host may wait for one."""

import math
import warnings

import pytest
import torch

from tests.cuda.cases import ALL_STAGES, PRECISIONS, STAGES, two_steps
from tests.cuda.models import placed, small

FUSED = ["adamw", "sgd", "fusedlamb", "fusednovograd"]
PRESETS = [f"optimizer={name}" for name in (*FUSED, "lion", "lamb", "rmsprop")] + ["group=muon"]
SECOND = {"device": "cuda:1"}

pytestmark = pytest.mark.filterwarnings("ignore:.* will lose small updates")


@pytest.mark.parametrize(
    ("preset", "precision"),
    [
        *((preset, "fp32") for preset in PRESETS),
        *((preset, "bf16") for preset in PRESETS),
        ("optimizer=adamw", "master"),
        ("optimizer=rmsprop", "master"),
    ],
)
def test_weights_on_two_gpus(gpus, build, preset, precision):
    """The harness refuses an operator or a launch that mixes them."""
    dtype, keys = PRECISIONS[precision]
    model = placed(small(), dtype, hidden=SECOND, norm=SECOND)
    optimizer = build(model, preset, **keys, **ALL_STAGES)
    first, second = two_steps(gpus, optimizer)
    assert {gpu for _, gpu in second.operators} == {0, 1}
    for weight in model.parameters():
        state = [value for value in optimizer.state[weight].values() if getattr(value, "ndim", 0)]
        assert len(state) >= 3  # a moment, the slow weights and the average
        assert {value.device for value in state} == {weight.device}
    name = preset.removeprefix("optimizer=")
    is_fused = name in FUSED or (name == "lion" and precision != "fp32")
    assert first.waits == second.waits == ([] if is_fused else ["item", "item"])


@pytest.mark.parametrize("on_cpu", ["embed", "head"])  # The norm is on the first's device.
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "overrides",
    [
        *(f"optimizer={name}" for name in (*FUSED, "lion")),
        "optimizer=sgd +optimizer.fused=true optimizer.nesterov=false +optimizer.dampening=0.1",
    ],
)
def test_the_cpu_clips_by_a_divisor_that_has_arrived(gpus, build, overrides, precision, on_cpu):
    """One that has not is NaN here, and so is the flag that skips the step."""
    model = placed(small(8), PRECISIONS[precision][0], **{on_cpu: {"device": "cpu"}})
    optimizer = build(model, *overrides.split(), **STAGES["clipped"])
    weight = model[on_cpu].weight
    with torch.no_grad():
        weight.fill_(0.01)  # where bf16 can show a small step
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    for _ in range(2):
        before = weight.detach().clone()
        optimizer.step()
        assert (weight < before).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_skipped_step_is_reported_later_and_never_waited_for(gpus, build, precision):
    model = placed(small(), PRECISIONS[precision][0])
    optimizer = build(model, "optimizer=adamw", **STAGES["clipped"])
    with gpus.counting() as counts:
        gpus.scalar, gpus.is_behind = math.inf, True
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The gradient norm")
            optimizer.step()
            gpus.scalar = 2.0
            optimizer.step()
        gpus.is_behind = False
        with pytest.warns(match="step was skipped"):
            optimizer.step()
    assert not counts.waits
    assert optimizer.skipped_steps == 1


def test_clipping_by_value_waits_only_for_the_norm_and_the_divisor(gpus, build):
    model = placed(small(), torch.bfloat16)
    optimizer = build(model, "optimizer=adamw", grad_clip={"norm": 1.0, "value": 0.5})
    assert two_steps(gpus, optimizer)[1].waits == ["item", "item"]
