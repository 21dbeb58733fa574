"""Optimizer state of format 1.1 loads in each of its forms."""

import pytest
import torch

from tests.released.checks import OPTIONS, assert_same_end, load_distributed, unpack
from tests.released.optimizer_runs import STATES, STEPS, start, train

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("1.1_states", tmp_path_factory.mktemp("states"))


@pytest.mark.parametrize("form", ["torch", *OPTIONS])
@pytest.mark.parametrize("name", STATES)
def test_stored_state_trains_on_to_the_same_end(stored, name, form):
    run, folder = STATES[name], stored / name
    model, optimizer, scheduler = start(run, seed=1)
    saved = torch.load(folder / "torch.pt")
    if form == "torch":
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    else:
        load_distributed(model, optimizer, folder, form)
    scheduler.load_state_dict(saved["scheduler"])
    train(run, model, optimizer, scheduler, range(run.stop, STEPS))
    assert_same_end(run, model, optimizer, torch.load(folder / "end.pt"))
