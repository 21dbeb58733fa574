import functools
import math

import pytest
import torch
from timm.optim import Muon

from tests.integrations.examples import shared_setup, weights
from tests.integrations.trainers import SAVED_STEP, TRAINERS, Job, lightning, own_loop
from tests.optimizers.muon_cases import iterating_in_fp32

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

LR, DECAY, K, STEPS = 0.01, 0.1, 3, 8
BASE = [
    f"optimizer.lr={LR}",
    f"optimizer.weight_decay={DECAY}",
    "schedule=cosine",
    "schedule.warmup=0",
]

each_trainer = pytest.mark.parametrize("trainer", TRAINERS)
each_optimizer = pytest.mark.parametrize(
    ("muon", "lookahead"),
    [(False, False), (False, True), (True, False), (True, True)],
    ids=["adamw", "lookahead", "muon", "muon+lookahead"],
)
each_mixed_precision = pytest.mark.parametrize(
    ("trainer", "precision", "device"),
    [(trainer, "bf16", "cpu") for trainer in TRAINERS]
    + [(trainer, "fp16", "cpu") for trainer in (own_loop, lightning)]
    + [pytest.param(trainer, "fp16", "cuda", marks=pytest.mark.gpu) for trainer in TRAINERS],
)


def overrides(muon, lookahead):
    return BASE + ["group=muon"] * muon + [f"lookahead.k={K}"] * lookahead


@functools.cache
def by_hand(muon, lookahead, clip=None):
    """The weights before and after the same run, without the library."""
    names = shared_setup()
    model = names["model"]
    start = weights(model)
    named = dict(model.named_parameters())
    hidden = [named.pop(name) for name in list(named) if muon and "_proj" in name]
    groups = [
        {"params": [p for p in named.values() if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=LR, fused=True)]
    if muon:
        optimizers.append(Muon(hidden, lr=LR, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"))
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(part, lambda t: (1 + math.cos(math.pi * t / STEPS)) / 2)
        for part in optimizers
    ]
    slow = {p: p.detach().clone() for p in model.parameters()}
    for step, batch in enumerate(list(names["loader"]) * names["epochs"], start=1):
        model.zero_grad()
        model(**batch).loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for part in optimizers + schedulers:
            part.step()
        if lookahead and step % K == 0:
            for fast in slow:
                fast.data.copy_(slow[fast].lerp_(fast.data, 0.5))
    return start, weights(model)


def assert_same_training(actual, start, expected):
    assert (actual - expected).norm() < 1e-4 * (expected - start).norm()


@each_trainer
@each_optimizer
@iterating_in_fp32()
def test_training_equals_hand_built_optimizers(trainer, muon, lookahead):
    result = trainer(Job(overrides(muon, lookahead)))
    assert result.steps_run == STEPS
    assert_same_training(result.weights, *by_hand(muon, lookahead))


@each_trainer
def test_the_configs_clipping_sees_each_steps_gradients(trainer):
    # So small that Adam's eps outweighs the gradients: Adam would hide a milder clip.
    result = trainer(Job([*overrides(muon=False, lookahead=True), "grad_clip.norm=1e-6"]))
    assert_same_training(result.weights, *by_hand(False, True, clip=1e-6))
    with pytest.raises(AssertionError):
        assert_same_training(result.weights, *by_hand(False, True))


@each_mixed_precision
@pytest.mark.parametrize("lookahead", [False, True])
def test_the_trainers_clipping_reaches_the_fused_step(trainer, precision, device, lookahead):
    # With beta1 = 0, exp_avg is the last gradient as the kernel took it.
    config = [*overrides(False, lookahead), "optimizer.betas=[0,0.999]"]
    optimizer = trainer(Job(config, precision, device, clip=0.01)).optimizer
    assert all(group["fused"] for group in optimizer.param_groups)
    states = optimizer.state_dict()["state"].values()
    gradient = torch.cat([state["exp_avg"].flatten() for state in states])
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


@each_mixed_precision
@each_optimizer
def test_the_trainers_resume_equals_the_unbroken_run(trainer, precision, device, muon, lookahead):
    job = functools.partial(Job, overrides(muon, lookahead), precision, device, clip=0.5)
    unbroken = trainer(job())
    resumed = trainer(job(resume=True))
    assert resumed.steps_run == STEPS - SAVED_STEP
    assert not torch.equal(unbroken.weights, weights(shared_setup()["model"]))
    # CUDA's backward kernels may add in any order.
    tolerance = 0 if device == "cpu" else 1e-4
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=tolerance)
