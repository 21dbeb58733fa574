"""The toy under each adapter, with the trainers' noise switched off."""

import dataclasses

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader, SequentialSampler

from hydra_optim.integrations.lightning import OptimMixin
from tests.integrations.toy import BATCH, STEPS, Net, batch_of, examples

# So that a loop by hand sees the same batches. Version 4 has no argument for it.
transformers.Trainer._get_train_sampler = lambda trainer, data=None: SequentialSampler(
    trainer.train_dataset if data is None else data
)


class Module(OptimMixin, L.LightningModule):
    def __init__(self, cfg, net=None, **options):
        super().__init__()
        self.net, self.scores = net or Net(), []
        self.use_optim(cfg, self.net, **options)

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.net(**batch)["loss"], sync_dist=True)

    def on_validation_epoch_end(self):
        self.scores.append(self.trainer.callback_metrics["val_loss"].item())

    def test_step(self, batch):
        self.log("test_loss", self.net(**batch)["loss"])

    def predict_step(self, batch):
        return self.net(**batch)["loss"]


class Resumable:
    """A loader with state, which Lightning needs to go on in the middle of an epoch."""

    def __init__(self, batch_of=batch_of):
        self.batch_of, self.position = batch_of, 0

    def __len__(self):
        return 4

    def __iter__(self):
        for index in range(self.position % 4, 4):
            self.position += 1
            yield self.batch_of(index)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def loader(size=BATCH, data=None):
    return DataLoader(examples() if data is None else data, batch_size=size)


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": "callbacks" in options, "num_sanity_val_steps": 0}
    return L.Trainer(**{"accelerator": "cpu", "devices": 1, **quiet, **options})


def arguments(folder="run", cls=transformers.TrainingArguments, **options):
    usual = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return cls(str(folder), **usual | options)


@dataclasses.dataclass
class ScaledArguments(transformers.TrainingArguments):
    head_lr: float | None = None
    momentum: float = 0.0


class Scaled(transformers.Trainer):
    """It trains a scale of its own beside the model, and may set the head's lr apart."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(self.scale * inputs["x"], inputs["labels"])
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def create_optimizer(self):
        lr, head = self.args.learning_rate, list(self.model.head.parameters())
        rest = [p for name, p in self.model.named_parameters() if "head" not in name]
        groups = [{"params": [*rest, self.scale]}, {"params": head, "lr": self.args.head_lr or lr}]
        self.optimizer = torch.optim.SGD(groups, lr, self.args.momentum)
        return self.optimizer
