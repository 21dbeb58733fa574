"""The adapters' checkpoints of format 1.1 resume."""

import os

import pytest
import torch

pytest.importorskip("lightning")
pytest.importorskip("transformers")

from accelerate.state import AcceleratorState, GradientState

from tests.released.adapter_runs import CONFIGS, STOP, Module, fit, hugging_face_trainer
from tests.released.checks import assert_same_weights, unpack
from tests.released.optimizer_runs import weights_of

pytestmark = pytest.mark.filterwarnings(
    "error",
    # These are about the machine, or about Lightning's own use of torch.
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
    "ignore:.*LeafSpec",
)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """These trainers write to the working folder, and keep their settings in globals."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield unpack("1.1_adapters", tmp_path / "stored")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


@pytest.mark.parametrize("name", CONFIGS)
def test_lightning_resumes_with_the_config_among_its_hyperparameters(stored, name):
    pytest.importorskip("lightning", "2.6", "older versions warn of a newer checkpoint")
    checkpoint = stored / f"lightning/{name}.ckpt"
    module = Module.load_from_checkpoint(checkpoint, weights_only=False)
    assert module.hparams.cfg.weight_average.decay == 0.8
    found = fit(module, ckpt_path=checkpoint, weights_only=False)
    assert module.batches_seen == STOP
    assert_same_weights(found, torch.load(stored / f"lightning/{name}_end.pt"))


@pytest.mark.slow
def test_the_hugging_face_trainer_resumes(stored, tmp_path):
    pytest.importorskip("numpy", "2", "the stored generators name the modules of NumPy 2")
    trainer = hugging_face_trainer(tmp_path / "resumed")
    trainer.train(resume_from_checkpoint=str(stored / f"transformers/checkpoint-{STOP}"))
    assert trainer.model.batches_seen == STOP
    end = torch.load(stored / "transformers/end.pt")
    assert_same_weights(weights_of(trainer.model), end["evaluation"])
    saved = torch.load(tmp_path / f"resumed/checkpoint-{2 * STOP}/training_weights.pt")
    assert_same_weights(saved["weights"], end["weights"])
