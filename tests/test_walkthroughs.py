"""The pages that walk through a job, typed into a shell as a reader would."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT
from tests.test_docs import blocks
from tests.training.tasks import require_hub, save_noisy_classes

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def shell(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def test_the_tutorial():
    shutil.copy(ROOT / "train.py", ".")
    page = blocks("docs/tutorial.md")
    typed = {"sh": "{}", "python": "python <<'END'\n{}END\n"}
    printed = shell("".join(typed[kind].format(code) for kind, code in page if kind in typed))
    assert all(code in printed for kind, code in page if kind == "text")
    assert 0.45 < result("outputs/first")["val_accuracy"] < 0.75
    assert result("outputs/tuned")["val_accuracy"] > 0.96
    assert Path("outputs/search/lr_ratios.png").exists()


@pytest.mark.hub
def test_fine_tuning_through_a_kill():
    require_hub("timm/resnet18.a1_in1k")
    experiment, start, go_on, plain, towers = (code for _, code in blocks("docs/fine-tuning.md"))
    save_noisy_classes(Path("photos"), count=30)
    save_noisy_classes(Path("test"), count=5, seed=1)
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(experiment)

    with subprocess.Popen(start.split()) as run:
        while run.poll() is None and not list(Path("run").glob("checkpoints/step-*.pt")):
            time.sleep(0.05)
        run.kill()
    assert not Path("run/result.json").exists()
    shell(go_on)
    assert result("run")["stopped_early"]

    exec(plain, names := {})
    with Path("scored/predictions.csv").open(newline="") as file:
        ours = {Path(row["example"]).resolve(): row["predicted"] for row in csv.DictReader(file)}
    assert {path.resolve(): name for path, name in names["predicted"].items()} == ours
    assert len(set(ours.values())) > 1

    shell("hydra-optim hydra.run.dir=towers trainer.max_steps=1")
    exec(towers, names)
    assert names["logits"].shape == (1, 2)


def test_pretraining_a_language_model():
    (_, config), (_, app), *commands = blocks("docs/language-models.md")
    Path("config.yaml").write_text(config)
    Path("pretrain.py").write_text(app)
    printed = shell("".join(code for _, code in commands))
    *small, large, branch = map(float, re.findall(r"validation loss: (\S+)", printed))
    assert len(small) == 12
    assert large < branch < min(small) < small[0]
    assert "muon+fan_in_x4" in printed and "batch ×2" in printed

    def shares_of_the_peak(folder, step):
        state = torch.load(f"{folder}/checkpoint-{step}/optimizer.pt", weights_only=True)
        return [group["lr"] / group["initial_lr"] for group in state["param_groups"]]

    assert set(shares_of_the_peak("large", 80)) == {1} and set(
        shares_of_the_peak("branch", 100)
    ) == {0}
