"""Runs of the adapters whose checkpoints `record.py` stores. Never edit a recorded run."""

import dataclasses
import shutil
from pathlib import Path

import lightning as L
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import hydra_optim
from hydra_optim.integrations.lightning import OptimMixin
from hydra_optim.integrations.transformers import Trainer
from tests.released.models import Net, Points
from tests.released.optimizer_runs import (
    AVERAGE,
    CLIPPED,
    COSINE,
    FROZEN,
    LOOKAHEAD,
    dataclass_config,
    weights_of,
)

STOP = 4


def composed():
    return hydra_optim.compose(
        "optimizer.lr=0.02", *COSINE, *AVERAGE, *LOOKAHEAD, *CLIPPED, *FROZEN
    )


def of_dataclasses():
    return dataclasses.replace(dataclass_config(), weight_average=hydra_optim.WeightAverage(0.8))


CONFIGS = {"composed": composed, "dataclasses": of_dataclasses}


class Module(OptimMixin, L.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters("cfg")
        self.net, self.batches_seen = Net(), 0
        self.use_optim(cfg, self.net)

    def training_step(self, batch):
        self.batches_seen += 1
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


def fit(module, *callbacks, **resume):
    """Two epochs of four steps. Returns the weights at the end."""
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(Points(24), batch_size=6), **resume)
    return weights_of(module)


class _SaveAtStop(L.Callback):
    """ModelCheckpoint would store the absolute path of its folder."""

    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, module):
        if trainer.global_step == STOP:
            trainer.save_checkpoint(self.path)


class WithLoss(Net):
    batches_seen = 0

    def forward(self, inputs, labels):
        self.batches_seen += 1
        return {"loss": nn.functional.cross_entropy(super().forward(inputs), labels)}


def hugging_face_trainer(folder):
    """Each of its eight steps takes all examples, so their order does not matter."""
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=2 * STOP,
        save_steps=STOP,
        per_device_train_batch_size=24,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    examples = [{"inputs": inputs, "labels": label} for inputs, label in Points(24)]
    return Trainer(WithLoss(), arguments, train_dataset=examples, optim_cfg=composed())


def record_adapters():
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        end = fit(Module(config()), _SaveAtStop(f"lightning/{name}.ckpt"))
        torch.save(end, f"lightning/{name}_end.pt")

    torch.manual_seed(0)
    trainer = hugging_face_trainer("transformers")
    trainer.train()
    last = Path(f"transformers/checkpoint-{2 * STOP}")
    training = torch.load(last / "training_weights.pt")["weights"]
    end = {"weights": training, "evaluation": weights_of(trainer.model)}
    torch.save(end, "transformers/end.pt")
    shutil.rmtree(last)
