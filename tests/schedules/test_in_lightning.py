"""What Lightning does to a scheduler that it is given without our adapter."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from hydra_optim import build_optimizer, build_scheduler
from tests.helpers import SGD
from tests.schedules.helpers import one_warning

pytestmark = pytest.mark.filterwarnings("ignore", "error::hydra_optim.OptimWarning")

DATA = DataLoader(torch.ones(6, 2))
PLATEAU = {"kind": "plateau", "patience": 0, "gamma": 0.5}


class Module(L.LightningModule):
    def __init__(self, schedule, **wiring):
        super().__init__()
        self.net, self.lr = torch.nn.Linear(2, 1), 0.1
        self.cfg, self.wiring = {"optimizer": SGD, "schedule": schedule}, wiring

    def training_step(self, batch):
        self.log("metric", float(self.current_epoch))
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = build_optimizer(self.net, self.cfg)
        scheduler = build_scheduler(optimizer, self.cfg, 30)
        return [optimizer], [{"scheduler": scheduler, **self.wiring}]


@pytest.fixture
def trainer(tmp_path):
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
    return lambda **more: L.Trainer(
        accelerator="cpu", max_epochs=5, default_root_dir=tmp_path, **quiet, **more
    )


@pytest.mark.parametrize(
    ("warmup", "wiring"),
    [
        (0, {"interval": "step", "monitor": "metric"}),
        (0, {"monitor": "metric"}),
        (2, {"monitor": "metric", "reduce_on_plateau": True}),
        (2, {"monitor": "metric", "reduce_on_plateau": True, "interval": "step"}),
    ],
)
def test_a_plateau_that_cannot_work_names_the_adapters(trainer, warmup, wiring):
    with one_warning("hydra_optim.integrations"):
        trainer().fit(Module(PLATEAU | {"warmup": warmup}, **wiring), DATA)


def test_a_plateau_that_needs_only_metrics_falls_in_silence(trainer):
    (fitted := trainer()).fit(Module(PLATEAU, monitor="metric", reduce_on_plateau=True), DATA)
    assert fitted.optimizers[0].param_groups[0]["lr"] == 0.1 / 16


def test_swa_takes_over_in_silence(trainer):
    swa = StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
    (fitted := trainer(callbacks=[swa])).fit(Module({"kind": "cosine"}, interval="step"), DATA)
    assert fitted.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)


def test_the_lr_finder_borrows_the_optimizer_in_silence(trainer):
    module = Module({"kind": "cosine", "warmup": 3}, interval="step")
    found = Tuner(trainer()).lr_find(module, DATA, max_lr=0.01, num_training=25, update_attr=False)
    assert found.results["lr"][-1] == pytest.approx(0.01, rel=0.5)
