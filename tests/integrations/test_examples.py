"""docs/other-trainers.md, run as it is written."""

import runpy
import shlex
import sys

import pytest
import torch

from tests.integrations.examples import blocks, run, shared_setup

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


@torch.no_grad()
def loss(model, dataset):
    rows = torch.stack([example["input_ids"] for example in dataset]).to(model.device)
    return model(input_ids=rows, labels=rows).loss.item()


@pytest.mark.parametrize(
    "heading", ["Your own loop", "Lightning", "Hugging Face Trainer", "accelerate"]
)
def test_the_example_trains(heading):
    names = shared_setup()
    model, dataset = names["model"], names["dataset"]
    before = loss(model, dataset)
    for block in blocks(heading):
        run(block, names)
    assert loss(model, dataset) < before - 0.02


@pytest.mark.parametrize(
    ("heading", "node"), [("Your own Hydra app", "cfg"), ("Under a key", "cfg.training")]
)
def test_another_hydra_app_gets_the_presets(heading, node, tmp_path, monkeypatch, capsys):
    [app], [config] = blocks("Your own Hydra app"), blocks(heading, "yaml")
    (tmp_path / "app.py").write_text(app.replace("(model, cfg)", f"(model, {node})"))
    (tmp_path / "config.yaml").write_text(config)
    [command] = blocks(heading, "sh")
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", shlex.split(command.replace("\\\n", ""))[1:] + quiet)
    runpy.run_path(str(tmp_path / "app.py"), run_name="__main__")
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "['bias'] 0.5 0.0",
        "['weight'] 0.5 0.1",
    ]
