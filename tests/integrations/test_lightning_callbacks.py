"""Lightning's own callbacks and tuners beside the adapter, and changes during a fit."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.tuner import Tuner
from pytest import approx
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, OptimWarning
from tests.integrations import toy, toy_trainers
from tests.integrations.lightning_toys import (
    LR,
    Gan,
    SaveAfter,
    Scalar,
    Single,
    averaged,
    config,
    fit,
    linear,
)
from tests.integrations.toy_trainers import lightning_trainer
from tests.schedules.helpers import one_warning

pytestmark = pytest.mark.filterwarnings("ignore", "error::hydra_optim.OptimWarning")

AVERAGE = {"weight_average": {"decay": 0.5}}
SEARCH = {"min_lr": 1e-4, "max_lr": 0.1, "early_stop_threshold": None}


class WithScale(Single):
    def __init__(self, use):
        super().__init__(config(), rows=4)
        self.scale, self.use = Scalar(), use

    def training_step(self, batch):
        return self.net() + self.use(self.scale)


def test_a_parameter_with_gradients_that_nothing_trains_is_named():
    with one_warning("Nothing trains scale.weight"):
        fit(WithScale(lambda scale: scale()), max_epochs=2)


def test_a_teacher_and_a_parameter_that_the_module_updates_are_no_doubt():
    fit(WithScale(lambda scale: scale().detach()), max_epochs=2)
    module = WithScale(lambda scale: scale())
    module.on_train_batch_end = lambda *_: module.scale.weight.data.sub_(1)
    fit(module, max_epochs=2)


@pytest.mark.parametrize("by_tuner", [False, True])
@pytest.mark.parametrize("follows_advice", [False, True])
def test_the_lr_finders_result_is_used_or_said_not_to_be(by_tuner, follows_advice):
    module = Single(config(**AVERAGE), rows=8)
    module.lr = LR
    finder = callbacks.LearningRateFinder(num_training_steps=15, **SEARCH)
    trainer = lightning_trainer(max_epochs=2, callbacks=[finder] * (not by_tuner))
    if by_tuner:
        Tuner(trainer).lr_find(module, num_training=15, **SEARCH)
    if follows_advice:
        module.on_fit_start = lambda: module.use_optim(config(lr=module.lr, **AVERAGE), module.net)
        trainer.fit(module)
    else:
        with one_warning("lr finder has set lr=.*call use_optim again"):
            trainer.fit(module)
    assert module.lr != LR
    lrs = linear(16, lr=module.lr if follows_advice else LR)
    assert module.lrs[-16:] == approx(lrs)
    assert module.net.value == approx(-sum(lrs))
    assert module.scored[-1] == approx([averaged(lrs, 0.5)])


def test_an_lr_search_that_sets_nothing_is_quiet():
    module, trainer = Single(config(), rows=16), lightning_trainer(max_epochs=1)
    assert Tuner(trainer).lr_find(module, num_training=15, update_attr=False, **SEARCH).suggestion()
    trainer.fit(module)
    assert module.lrs[-16:] == approx(linear(16))


def test_a_tuner_in_mid_run_gives_back_the_training_weights():
    class InSecondEpoch(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    module = Single(config(**AVERAGE), rows=4)
    finder = InSecondEpoch(num_training_steps=3, update_attr=False, **SEARCH)
    fit(module, finder, max_epochs=3)
    assert module.net.value == approx(-sum(linear(12)))


@pytest.mark.parametrize("how", ["use_optim", "replan", "setup_optimizers"])
def test_a_new_config_during_the_fit_goes_on_from_the_step(how):
    def change():
        if module.current_epoch == 1 and how == "replan":
            hydra_optim.replan(module.optimizers(), module.net, config(lr=0.5))
        elif module.current_epoch == 1:
            module.use_optim(config(lr=0.5), module.net)
            if how == "setup_optimizers":
                module.trainer.strategy.setup_optimizers(module.trainer)

    module = Single(config(), rows=4)
    module.on_train_epoch_start = change
    fit(module, max_epochs=2, log_every_n_steps=1)
    assert module.lrs == approx(linear(4, 8) + linear(8, lr=0.5, start=4))


def test_a_new_model_during_the_fit_is_refused():
    gan = Gan(config())
    gan.on_train_start = lambda: gan.use_optim(config(), gan.critic)
    with pytest.raises(ConfigError, match="new model after the optimizers were built"):
        fit(gan, max_epochs=1)


class Backboned(Single):
    def __init__(self, cfg):
        super().__init__(cfg, rows=2)
        self.backbone, self.seen = Scalar(), []
        with torch.no_grad():  # Lightning compares parameters by their values
            self.backbone.weight.fill_(1)
        self.use_optim(cfg)

    def training_step(self, batch):
        return self.net() + self.backbone()

    def on_before_optimizer_step(self, optimizer):
        self.seen.append([group["lr"] for group in optimizer.param_groups])


@pytest.mark.parametrize("follows_advice", [False, True])
def test_a_layer_that_is_unfrozen_by_hand_trains_after_another_call(follows_advice):
    def unfreeze():
        module.backbone.requires_grad_(True)
        if follows_advice:
            module.use_optim(config("constant"))

    module = Backboned(config("constant"))
    module.backbone.requires_grad_(False)
    module.rows, module.on_train_start = 100, unfreeze
    with nullcontext() if follows_advice else one_warning("backbone.weight.*use_optim again"):
        fit(module, max_epochs=1)
    assert module.backbone.value == approx(1 - 100 * LR * follows_advice, abs=1e-5)


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)
        elif epoch > 1:  # Lightning does not do this again after a resume
            self.make_trainable(module.backbone)


@pytest.mark.parametrize("more", [{}, AVERAGE | {"grad_clip": {"norm": 9.0}}])
def test_a_group_that_fine_tuning_adds_follows_the_schedule_and_resumes(more):
    fit(module := Backboned(config(**more)), Unfreezes(), SaveAfter(4), max_epochs=4)
    expected = [[lr] for lr in linear(2, 8)] + [[lr, lr / 10] for lr in linear(8, start=2)]
    assert module.seen == [approx(lrs) for lrs in expected]
    fit(resumed := Backboned(config(**more)), Unfreezes(), max_epochs=4, resume=True)
    assert resumed.seen == [approx(lrs) for lrs in expected[4:]]
    assert resumed.backbone.value == approx(1 - sum(linear(8, start=2)) / 10)
    assert resumed.scored[-1] == approx(module.scored[-1])


def test_backbone_finetuning_sets_its_groups_lr_at_each_epoch():
    fit(module := Backboned(config("constant")), callbacks.BackboneFinetuning(1), max_epochs=4)
    rising = [LR / 10, LR / 10, LR / 5, LR / 5, LR / 2.5, LR / 2.5]
    assert module.seen[2:] == [approx([LR, lr]) for lr in rising]


def test_backbone_finetuning_follows_the_schedule_within_an_epoch_and_resumes():
    class StaysUnfrozen(callbacks.BackboneFinetuning):
        def on_train_start(self, trainer, module):  # Lightning forgets this on a resume
            module.backbone.requires_grad_(trainer.current_epoch > 1)

    fit(module := Backboned(config()), StaysUnfrozen(1), SaveAfter(6), max_epochs=5)
    first = 0.8 * LR / 10
    starts = [first, 2 * first, 4 * first, 0.2 * LR]  # at last it meets the others' lr
    falls = [7 / 8, 5 / 6, 3 / 4, 1 / 2]
    expected = [
        lr for start, fall in zip(starts, falls, strict=True) for lr in (start, start * fall)
    ]
    assert [lrs[1] for lrs in module.seen[2:]] == approx(expected)
    fit(resumed := Backboned(config()), StaysUnfrozen(1), max_epochs=5, resume=True)
    assert resumed.seen == [approx(lrs) for lrs in module.seen[6:]]


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
def test_lightnings_moving_average_is_what_is_scored_saved_and_tested():
    def train(cfg):
        module = Single(cfg, rows=4)
        trainer = fit(module, callbacks.WeightAveraging(), SaveAfter(4), max_epochs=1)
        trainer.test(module, verbose=False)
        return [*module.scored, [torch.load("saved.ckpt")["state_dict"]["net.weight"].item()]]

    weights = [-1, -1, -2, -2]  # Lookahead goes back half of the way at every second step
    assert train(config("constant", 1, lookahead={"k": 2})) == [approx([sum(weights) / 4])] * 3
    with one_warning("WeightAveraging puts its own average"):
        assert train(config("constant", 1, **AVERAGE)) == [approx([-2.5])] * 3


@pytest.mark.parametrize("with_norm", [False, True])
def test_stochastic_weight_averaging_keeps_the_length_and_has_the_last_word(with_norm):
    module = Single(config(lookahead={"k": 3}), rows=2)
    module.norm = nn.BatchNorm1d(1, affine=False) if with_norm else None
    trainer = fit(module, callbacks.StochasticWeightAveraging(0.5, 3, device=None), max_epochs=4)
    assert module.lrs[:4] == approx(linear(4, 8))
    trainer.test(module, verbose=False)
    assert module.scored[-1] == [module.net.value]


@pytest.mark.parametrize("for_good", [False, True])
def test_pruned_weights_stay_pruned_in_scores_and_checkpoints(for_good):
    module = toy_trainers.Module(config(**AVERAGE))
    pruning = callbacks.ModelPruning(
        "l1_unstructured", [(module.net.head, "weight")], amount=5, make_pruning_permanent=for_good
    )
    trainer = lightning_trainer(max_epochs=1, callbacks=[pruning, SaveAfter(4)])
    with one_warning("make_pruning_permanent=False") if for_good else nullcontext():
        trainer.fit(module, toy_trainers.loader())
    saved = torch.load("saved.ckpt")["state_dict"]
    assert saved.keys() == module.state_dict().keys()
    lightning_trainer().validate(module, toy_trainers.loader(), verbose=False)
    labels = torch.cat([example["labels"] for example in toy.examples()])
    assert module.scores == approx([(labels - saved["net.head.bias"]).square().mean().item()])


def test_stochastic_weight_averaging_resumes_quietly():
    def train(resume):
        averaging = callbacks.StochasticWeightAveraging(0.5, 2, 2, device=None)
        module = Single(config(), rows=2)
        fit(module, averaging, SaveAfter(6), max_epochs=5, resume=resume)
        return module.net.value

    assert train(False) == train(True)


@pytest.mark.slow
@pytest.mark.parametrize("section", ["optimizer", "scheduler"])
def test_deepspeeds_own_optimizer_or_scheduler_is_not_dropped_unsaid(section):
    pytest.importorskip("deepspeed")
    module = Single(config())
    strategy = DeepSpeedStrategy(config={section: {"type": "Any"}})
    trainer = SimpleNamespace(strategy=strategy, callbacks=[])  # a real one asks for a GPU
    with pytest.raises((ConfigError, OptimWarning), match=f"DeepSpeed config's {section}"):
        module.configure_callbacks()[0].setup(trainer, module, "fit")


def test_the_learning_rate_monitor_tells_the_optimizers_apart():
    monitor = callbacks.LearningRateMonitor("step", log_weight_decay=True)
    options = {"logger": CSVLogger(".", "", ""), "log_every_n_steps": 1}
    fit(Gan(config(), config(lr=0.5), rows=4), monitor, max_epochs=1, **options)
    assert list(monitor.lrs.values()) == [approx(linear(4)), approx(linear(4, lr=0.5))]


def test_a_limit_that_only_skips_leaves_the_trainers_clipping_on():
    module = Single(config("constant", grad_clip={"norm": float("inf")}), rows=3)
    module.net.weight.register_hook(lambda grad: grad * (torch.nan if module.global_step else 1))
    with pytest.warns(OptimWarning, match="[Ss]kip"):
        trainer = fit(module, max_epochs=1, gradient_clip_val=0.5, log_every_n_steps=3)
    assert module.net.value == approx(-LR / 2, rel=1e-4)
    assert trainer.logged_metrics["skipped_steps"] == 2
