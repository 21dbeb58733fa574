"""What a release stored, or named in a preset, works in this one."""

import json
import shutil
from pathlib import Path

import hydra
import pytest
import torch

from tests.released.checks import OPTIONS, load_distributed
from tests.released.runs import RUNS, STEPS, start, train

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_1")
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), folder)
    return folder


@pytest.mark.parametrize("form", ["torch", *OPTIONS])
@pytest.mark.parametrize("name", RUNS)
def test_stored_state_trains_on_to_the_same_weights(stored, name, form):
    run, folder = RUNS[name], stored / name
    model, optimizer, scheduler = start(run, seed=1)
    saved = torch.load(folder / "torch.pt")
    if form == "torch":
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    else:
        load_distributed(model, optimizer, folder, form)
    if run.stop:
        groups = saved["optimizer"]["param_groups"]
        ids = {n: i for g in groups for n, i in zip(g["param_names"], g["params"], strict=True)}
        entry = saved["optimizer"]["state"][ids["head.weight"]]
        loaded = optimizer.state[model.head.weight]
        torch.testing.assert_close(
            dict(loaded), {key: entry[key] for key in loaded}, rtol=0, atol=0
        )
        assert "exp_avg" in loaded
    scheduler.load_state_dict(saved["scheduler"])
    train(model, optimizer, scheduler, range(run.stop, STEPS))
    # Another processor rounds otherwise. A lost moment or count moves weights by 1e-3 or more.
    tolerance = 2e-6 if run.dtype == torch.float32 else 2e-2  # bf16 now rounds stochastically
    end = torch.load(folder / "end.pt")
    torch.testing.assert_close(model.state_dict(), end, rtol=0, atol=tolerance)


def test_every_target_of_the_presets_can_be_imported(stored):
    targets = json.loads((stored / "targets.json").read_text(encoding="utf-8"))
    assert "hydra_optim.training.sweep.RecordJobs" in targets
    assert [name for name in targets if not callable(hydra.utils.get_object(name))] == []
