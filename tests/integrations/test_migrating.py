"""A run that began without us goes on as docs/migrating.md says."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hydra_optim
from hydra_optim.integrations.lightning import OptimMixin
from tests.integrations.toy_trainers import lightning_trainer
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def test_the_pages_project_goes_on_as_its_old_optimizer_would():
    project, *steps = [code for kind, code in blocks("docs/migrating.md") if kind == "python"][:5]
    assert "adopt(" in steps[-1]
    exec(project, names := {})
    torch.manual_seed(0)
    names["train"](names["old"], names["old_scheduler"], steps=2)
    expected = nn.utils.parameters_to_vector(names["model"].parameters())
    torch.manual_seed(0)
    exec("".join(steps), names)
    found = nn.utils.parameters_to_vector(names["model"].parameters())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(2, 2)

    def train_dataloader(self):
        return DataLoader(torch.eye(2).repeat(2, 1))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.net.parameters(), lr=0.1, weight_decay=0)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Moved(OptimMixin, Plain):
    def __init__(self, cfg):
        super().__init__()
        self.use_optim(cfg, self.net)


def test_a_converted_lightning_checkpoint_goes_on_in_other_groups():
    lightning_trainer(max_epochs=2).fit(unbroken := Plain())
    (first := lightning_trainer(max_epochs=1)).fit(Plain())
    first.save_checkpoint("old.ckpt")

    cfg = {
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.1, "weight_decay": 0},
        # A limit that is never reached, so that the bias only gets a group of its own.
        "group": {"bias": {"select": {"name": "bias"}, "grad_clip": {"value": 100}}},
        "schedule": {"kind": "cosine"},
    }
    checkpoint, module = torch.load("old.ckpt"), Plain()
    [old], _ = module.configure_optimizers()
    old.load_state_dict(checkpoint["optimizer_states"][0])
    optimizer = hydra_optim.build_optimizer(module.net, cfg)
    scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps=8)
    hydra_optim.adopt(optimizer, old)
    scheduler.load_state_dict(checkpoint["lr_schedulers"][0])
    checkpoint["optimizer_states"][0] = optimizer.state_dict()
    checkpoint["lr_schedulers"][0] = scheduler.state_dict()
    torch.save(checkpoint, "new.ckpt")

    lightning_trainer(max_epochs=2).fit(moved := Moved(cfg), ckpt_path="new.ckpt")
    assert len(optimizer.param_groups) == 2
    torch.testing.assert_close(moved.state_dict(), unbroken.state_dict())
