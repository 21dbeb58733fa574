"""Optimizer state of format 1.1 loads in each of its forms."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

from tests.released.checks import assert_same_end, needs_torch, unpack
from tests.released.optimizer_runs import STATES, STEPS, start, train
from tests.released.runs import distributed_state

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is disabled")

OPTIONS = {
    "full": {"full_state_dict": True},
    "sharded": {},
    "flattened": {"flatten_optimizer_state_dict": True},
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("1.1_states", tmp_path_factory.mktemp("states"))


def load_distributed(model, optimizer, folder, form):
    needs_torch("2.11", "older loaders stop at the newer keys")
    if form == "full":
        state = torch.load(folder / "full.pt")
    else:
        state = distributed_state(model, optimizer, **OPTIONS[form])
        dcp.load(state, checkpoint_id=folder / form)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**OPTIONS[form]),
    )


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
