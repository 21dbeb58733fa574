"""A matrix that timm's Muon stepped with its own AdamW takes its state to the main optimizer."""

import warnings

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from tests.released.checks import OPTIONS, load_distributed, unpack
from tests.released.models import backward
from tests.released.muon_runs import RUNS, STEPS, STOP, start, train

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is disabled")

AS_BEFORE = "+group.muon.options.use_fallback=false"
MOVED = "Moved from Muon's own AdamW to the main optimizer, with their state: thin.weight."
ADVICE = "To leave them where they were, give Muon's rule options: {use_fallback: false}."
NEEDS_OLD_GROUPS = [
    ("joins_a_group", "full"),
    ("joins_a_group", "flattened"),
    ("needs_a_group", "full"),
    ("needs_a_group", "sharded"),
    ("needs_a_group", "flattened"),
]
"""torch reads these into a template of our groups, and stops at a key that one side lacks."""


@pytest.fixture(scope="module", params=["1", "1.1"])
def stored(request, tmp_path_factory):
    return unpack(f"{request.param}_muon", tmp_path_factory.mktemp("muon"))


def resume(folder, form, model, optimizer, scheduler):
    saved = torch.load(folder / "torch.pt")
    if form == "torch":
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    else:
        load_distributed(model, optimizer, folder, form)
    scheduler.load_state_dict(saved["scheduler"])
    return saved


@pytest.mark.parametrize(
    ("name", "form"),
    [(n, f) for n in RUNS for f in ("torch", *OPTIONS) if (n, f) not in NEEDS_OLD_GROUPS],
)
def test_the_main_optimizer_goes_on_from_its_moments_and_its_step(stored, name, form):
    model, optimizer, scheduler = start(name)
    with warnings.catch_warnings(record=True, action="always") as caught:
        saved = resume(stored / name, form, model, optimizer, scheduler)["optimizer"]
    said = [str(each.message) for each in caught if "optimizer" in str(each.message)]
    assert said in ([], [f"The optimizer state comes from another plan. {MOVED} {ADVICE}"])
    assert said or form != "torch"

    muon = saved["param_groups"][-1]
    entry = saved["state"][muon["params"][muon["param_names"].index("thin.weight")]]
    assert (entry.pop("use_muon"), entry["step"]) == (False, STOP)
    assert "use_muon" not in optimizer.state[model.thin.weight]
    twin = model.thin.weight.detach().clone()
    by_hand = torch.optim.AdamW([twin], lr=muon["lr"], weight_decay=muon["weight_decay"])
    by_hand.state[twin] = entry
    backward(model, STOP)
    twin.grad = model.thin.weight.grad.clone()
    optimizer.step()
    by_hand.step()
    torch.testing.assert_close(model.thin.weight, twin, rtol=0, atol=1e-6)
    optimizer.zero_grad()
    scheduler.step()
    train(model, optimizer, scheduler, range(STOP + 1, STEPS))
    end = torch.load(stored / name / "end.pt")
    for key in end.keys() - {"thin.weight"}:
        torch.testing.assert_close(model.state_dict()[key], end[key], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "form"), NEEDS_OLD_GROUPS)
def test_other_forms_fail_aloud_and_go_on_as_before_under_use_fallback_false(stored, name, form):
    with pytest.raises((CheckpointException, KeyError), match=r"Missing key|state.thin.weight"):
        resume(stored / name, form, *start(name))
    model, *others = start(name, AS_BEFORE)
    resume(stored / name, form, model, *others)
    train(model, *others, range(STOP, STEPS))
    end = torch.load(stored / name / "end.pt")
    torch.testing.assert_close(model.state_dict(), end, rtol=0, atol=1e-3)
