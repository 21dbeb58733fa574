"""The folders of runs and searches that format 1.1 left can be resumed and used."""

import csv
import json

import pytest
import torch

from hydra_optim import OptimWarning
from hydra_optim.training import load_model
from tests.released.checks import assert_same_weights, unpack
from tests.released.folder_runs import RUNS, STOP, search, sweep, train_py

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("1.1_folders", tmp_path / "stored")


def read_json(path):
    return json.loads(path.read_bytes())


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_trials(folder):
    return [read_json(path) for path in sorted(folder.glob("trials/*.json"))]


def assert_has(found, expected):
    """A later release may add keys."""
    for key, value in expected.items():
        wanted = pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value
        assert found[key] == wanted, key


@pytest.mark.slow
@pytest.mark.parametrize("command", ["resume", "the first one"])
@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_as_the_unbroken_one_did(stored, name, command):
    folder, unbroken = stored / name / "interrupted", stored / name / "finished"
    if command == "resume":
        train_py(f"resume='{folder}'")
    else:
        train_py(f"hydra.run.dir='{folder}'", *RUNS[name])
    log = (folder / "train.log").read_text(encoding="utf-8")
    assert f"Steps {STOP} to 12" in log
    assert "Changed" not in log
    assert_same_weights(torch.load(folder / "weights.pt"), torch.load(unbroken / "weights.pt"))
    result = read_json(unbroken / "result.json")
    del result["format"]
    assert_has(read_json(folder / "result.json"), result)
    rows = (read_csv(run / "metrics.csv") for run in (folder, unbroken))
    for pair in zip(*rows, strict=True):
        assert_has(*({key: float(cell) for key, cell in row.items() if cell} for row in pair))


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_its_model(stored, name):
    folder = stored / name / "finished"
    model, _, classes = load_model(folder)
    assert list(classes) == ["a", "b", "c"]
    assert_same_weights(model.state_dict(), torch.load(folder / "weights.pt"))


def test_a_search_goes_on_with_the_run_that_was_waiting(stored):
    *ended, waiting = read_trials(stored / "search")
    assert {trial["status"] for trial in ended} == {"finished", "diverged", "failed"}
    assert waiting["status"] == "waiting"
    calls = []
    with pytest.warns(OptimWarning, match="of the runs raised"):
        found = search(stored / "search", 9, calls.append)
    assert len(calls) == 3
    assert calls[0] == waiting["values"]
    assert len(found.trials) == 9
    for trial, expected in zip(found.trials, ended, strict=False):
        assert {key: getattr(trial, key) for key in expected} == expected


@pytest.mark.slow
def test_the_sweeper_goes_on_and_keeps_its_earlier_jobs(stored):
    folder = stored / "sweep"
    trials, logs = read_trials(folder), {p: p.read_bytes() for p in folder.glob("*/train.log")}
    assert len(trials) == len(logs) == 2
    sweep(folder, budget=3)
    assert {path: path.read_bytes() for path in logs} == logs
    *earlier, new = read_trials(folder)
    assert (earlier, new["status"]) == (trials, "finished")
    assert len(read_csv(folder / "summary.csv")) == 3
