import copy
import csv
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger

from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.lightning import OptimMixin
from tests.integrations import toy
from tests.integrations.toy import LR, STEPS, Recipe, assert_close, by_hand, compose, loss_of
from tests.integrations.toy_trainers import Module, Resumable, lightning_trainer, loader

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

ALL = Recipe(clip=True, lookahead=True, average=True)


def fit(module, data=None, validate=False, ckpt_path=None, **options):
    trainer = lightning_trainer(**options)
    trainer.fit(
        module,
        loader() if data is None else data,
        loader() if validate else None,
        ckpt_path=ckpt_path,
    )
    return trainer


def saved_net(path):
    return {k.removeprefix("net."): v for k, v in torch.load(path)["state_dict"].items()}


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (loader(), {"max_epochs": 2}),
        (loader(), {"max_steps": STEPS}),
        (loader(), {"max_steps": STEPS, "max_epochs": 5}),
        (loader(), {"max_steps": 99, "max_epochs": 2}),
        (loader(2), {"max_epochs": 2, "accumulate_grad_batches": 2}),
        (loader(data=toy.Stream()), {"max_steps": STEPS}),
        (loader(data=toy.Stream()), {"max_steps": STEPS, "max_epochs": 1}),
    ],
)
def test_training_equals_a_hand_written_loop(data, options):
    module = Module(ALL.cfg())
    fit(module, data, **options)
    assert_close(module.net.state_dict(), by_hand(ALL).weights)


def test_epochs_are_counted_in_optimizer_steps():
    module = Module(compose("schedule=linear", "schedule.warmup='1 epochs'", f"optimizer.lr={LR}"))
    lrs = []
    module.on_before_optimizer_step = lambda optimizer: lrs.append(optimizer.param_groups[0]["lr"])
    fit(module, max_epochs=2, accumulate_grad_batches=3)  # 4 batches make 2 steps
    assert lrs == pytest.approx([0, LR / 2, LR, LR / 2])


def test_the_schedule_ends_with_a_run_whose_accumulation_changes():
    module = Module(Recipe().cfg())
    trainer = fit(module, max_epochs=2, callbacks=[GradientAccumulationScheduler({1: 2})])
    assert trainer.global_step == 6
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0, abs=1e-12)


def test_a_run_of_unknown_length_suits_only_schedules_that_need_none():
    stream = loader(data=toy.Stream())
    with pytest.raises(ConfigError, match="max_steps"):
        fit(Module(Recipe().cfg()), stream, max_epochs=1)
    module = Module(compose("schedule=inverse_sqrt", "schedule.warmup=1", f"optimizer.lr={LR}"))
    module.on_train_batch_start = lambda batch, index: -1 if index == 3 else None
    trainer = fit(module, stream, max_epochs=1)
    assert trainer.global_step == 3
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(LR / 3**0.5)


def test_manual_optimization_steps_the_scheduler():
    class Manual(Module):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()

    module = Manual(ALL.cfg())
    module.automatic_optimization = False
    fit(module, max_epochs=2)
    assert_close(module.net.state_dict(), by_hand(ALL).weights)


def test_gradients_are_clipped_once():
    expected = by_hand(Recipe(clip=True)).weights
    fit(theirs := Module(Recipe().cfg()), max_epochs=2, gradient_clip_val=toy.CLIP)
    assert_close(theirs.net.state_dict(), expected)
    with pytest.warns(OptimWarning, match="gradient_clip_val=0.01 is not used"):
        fit(both := Module(Recipe(clip=True).cfg()), max_epochs=2, gradient_clip_val=0.01)
    assert_close(both.net.state_dict(), expected)


class Worsening(Module):
    sign = 1

    def on_train_batch_end(self, *_):
        self.log("late", self.sign * (1.0 + self.global_step), on_step=False, on_epoch=True)

    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("score", self.sign * (1.0 + self.global_step))


@pytest.mark.parametrize(
    ("mode", "monitor", "validate"),
    [("min", "score", True), ("max", "score", True), ("min", "late", True), ("min", "late", False)],
)
def test_plateau_follows_the_monitor(mode, monitor, validate):
    cfg = compose(*toy.PLATEAU, f"schedule.mode={mode}", "schedule.warmup=2")
    module = Worsening(cfg, monitor=monitor)
    module.sign = 1 if mode == "min" else -1
    trainer = fit(module, validate=validate, max_epochs=4, num_sanity_val_steps=1)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(LR / 8)


@pytest.mark.parametrize("options", [{"val_check_interval": 2}, {"check_val_every_n_epoch": 2}])
def test_plateau_counts_validations_through_a_resume(options):
    options = options | {"max_epochs": 2 if "val_check_interval" in options else 8}
    for path in (None, "1.ckpt"):
        module = Worsening(compose(*toy.PLATEAU), monitor="score")
        saver = ModelCheckpoint(".", "1", monitor="score", save_on_train_epoch_end=False)
        trainer = fit(module, None, True, path, callbacks=[saver], **options)
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(LR / 8)


def test_a_monitor_that_is_never_logged_is_refused():
    with pytest.raises(ConfigError, match=r"val/loss.*logs only: val_loss"):
        fit(Module(compose(*toy.PLATEAU), monitor="val/loss"), validate=True, max_epochs=1)


@pytest.mark.parametrize("recipe", [ALL, Recipe(lookahead=True)])
@pytest.mark.parametrize("weights_only", [False, True])
def test_scores_and_checkpoints_are_of_the_evaluation_weights(recipe, weights_only):
    first, last = by_hand(recipe, 4), by_hand(recipe)
    module = Module(recipe.cfg())
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, save_weights_only=weights_only)
    trainer = fit(module, validate=True, max_epochs=2, callbacks=[saver])
    assert module.scores == pytest.approx([loss_of(first.evaluated), loss_of(last.evaluated)])
    assert_close(saved_net("step=4.ckpt"), first.evaluated)

    def tested(trainer, **options):
        return trainer.test(module, loader(), verbose=False, **options)[0]["test_loss"]

    assert tested(trainer) == pytest.approx(loss_of(last.evaluated))
    assert trainer.predict(module, loader(16)) == pytest.approx([loss_of(last.evaluated)])
    assert tested(lightning_trainer()) == pytest.approx(loss_of(last.evaluated))
    assert_close(module.net.state_dict(), last.weights)
    assert tested(trainer, ckpt_path="step=4.ckpt") == pytest.approx(loss_of(first.evaluated))
    module.net.load_state_dict(toy.Net().state_dict())
    assert tested(trainer) == pytest.approx(loss_of(toy.Net().state_dict()))


class SavesWhileValidating(L.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.global_step, index) == (4, 1):
            trainer.save_checkpoint("step=4.ckpt")


@pytest.mark.parametrize(
    ("step", "saver"),
    [
        (4, lambda: ModelCheckpoint(".", "{step}", save_top_k=-1, save_on_train_epoch_end=False)),
        (4, SavesWhileValidating),
        (5, lambda: ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=5)),
    ],
    ids=["validation-end", "mid-validation", "mid-epoch"],
)
def test_a_resume_equals_the_unbroken_run(step, saver):
    unbroken, resumed = Module(ALL.cfg()), Module(ALL.cfg())
    fit(unbroken, Resumable(), True, max_epochs=2, callbacks=[saver()])
    assert unbroken.scores[0] == pytest.approx(loss_of(by_hand(ALL, 4).evaluated))
    fit(resumed, Resumable(), True, f"step={step}.ckpt", max_epochs=2)
    assert_close(unbroken.net.state_dict(), by_hand(ALL).weights)
    assert_close(resumed.net.state_dict(), unbroken.net.state_dict(), tolerance=0)
    lightning_trainer().validate(resumed, loader(), verbose=False)
    assert resumed.scores[-1] == unbroken.scores[-1]


def test_a_failed_validation_leaves_the_training_weights():
    module = Module(ALL.cfg())
    module.on_validation_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(module, validate=True, max_epochs=2)
    assert_close(module.net.state_dict(), by_hand(ALL, 4).weights)


def test_a_schedule_free_optimizer_is_switched():
    import schedulefree

    twin = toy.Net()
    optimizer = schedulefree.AdamWScheduleFree(twin.parameters(), lr=LR)
    optimizer.train()
    for step in range(STEPS):
        optimizer.zero_grad()
        twin(**toy.batch_of(step))["loss"].backward()
        optimizer.step()
    optimizer.eval()
    for path in (None, "step=4.ckpt"):
        module = Module({"optimizer": {"_target_": "schedulefree.AdamWScheduleFree", "lr": LR}})
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
        fit(module, None, True, path, max_epochs=2, callbacks=[saver])
        assert module.scores[-1] == pytest.approx(loss_of(twin.state_dict()))


def test_frozen_norm_layers_keep_their_statistics():
    module = Module(compose(*toy.FROZEN_NORMS), toy.NormedNet())
    fit(module, validate=True, max_epochs=2, val_check_interval=2)
    assert module.net.counts() == [0, STEPS - 3, STEPS]


def test_a_teacher_that_no_rule_froze_keeps_taking_statistics():
    net = toy.NormedNet()
    net.frozen.requires_grad_(False)
    fit(Module(compose(), net), max_epochs=2)
    assert net.counts() == [STEPS] * 3


def test_stochastic_weight_averaging_takes_over_the_lr():
    swa = StochasticWeightAveraging(0.5, swa_epoch_start=2, annealing_epochs=1, device=None)
    trainer = fit(Module(compose("schedule=cosine")), max_epochs=4, callbacks=[swa])
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([0.5] * 2)


def test_the_plan_is_printed_once_and_each_lr_is_logged(capsys, tmp_path):
    logger = CSVLogger(".", "", "")
    fit(Module(Recipe().cfg()), max_epochs=2, logger=logger, log_every_n_steps=2)
    assert capsys.readouterr().out.count("still") == 1
    header, *rows = [line.split(",") for line in (tmp_path / "metrics.csv").read_text().split()]
    columns = {key: [float(row[i]) for row in rows] for i, key in enumerate(header) if "lr/" in key}
    assert len(columns) == 4
    assert columns["lr/top"] == pytest.approx([3 * lr for lr in by_hand(Recipe()).lrs[1::2]])


@pytest.mark.parametrize("passes", [1, 2])
def test_each_rules_updates_are_logged_at_their_step(tmp_path, passes):
    options = {"log_every_n_steps": 2, "accumulate_grad_batches": passes, "max_epochs": 2}
    trainer = lightning_trainer(logger=CSVLogger(".", "", ""), **options)
    trainer.fit(Module(ALL.cfg()), loader(toy.BATCH // passes))
    with (tmp_path / "metrics.csv").open() as file:
        ratios = [float(row["update_ratio/top"]) for row in csv.DictReader(file)]
    assert ratios == pytest.approx(toy.head_update_ratios(ALL, (2, 4, 6, 8)), rel=1e-4)

    trainer = lightning_trainer(**options)
    trainer.fit(Module(ALL.cfg(), log_updates=False), loader())
    assert {key.partition("/")[0] for key in trainer.callback_metrics} == {"lr", "skipped_steps"}


def test_the_modules_own_hooks_need_not_call_super():
    seen = []

    class Hooked(Module):
        def configure_callbacks(self):
            return ModelCheckpoint(".", "own")

        def on_save_checkpoint(self, checkpoint):
            seen.append(checkpoint["global_step"])

    fit(Hooked(ALL.cfg()), max_epochs=2)
    assert seen == [4, 8]
    assert_close(saved_net("own.ckpt"), by_hand(ALL).evaluated)


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
@pytest.mark.parametrize("as_mapping", [False, True])
def test_the_layers_may_be_made_late(hook, as_mapping):
    class Late(OptimMixin, L.LightningModule):
        def training_step(self, batch):
            return toy.Net.forward(self, **batch)["loss"]

    def make(self, stage=None):
        layers = dict(toy.Net().named_children())
        self._modules.update(layers)
        self.use_optim(ALL.cfg(), layers if as_mapping else None)

    setattr(Late, hook, make)
    fit(module := Late(), max_epochs=2)
    assert_close(module.state_dict(), by_hand(ALL).weights)


def test_copies_of_the_module_train_by_themselves():
    module = Module(ALL.cfg())
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        fit(twin, max_epochs=2)
        assert_close(copy.deepcopy(twin).net.state_dict(), by_hand(ALL).weights)
    assert_close(module.net.state_dict(), toy.Net().state_dict(), tolerance=0)


def test_a_configure_optimizers_that_was_left_in_is_refused():
    class Forgetful(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    with pytest.raises(ConfigError, match=r"Forgetful.configure_optimizers hides"):
        fit(Forgetful(compose()), max_epochs=1)
