"""A schedule spans the run as it now is."""

import warnings
from contextlib import nullcontext

import pytest
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler
from lightning.pytorch.tuner import Tuner
from pytest import approx

from hydra_optim import ConfigError, OptimWarning
from tests.integrations.lightning_toys import (
    LR,
    Gan,
    Manual,
    SaveAfter,
    Single,
    config,
    fit,
    linear,
)
from tests.integrations.toy_trainers import lightning_trainer
from tests.schedules.helpers import one_warning

pytestmark = pytest.mark.filterwarnings("ignore", "error::hydra_optim.OptimWarning")

EPOCH_ENDS = ["on_train_epoch_end", "on_validation_end", "on_train_batch_end"]
BY_EPOCH = {"kind": "multistep", "milestones": ["1 epochs", "3 epochs", "5 epochs"], "gamma": 0.5}


@pytest.mark.parametrize("hook", EPOCH_ENDS)
@pytest.mark.parametrize("kind", [Single, Manual])
def test_a_resume_with_twice_the_batch_ends_with_its_schedule(kind, hook):
    fit(kind(config(), rows=4), SaveAfter(8, hook), max_epochs=4)
    with one_warning("0.005.*0.00333"):
        fit(module := kind(config(), rows=4, batch_size=2), max_epochs=4, resume=True)
    assert module.lrs == approx(linear(12, start=8))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Single, Manual])
@pytest.mark.parametrize("hook", EPOCH_ENDS)
@pytest.mark.parametrize(
    ("batch_size", "options"),
    [
        (1, {"max_epochs": 4}),
        (2, {"max_epochs": 4, "accumulate_grad_batches": 3}),
        (2, {"max_epochs": 6}),
        (2, {"max_epochs": 4, "limit_train_batches": 3}),
        (4, {"max_steps": 20}),
        (4, {"max_steps": 99, "max_epochs": 5}),
    ],
)
def test_a_resume_with_other_settings_ends_with_lightnings_last_step(
    batch_size, options, hook, kind
):
    kind = Single if "accumulate_grad_batches" in options else kind
    fit(kind(config(), rows=8, batch_size=2), SaveAfter(8, hook), max_epochs=4)
    module = kind(config(), rows=8, batch_size=batch_size)
    with pytest.warns() as caught:
        total = fit(module, resume=True, **options).global_step
    assert module.lrs == approx(linear(total, start=8))
    assert [each.category for each in caught].count(OptimWarning) == (total != 16)


@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_resume_in_mid_epoch_does_too(batch_size):
    fit(Single(config(), rows=12), SaveAfter(4, "on_train_batch_end"), max_epochs=2)
    module = Single(config(), rows=13, batch_size=batch_size)
    with one_warning("lr"):
        total = fit(module, max_epochs=2, resume=True).global_step
    assert module.lrs == approx(linear(total, start=4))


@pytest.mark.parametrize("kind", [Single, Manual])
def test_epochs_stay_epochs_through_two_changes_of_batch_size(kind):
    fit(kind(config(BY_EPOCH), rows=8, batch_size=2), SaveAfter(8), max_epochs=6)
    module = kind(config(BY_EPOCH), rows=8, batch_size=4)
    fit(module, SaveAfter(12), max_epochs=6, resume=True)
    assert module.lrs == approx([LR / 2] * 2 + [LR / 4] * 4 + [LR / 8] * 2)
    fit(module := kind(config(BY_EPOCH), rows=8), max_epochs=6, resume=True)
    assert module.lrs == approx([LR / 4] * 8 + [LR / 8] * 8)


def test_a_run_whose_epochs_have_changed_resumes_as_it_would_have_gone_on():
    def train(*callbacks, resume=False):
        module = Single(config({"kind": "linear", "warmup": "1 epochs"}), rows=8)
        varying = GradientAccumulationScheduler({1: 2, 3: 4})
        fit(module, varying, *callbacks, max_epochs=5, resume=resume)
        return module.lrs

    expected = [LR * step / 8 for step in range(8)] + linear(12)
    assert train(SaveAfter(16)) == approx(expected)
    assert train(resume=True) == approx(expected[12:])


def test_a_warm_up_across_a_known_change_of_accumulation_is_unbroken():
    module = Single(config({"kind": "linear", "warmup": "2 epochs"}), rows=8)
    fit(module, GradientAccumulationScheduler({0: 4, 1: 2, 3: 1}), max_epochs=4)
    assert module.lrs == approx([LR * step / 6 for step in range(6)] + linear(12))


def test_a_schedule_that_fits_only_the_whole_run_resumes_quietly():
    cfg = config({"kind": "wsd", "warmup": 7, "cooldown": 2})
    fit(Single(cfg, rows=8), SaveAfter(8), max_epochs=3)
    fit(module := Single(cfg, rows=8, batch_size=4), max_epochs=3, resume=True)
    assert module.lrs == approx([LR, LR, LR, LR / 2])
    with pytest.raises(ConfigError, match="does not fit in 6 steps"):
        fit(Single(cfg, rows=8, batch_size=4), max_epochs=3)
    with one_warning("warmup=7 is longer than the schedule's 6 steps"):
        fit(Single(config({"kind": "linear", "warmup": 7}), rows=6), max_epochs=1)


def test_an_epoch_that_lightning_loses_on_a_resume_is_left_out_of_the_length():
    limits = {"max_epochs": 4, "max_steps": 99}
    fit(Single(config(), rows=4), SaveAfter(4), **limits)
    with warnings.catch_warnings(action="ignore"):  # whether it loses one depends on its version
        trainer = fit(module := Single(config(), rows=4), resume=True, **limits)
    assert module.lrs == approx(linear(trainer.global_step, start=4))


@pytest.mark.parametrize("total_steps", [None, 6])
def test_epochs_that_end_early_need_total_steps(total_steps):
    module = Single(config(), rows=8, total_steps=total_steps)
    module.on_train_batch_start = lambda batch, index: -1 if index == 2 else None
    with nullcontext() if total_steps else one_warning("for 24 steps.*18 at most.*total_steps"):
        fit(module, max_epochs=3)
    assert module.lrs == approx(linear(6, total_steps or 24))


def test_a_doubt_of_the_schedule_is_said_once_whatever_the_first_estimate():
    with one_warning("min_lr=0.5 is not below"):
        fit(Gan(config({"kind": "cosine", "min_lr": 0.5})), max_steps=4)
    fit(Gan(config({"kind": "multistep", "milestones": [2]})), max_steps=4)
    with one_warning("beyond the schedule's 2 steps"):
        fit(Gan(config({"kind": "multistep", "milestones": [5]})), max_steps=4)


def test_total_steps_holds_whatever_the_batch():
    fit(Single(config(), rows=4, total_steps=16), SaveAfter(8), max_epochs=2)
    fit(module := Single(config(), 4, 2, total_steps=16), max_epochs=6, resume=True)
    assert module.lrs == approx(linear(16, start=8))


@pytest.mark.parametrize("kind", [Single, Manual])
@pytest.mark.parametrize("by_tuner", [False, True])
def test_the_batch_size_finders_batch_sets_the_length(kind, by_tuner):
    cfg = config(weight_average={"decay": 0.5})
    module, search = kind(cfg, rows=32, batch_size=16), {"init_val": 1, "max_trials": 3}
    trainer = lightning_trainer(
        max_epochs=2, callbacks=[BatchSizeFinder(**search)] * (not by_tuner)
    )
    if by_tuner:
        Tuner(trainer).scale_batch_size(module, **search)
    module.on_train_epoch_start = lambda: module.current_epoch or module.lrs.clear()
    trainer.fit(module)
    steps = 2 * 32 // module.batch_size
    assert steps in (8, 16)  # Lightning's versions end the search at different sizes
    assert module.lrs == approx(linear(steps))
    assert module.net.value == approx(-sum(linear(steps)))


def test_a_reloaded_loader_sets_the_length():
    module = Single(config(), rows=8)
    module.on_train_epoch_end = lambda: setattr(module, "batch_size", 2)
    with one_warning("lr"):
        fit(module, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert module.lrs == approx(linear(8, 24) + linear(16, start=8))


def test_a_second_fit_for_more_epochs_says_that_the_lr_rises():
    trainer = fit(module := Single(config(), rows=4), max_epochs=1)
    trainer.fit_loop.max_epochs, module.batch_size = 3, 2
    with one_warning("0.005"):
        trainer.fit(module)
    assert module.lrs == approx(linear(4) + linear(8, start=4))
