"""Experiment files, and a user's modules beside them."""

import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from hydra_optim.training import load_model
from hydra_optim.training.app import main
from hydra_optim.training.runs.results import read_result
from tests.training.helpers import refusal

EXPERIMENT = """\
# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
base: 0.02
optimizer: {lr: "${base}"}
model: {_target_: my_models.linear}
data: {_target_: tests.training.toys.blobs}
trainer: {max_steps: 2, device: cpu}
"""
MODULE = """\
import torch

def linear(num_classes):
    return torch.nn.Linear(5, num_classes)
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, no_curves):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_models", None)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("experiment", "module", "arguments"),
    [
        ("experiment/mine.yaml", ".", "experiment=mine"),
        ("conf/experiment/mine.yaml", ".", "+experiment=mine"),
        ("far/experiment/mine.yaml", "far", "--config-dir far +experiment=mine"),
        ("far/experiment/mine.yaml", "far/experiment", "-cd far experiment=mine"),
        ("far/mine.yaml", "far", "--config-dir far --config-name mine"),
    ],
)
def test_a_run_finds_its_files_again_from_elsewhere(monkeypatch, experiment, module, arguments):
    is_primary = "--config-name" in arguments
    text = EXPERIMENT.replace("defaults:\n", "defaults:\n  - config\n  - _self_\n")
    write(experiment, text if is_primary else EXPERIMENT)
    write(f"{module}/my_models.py", MODULE)
    main([*arguments.split(), "hydra.run.dir=run"])
    run = Path("run").resolve()
    assert OmegaConf.load(run / "run.yaml").config.optimizer.lr == 0.02

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    del sys.modules["my_models"]
    main([f"resume={run}", "trainer.max_steps=3"])
    assert read_result(run)["steps"] == 3
    del sys.modules["my_models"]
    assert load_model(run).model.out_features == 3

    (run / "result.json").unlink()
    (run.parent / experiment).unlink()
    main([f"resume={run}"])
    assert read_result(run)["steps"] == 3


def test_an_experiment_without_its_header_is_explained(capsys):
    write("experiment/a.yaml", EXPERIMENT.partition("\n")[2])
    write("experiment/b.yaml", "seed: 3")
    for name in "ab":
        assert "@package _global_" in refusal(capsys, f"experiment={name}")


def test_a_dry_run_builds_in_memory_what_the_meta_device_cannot_hold(capsys):
    write("my_models.py", MODULE.replace("(5,", "(torch.tensor(5).item(),"))
    main(["model=custom", "model._target_=my_models.linear", "explain=weight"])
    assert "built in memory" in capsys.readouterr().out


@pytest.mark.slow
def test_a_dry_run_takes_a_target_that_calls_from_pretrained(capsys):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("saved")
    target = "model._target_=transformers.AutoModelForImageClassification.from_pretrained"
    main(["model=custom", target, "+model.pretrained_model_name_or_path=saved", "dry_run=true"])
    assert "AdamW: trains" in capsys.readouterr().out
