"""The trainers' own options and hooks, where they meet clipping, averages and schedules."""

import contextlib
import copy

import lightning as L
import pytest
import torch
import transformers

from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.clipping import clipped_too_soon_by_deepspeed
from hydra_optim.integrations.transformers import Trainer
from tests.integrations import toy
from tests.integrations.lightning_toys import LR, Manual, SaveAfter, Single, averaged, config, fit
from tests.integrations.toy import Recipe, assert_close, by_hand
from tests.integrations.toy_trainers import arguments

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

AVERAGED = config("constant", weight_average={"decay": 0.5})


def hugging_face(cfg, data=None, hooks=None, **options):
    def method(action):
        return lambda self, args, state, control, **objects: action(state, control, **objects)

    methods = {name: method(action) for name, action in (hooks or {}).items()}
    callback = type("Callback", (transformers.TrainerCallback,), methods)()
    data = {"train_dataset": data or toy.examples(), "eval_dataset": toy.examples()}
    return Trainer(toy.Net(), arguments(**options), **data, callbacks=[callback], optim_cfg=cfg)


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(OptimWarning, match=match) as caught:
        yield
    assert sum(each.category is OptimWarning for each in caught) == 1


# Clipping


@pytest.mark.parametrize(
    "override", ["+group.top.grad_clip={norm:100}", "grad_clip.skip_above_sigma=6"]
)
def test_without_a_limit_for_the_run_the_trainer_still_clips(override, monkeypatch):
    monkeypatch.setattr(toy, "CLIP", 1.0)
    trainer = hugging_face(Recipe().cfg(override), max_grad_norm=1.0)
    with one_warning("max_grad_norm=1 clips all gradients first.*set grad_clip.norm=1 "):
        trainer.train()
    assert_close(trainer.model.state_dict(), by_hand(Recipe(clip=True)).weights)
    hugging_face(Recipe().cfg(override), max_steps=1, max_grad_norm=0).train()
    hugging_face(Recipe(clip=True).cfg(override), max_steps=1, max_grad_norm=1.0).train()


def test_lightning_still_clips_beside_a_rule():
    group = {"own": {"select": "all", "grad_clip": {"norm": 0.5}}}
    module = Single(config("constant", group=group), rows=2)
    with one_warning("group.own.grad_clip will see.*set grad_clip.value=0.25 "):
        fit(module, max_epochs=1, gradient_clip_val=0.25, gradient_clip_algorithm="value")
    assert module.net.value == pytest.approx(-2 * 0.25 * LR)

    class Clips(Manual):
        def on_before_optimizer_step(self, optimizer):
            self.clip_gradients(optimizer, 0.1 * (1 + self.global_step))

    with one_warning("set grad_clip.norm=0.1 "):
        fit(module := Clips(config("constant", group=group), rows=2), max_epochs=1)
    assert module.net.value == pytest.approx(-0.3 * LR, rel=1e-4)


def test_deepspeeds_own_limit_gets_the_warning_too():
    cfg = Recipe().cfg("+group.top.grad_clip={value:1}")
    [message] = clipped_too_soon_by_deepspeed(cfg, {})
    assert message.startswith("gradient_clipping=1 ") and "grad_clip.norm" not in message
    assert not list(clipped_too_soon_by_deepspeed(cfg, {"gradient_clipping": 0}))


# Schedules


@pytest.mark.parametrize(
    "schedule",
    [
        {"kind": "cosine", "warmup": 100},
        {"kind": "wsd", "warmup": 100, "cooldown": 200},
        {"kind": "linear", "warmup": 100, "every": 1},
    ],
)
def test_fast_dev_run_takes_the_first_steps_of_a_long_schedule(schedule):
    fit(module := Single(config(schedule)), max_epochs=100, fast_dev_run=3)
    assert module.lrs == pytest.approx([0, LR / 100, LR / 50])


def test_epochs_that_end_early_get_a_warning_if_the_schedule_needs_its_length():
    def ending(flag):
        def end(state, control, **_):
            setattr(control, flag, state.global_step % 2 == 0)

        return {"on_step_end": end}

    with one_warning("laid out for 8 steps, but the epochs ended after 4"):
        hugging_face(config(), hooks=ending("should_epoch_stop")).train()
    hugging_face(config("constant"), hooks=ending("should_epoch_stop")).train()
    hugging_face(config(), hooks=ending("should_training_stop")).train()


def test_the_advice_for_epochs_of_a_stream_can_be_followed():
    trainer = hugging_face(config({"kind": "linear", "warmup": "1 epoch"}), toy.Stream())
    with pytest.raises(ConfigError, match="the training data has no length, so write this in"):
        trainer.train()


# Which weights


def test_what_a_module_adds_to_a_checkpoint_is_what_was_scored():
    class Exports(Single):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"], checkpoint["net"] = self.state_dict(), self.net.state_dict()
            torch.save(self.net.state_dict(), "net.pt")

    fit(module := Exports(AVERAGED, rows=4), SaveAfter(4), max_epochs=1)
    saved = torch.load("saved.ckpt")
    found = (
        saved["state_dict"]["net.weight"],
        saved["net"]["weight"],
        torch.load("net.pt")["weight"],
    )
    assert [each.item() for each in found] == pytest.approx([averaged([LR] * 4, 0.5)] * 3)
    assert module.net.value == pytest.approx(-4 * LR)


def test_a_module_may_save_its_optimizer_too():
    class Saves(Single):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = self.optimizers().state_dict(), self.net.value

    fit(Saves(AVERAGED, rows=4), SaveAfter(4), max_epochs=1)
    saved = torch.load("saved.ckpt")
    assert saved["own"][1] == pytest.approx(-4 * LR)
    assert saved["state_dict"]["net.weight"].item() == pytest.approx(averaged([LR] * 4, 0.5))


def test_a_callback_saves_what_was_scored_until_it_asks_for_the_optimizers_state():
    recipe, seen = Recipe(average=True), []

    def save(*_, model, optimizer, **__):
        seen.append(copy.deepcopy(model.state_dict()))
        optimizer.state_dict()
        seen.append(copy.deepcopy(model.state_dict()))

    trainer = hugging_face(recipe.cfg(), hooks={"on_save": save}, save_strategy="epoch")
    trainer.train()
    assert_close(seen[-2], by_hand(recipe).evaluated)
    assert_close(seen[-1], by_hand(recipe).weights)


def test_training_on_from_loaded_weights_starts_the_copies_again():
    cfg = config("constant", lookahead={"k": 3}, weight_average={"decay": 0.9})
    used, new = hugging_face(cfg), hugging_face(cfg)
    used.train()
    used.model.load_state_dict(new.model.state_dict())
    used.train(), new.train()
    assert_close(used.model.state_dict(), new.model.state_dict())
    assert used.evaluate()["eval_loss"] == pytest.approx(new.evaluate()["eval_loss"])


def test_a_schedule_free_optimizer_starts_again_from_loaded_weights():
    pytest.importorskip("schedulefree")
    cfg = {"optimizer": {"_target_": "schedulefree.AdamWScheduleFree", "lr": LR}}
    used, new = hugging_face(cfg), hugging_face(cfg)
    used.train()
    used.model.load_state_dict(new.model.state_dict())
    used.train(), new.train()
    assert_close(used.model.state_dict(), new.model.state_dict())


def test_weights_that_are_loaded_after_an_interruption_are_scored():
    def interrupt(step):
        if step == 6:
            raise InterruptedError

    stop = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda trainer, *_: interrupt(trainer.global_step)
    )
    with pytest.raises(InterruptedError):
        fit(module := Single(AVERAGED, rows=4), SaveAfter(4), stop, max_epochs=2)
    module.trainer.test(module, verbose=False)
    module.trainer.test(module, ckpt_path="saved.ckpt", verbose=False)
    assert module.scored[-2:] == [pytest.approx([averaged([LR] * n, 0.5)]) for n in (6, 4)]

    hooks = {"on_step_end": lambda state, *_, **__: interrupt(state.global_step)}
    with pytest.raises(InterruptedError):
        (trainer := hugging_face(AVERAGED, hooks=hooks)).train()
    trainer.model.load_state_dict(weights := toy.Net().state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(toy.loss_of(weights))
