"""Averaged statistics, clipping by rule and skipping, under the adapters and the engines."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from hydra_optim.integrations.transformers import Trainer
from tests.integrations import normed, toy
from tests.integrations.toy import SAVED_STEP, assert_close
from tests.integrations.toy_trainers import Module, Resumable, arguments, lightning_trainer, loader
from tests.training.helpers import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")]


def lightning(folder, resume):
    module = Module(toy.compose(*normed.CLIPPED), normed.Net())
    saver = ModelCheckpoint(folder, "saved", every_n_train_steps=SAVED_STEP)
    trainer, path = lightning_trainer(max_epochs=2, callbacks=[saver]), folder / "saved.ckpt"
    trainer.fit(module, Resumable(), loader(), ckpt_path=path if resume else None)
    saved = torch.load(path)["state_dict"]
    saved = {name.removeprefix("net."): value for name, value in saved.items()}
    return module.net.state_dict(), module.scores[-1], saved


def hugging_face(folder, resume):
    args = arguments(folder, save_strategy="steps", save_steps=SAVED_STEP)
    data = {"train_dataset": toy.examples(), "eval_dataset": toy.examples()}
    trainer = Trainer(normed.Net(), args, **data, optim_cfg=toy.compose(*normed.CLIPPED))
    path = folder / f"checkpoint-{SAVED_STEP}"
    trainer.train(str(path) if resume else None)
    score = trainer.evaluate()["eval_loss"]
    return trainer.model.state_dict(), score, load_file(path / "model.safetensors")


@pytest.mark.parametrize("trainer", [lightning, hugging_face])
def test_an_adapter_scores_and_saves_the_averaged_statistics_and_resumes(trainer, tmp_path):
    (weights, score, saved), expected = trainer(tmp_path, False), normed.by_hand(clips=True)
    assert_close(weights, expected.weights)
    assert score == pytest.approx(normed.loss_of(expected.evaluated), rel=1e-5)
    assert_close(saved, normed.by_hand(clips=True, steps=SAVED_STEP).evaluated)
    torch.testing.assert_close(trainer(tmp_path, True)[:2], (weights, score), rtol=0, atol=0)


def test_each_engine_on_two_ranks_equals_one_process(tmp_path):
    torchrun(2, "-m", normed.__name__, str(tmp_path))
