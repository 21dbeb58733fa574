"""`lr_transfer` through both adapters."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from hydra_optim import ConfigError, OptimWarning
from hydra_optim.integrations.transformers import Trainer
from tests.integrations import toy
from tests.integrations.lightning_toys import LR, Manual, SaveAfter, Single, config, fit, linear
from tests.integrations.toy_trainers import Module, arguments, lightning_trainer, loader
from tests.training.helpers import torchrun

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

FROM_2 = {"base_batch_size": 2}
SIZED = config(lr_transfer=FROM_2)
ASKS = "Set lr_transfer.batch_size"


def hugging_face(cfg, model=None, data=None, **options):
    args = arguments(logging_steps=1, **options)
    trainer = Trainer(model or toy.Net(), args, train_dataset=toy.examples(), optim_cfg=cfg)
    if data is not None:
        trainer.get_train_dataloader = lambda: data
    return trainer


def lrs_of(trainer):
    return [each["learning_rate"] for each in trainer.state.log_history if "learning_rate" in each]


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_a_step_has_the_loaders_batch_times_the_accumulation(wrap):
    cfg = wrap(SIZED)
    fit(module := Single(cfg, rows=24, batch_size=3), max_epochs=1, accumulate_grad_batches=2)
    assert module.lrs == pytest.approx(linear(4, lr=3 * LR))
    (trainer := hugging_face(cfg, max_steps=4, gradient_accumulation_steps=2)).train()
    assert lrs_of(trainer) == pytest.approx(linear(4, lr=4 * LR))
    assert cfg["lr_transfer"] == {"base_batch_size": 2}


def test_the_trainers_own_loader_counts_and_not_its_arguments():
    data = DataLoader(toy.examples(), batch_sampler=BatchSampler(range(16), 8, False))
    (trainer := hugging_face(SIZED, data=data, max_steps=2)).train()
    assert lrs_of(trainer) == pytest.approx(linear(2, lr=4 * LR))


def test_a_loader_that_does_not_tell_needs_the_key():
    data = DataLoader(toy.examples(), batch_sampler=[[0], [1, 2]])
    with pytest.raises(ConfigError, match=ASKS):
        hugging_face(SIZED, data=data).train()
    for untold in (data, {"a": loader(), "b": loader()}):
        with pytest.raises(ConfigError, match=ASKS):
            lightning_trainer(max_epochs=1).fit(Module(SIZED), untold)
    with pytest.raises(ConfigError, match=ASKS):
        fit(Single(SIZED), GradientAccumulationScheduler({1: 2}), max_epochs=2)

    given = config(lr_transfer=FROM_2 | {"batch_size": 10})
    lightning_trainer(max_epochs=1).fit(module := Single(given), data)
    (trainer := hugging_face(given, data=data, max_steps=2)).train()
    assert module.lrs == lrs_of(trainer) == pytest.approx(linear(2, lr=5 * LR))


def test_the_lr_follows_the_batch_size_that_a_tuner_finds():
    module = Single(SIZED, rows=64)
    fit(module, BatchSizeFinder(steps_per_trial=1, init_val=4, max_trials=2), max_epochs=1)
    steps = -(-64 // module.batch_size)
    assert module.batch_size > 2
    assert module.lrs[-steps:] == pytest.approx(linear(steps, lr=LR * module.batch_size / 2))


def test_the_lr_and_the_average_follow_a_reloaded_loader():
    class Grows(Single):
        def on_train_epoch_end(self):
            self.batch_size = 4

    cfg = config("constant", lr_transfer=FROM_2, weight_average={"decay": 0.5})
    fit(module := Grows(cfg, 4, 2), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert module.lrs == pytest.approx([LR, LR, 2 * LR])
    assert module.scored[-1] == pytest.approx([0.25 * -1.25 * LR + 0.75 * -4 * LR])


def test_a_module_that_accumulates_by_itself_is_asked_for_the_key():
    cfg = config("constant", lr_transfer=FROM_2)
    fit(Manual(cfg, rows=4), max_epochs=1)
    with pytest.warns(OptimWarning, match=f"2 steps in 4 batches. {ASKS}") as caught:
        fit(Manual(cfg, every=2, rows=4), max_epochs=2)
    assert sum(each.category is OptimWarning for each in caught) == 1


class Wide(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(3, width, bias=False), nn.Linear(width, 1, bias=False)

    def forward(self, x, labels):
        return {"loss": (self.head(self.stem(x).tanh()) - labels).square().mean()}


def wide_by_hand():
    """Four times the width, and four times the batch."""
    model = Wide(8)
    groups = [
        {"params": model.stem.parameters(), "lr": 2 * LR, "weight_decay": 0.2},
        {"params": model.head.parameters(), "lr": 2 * LR / 4, "weight_decay": 0.8},
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
    for step in range(8):
        optimizer.zero_grad()
        model(**toy.batch_of(step))["loss"].backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize("base", [{"_target_": f"{__name__}.Wide", "width": 2}, Wide(2)])
def test_a_base_model_serves_both_adapters_and_a_resume(base):
    cfg = config(lr_transfer={"base_model": base, "base_batch_size": 1})
    cfg["optimizer"] = {"_target_": "torch.optim.AdamW", "lr": LR, "weight_decay": 0.1}
    for resume in (False, True):
        module = Module(cfg, Wide(8))
        module.train_dataloader = loader
        fit(module, SaveAfter(4), resume=resume, max_epochs=2, limit_val_batches=0)
        toy.assert_close(module.net.state_dict(), wide_by_hand())
        trainer = hugging_face(cfg, Wide(8), save_strategy="steps", save_steps=5)
        trainer.train("run/checkpoint-5" if resume else None)
        toy.assert_close(trainer.model.state_dict(), wide_by_hand())
    trainer.model.config = None  # which the card reads
    trainer.create_model_card()
    assert "base_batch_size: 1" in Path("run/README.md").read_text()
    trainer.train()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {16}


@pytest.mark.slow
def test_a_search_tries_values_at_the_base():
    trainer = Trainer(
        args=arguments(logging_steps=1, max_steps=2),
        model_init=lambda: toy.Net(),
        train_dataset=toy.examples(),
        eval_dataset=toy.examples(),
        optim_cfg=SIZED,
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("lr", 0.03, 0.03)},
        n_trials=1,
        backend="optuna",
    )
    assert lrs_of(trainer) == pytest.approx([0.06, 0.03])


@pytest.mark.slow
def test_the_trainer_counts_all_ranks():
    torchrun(2, "-m", "tests.integrations.test_adapters_transfer")


class InOrder(Module):
    def train_dataloader(self):
        sampler = DistributedSampler(toy.examples(), shuffle=False)
        return DataLoader(toy.examples(), 2, sampler=sampler)


@pytest.mark.slow
def test_lightning_under_ddp_spawn(monkeypatch):
    """Two ranks with two examples each are at the base, so the plain recipe is the answer."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    recipe = toy.Recipe(clip=True, lookahead=True, average=True)
    cfg, expected = recipe.cfg("+lr_transfer.base_batch_size=4"), toy.by_hand(recipe)
    for path in (None, "saved/step=4.ckpt"):
        saver = L.pytorch.callbacks.ModelCheckpoint(
            "saved", "{step}", save_top_k=-1, enable_version_counter=False
        )
        trainer = lightning_trainer(
            strategy="ddp_spawn", devices=2, max_epochs=2, callbacks=[saver]
        )
        trainer.fit(module := InOrder(cfg), val_dataloaders=loader(), ckpt_path=path)
        toy.assert_close(module.net.state_dict(), expected.weights)
        score = trainer.callback_metrics["val_loss"].item()
        assert score == pytest.approx(toy.loss_of(expected.evaluated), rel=1e-4)


if __name__ == "__main__":
    for split, ratio in ((False, 4), (True, 2)):
        for data in (toy.examples(), toy.Stream()):
            options = {"accelerator_config": {"split_batches": split}, "ddp_backend": "gloo"}
            ranked = hugging_face(SIZED, max_steps=2, **options)
            ranked.train_dataset = data
            ranked.train()
            assert lrs_of(ranked) == pytest.approx(linear(2, lr=ratio * LR))
