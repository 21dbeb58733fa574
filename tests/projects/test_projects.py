"""Public projects' set-ups, written as configs, against numbers recorded from their own code.

Each file in `recorded/` names its source. Its runs differ in length and warm-up. Parameters are
numbered in the tiny model's order, and a value that never moves is stored once.
"""

import json
from pathlib import Path

import pytest

from hydra_optim import eval_weights
from tests.projects.replay import CONFIGS, Replay
from tests.projects.tiny import Tiny, numbers_of

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

RECORDED = {
    path.stem: json.loads((Path(__file__).parent / "recorded" / f"{path.stem}.json").read_text())
    for path in sorted(CONFIGS.glob("*.yaml"))
}
RUNS = [(name, index) for name, record in RECORDED.items() for index in range(len(record["runs"]))]


def assert_same_end(model, optimizer, run, share, floor):
    """The allowed difference is a share of how far the weights went, since some lrs are tiny."""
    pairs = zip(model.parameters(), Tiny().parameters(), strict=True)
    allowed = floor + share * max((now - first).abs().max().item() for now, first in pairs)
    assert numbers_of(model) == pytest.approx(run["weights"], rel=0, abs=allowed)
    if "average" in run:
        with eval_weights(optimizer):
            assert numbers_of(model) == pytest.approx(run["average"], rel=0, abs=allowed)


@pytest.mark.parametrize(("project", "index"), RUNS)
def test_a_config_does_what_the_projects_own_code_did(project, index):
    record, model = RECORDED[project], Tiny()
    run = record["runs"][index]
    replay = Replay(project, run, model)
    optimizer = replay.train()

    names = [name for name, _ in model.named_parameters()]
    for key in ("lr", "weight_decay", "momentum"):
        for group in run[key]:
            for name in (names[number] for number in group["parameters"]):
                ours, theirs = replay.values[name][key], group["values"]
                theirs = theirs if isinstance(theirs, list) else [theirs] * len(ours)
                allowed = record.get("tolerance", 1e-11) * max(theirs)
                assert ours == pytest.approx(theirs, rel=0, abs=allowed), (key, name)
    if "weights" in run:
        assert_same_end(model, optimizer, run, share=2e-6, floor=0)


@pytest.mark.parametrize("project", ["ultralytics", "mmdetection3d", "torchvision", "dinov2"])
def test_the_kernels_for_fp32_end_there_too(project):
    run, model = RECORDED[project]["runs"][1], Tiny().float()
    assert_same_end(model, Replay(project, run, model).train(), run, share=1e-3, floor=1e-6)


@pytest.mark.parametrize(
    ("project", "length", "overrides", "key", "figures"),
    [
        ("ultralytics", 50, {}, "momentum", {0: 0.8, 7: 0.8639, 15: 0.937}),
        ("ultralytics", 50, {}, "lr", {7: 0.0042047, 15: 0.00703, 19: 0.00703, 49: 0.00109}),
        ("fastai", 40, {"optimizer.lr": 1}, "lr", {0: 0.04, 5: 0.52, 10: 1}),
        ("fastai", 40, {}, "momentum", {0: 0.95, 5: 0.9, 10: 0.85}),
        ("lerobot", 30_000, {"optimizer.lr": 1e-4}, "lr", {1000: 0.9973294e-4, 15_000: 0.5125e-4}),
        ("nanochat", 2000, {}, "momentum", {0: 0.85, 200: 0.91, 400: 0.97}),
    ],
)
def test_known_figures(project, length, overrides, key, figures):
    run = {"steps": length, "steps_per_epoch": 5, "at": list(figures), "overrides": overrides}
    replay = Replay(project, run, Tiny())
    replay.train()
    ours = replay.values["backbone.blocks.0.fc.weight"][key]
    assert ours == pytest.approx(list(figures.values()), rel=4e-5)
