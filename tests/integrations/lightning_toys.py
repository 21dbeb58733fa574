"""Modules whose gradients are all 1, so that under SGD a weight is minus the sum of its lrs."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from hydra_optim.integrations.lightning import OptimMixin
from tests.integrations.toy_trainers import lightning_trainer

LR = 0.01


def config(schedule="linear", lr=LR, **more):
    schedule = {"kind": schedule} if isinstance(schedule, str) else schedule
    return {"optimizer": {"_target_": "torch.optim.SGD", "lr": lr}, "schedule": schedule, **more}


def linear(steps, total=None, lr=LR, start=0):
    return [lr * (1 - step / (total or steps)) for step in range(start, steps)]


def averaged(lrs, decay):
    weight = average = 0.0
    for lr in lrs:
        weight -= lr
        average = decay * average + (1 - decay) * weight
    return average


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self):
        return self.weight.sum()

    @property
    def value(self):
        return self.weight.item()


class Toy(OptimMixin, L.LightningModule):
    def __init__(self, rows=20, batch_size=1):
        super().__init__()
        self.rows, self.batch_size, self.scored = rows, batch_size, []

    def train_dataloader(self):
        return DataLoader(torch.ones(self.rows, 1), batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(torch.ones(1, 1))

    def validation_step(self, batch):
        self.scored.append([weight.item() for weight in self.parameters()])
        self.log("rising", float(self.current_epoch))
        self.log("falling", -float(self.current_epoch))

    test_dataloader, test_step = val_dataloader, validation_step


class Single(Toy):
    def __init__(self, cfg, rows=20, batch_size=1, **options):
        super().__init__(rows, batch_size)
        self.net, self.lrs = Scalar(), []
        self.use_optim(cfg, self.net, **options)

    def training_step(self, batch):
        return self.net()

    def on_before_optimizer_step(self, optimizer):
        self.lrs.append(optimizer.param_groups[0]["lr"])


class Manual(Single):
    """Steps at every n-th batch."""

    def __init__(self, cfg, every=1, **options):
        super().__init__(cfg, **options)
        self.automatic_optimization, self.every = False, every

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.net())
        if (batch_idx + 1) % self.every == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Gan(Toy):
    """The critic steps first, `turns` times a batch. With no config it has torch's optimizer."""

    def __init__(self, cfg, critic_cfg=None, turns=1, rows=20, batch_size=1, **critic_options):
        super().__init__(rows, batch_size)
        self.automatic_optimization, self.turns = False, turns
        self.generator, self.critic = Scalar(), Scalar()
        self.lrs = {"generator": [], "critic": []}
        self.use_optim(cfg, self.generator)
        self.has_own = critic_cfg is None
        if not self.has_own:
            self.use_optim(critic_cfg, self.critic, **critic_options)

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        own = [torch.optim.SGD(self.critic.parameters(), LR)] * self.has_own
        return optimizers + own, schedulers

    def training_step(self, batch):
        generators, critics = self.optimizers()
        for _ in range(self.turns):
            self.turn("critic", critics)
        self.turn("generator", generators)

    def turn(self, name, optimizer):
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(self.generator() + self.critic())
        self.lrs[name].append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        self.untoggle_optimizer(optimizer)


class SaveAfter(L.Callback):
    """Writes saved.ckpt after so many batches, from the hook that is named."""

    def __init__(self, batches, hook="on_train_epoch_end"):
        def save(trainer, *_):
            if trainer.fit_loop.total_batch_idx + 1 == batches:
                trainer.save_checkpoint("saved.ckpt")

        setattr(self, hook, save)


def fit(module, *callbacks, resume=False, **options):
    trainer = lightning_trainer(callbacks=list(callbacks), enable_checkpointing=False, **options)
    trainer.fit(module, ckpt_path="saved.ckpt" if resume else None)
    return trainer
