"""Both adapters plan by an example, which they run once."""

import copy

import pytest
import torch
import transformers
from lightning.pytorch import LightningModule, Trainer
from torch import nn

import hydra_optim
from hydra_optim.integrations import lightning
from hydra_optim.integrations import transformers as hugging_face

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")]

X = torch.ones(2, 4)
HEADS = {"side.weight", "side.bias", "head.weight", "head.bias"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.side, self.head = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 2)
        self.heads = [self.side, self.head]

    def forward(self, x):
        features = self.body(x)
        return {"loss": sum(map(lambda end: end(features).sum(), self.heads))}  # noqa: C417


def changed(net, before):
    return {n for n, weight in net.named_parameters() if not weight.equal(before.get_parameter(n))}


def test_lightning():
    net, runs, cfg = Net(), [], hydra_optim.compose("group=linear_probe")
    before = copy.deepcopy(net)

    class Module(lightning.OptimMixin, LightningModule):
        def training_step(self, batch, index):
            if index == 0:
                self.use_optim(hydra_optim.compose("group=linear_probe", "optimizer.lr=0.1"), net)
            return self.net(batch)

    module = Module()
    module.net = net
    module.use_optim(cfg, net, example=lambda: runs.append(net(X)))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module, torch.utils.data.DataLoader(X))
    assert (changed(net, before), len(runs)) == (HEADS, 1)


def test_the_hugging_face_trainer(tmp_path):
    net, runs = Net(), []
    before = copy.deepcopy(net)
    hugging_face.Trainer(
        net,
        transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no"),
        train_dataset=[{"x": row} for row in X],
        optim_cfg=hydra_optim.compose("group=linear_probe"),
        example=lambda: runs.append(net(X)),
    ).train()
    assert (changed(net, before), len(runs)) == (HEADS, 1)
