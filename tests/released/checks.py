"""Opens the archives, and compares a run that went on from one with the run that wrote it."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

from tests.released.optimizer_runs import MASTERS, outcome
from tests.released.runs import distributed_state

# Another processor rounds otherwise. A lost moment, master or average moves values by 1e-4 or more.
TOLERANCE = 2e-6
_MUON_TOLERANCE = 1e-3  # it orthogonalises in bf16
_ROUNDED_OTHERWISE = 0.02  # the share of 16-bit values; a lost rounding step changes half

OPTIONS = {
    "full": {"full_state_dict": True},
    "sharded": {},
    "flattened": {"flatten_optimizer_state_dict": True},
}


def unpack(name, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"format_{name}.zip"), folder)
    return folder


def needs_torch(version, reason):
    if torch.__version__ < version:
        pytest.skip(f"torch {version} or newer is needed: {reason}")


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


def assert_same_weights(found, expected):
    """After real forward passes in fp32, whose sums differ between processors."""
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def assert_same_end(run, model, optimizer, end):
    """The training weights, the evaluation weights and the state, which has the masters."""
    found = outcome(model, optimizer)
    for part, expected in end.items():
        # A later release may keep more state, but not less.
        tensors = {name: found[part][name] for name in expected}
        assert [t.dtype for t in tensors.values()] == [t.dtype for t in expected.values()], part
        if run.dtype != torch.float32 and MASTERS[0] not in run.overrides:
            _assert_mostly_equal(tensors, expected, part)
            continue
        half = {name for name in expected if expected[name].dtype == torch.bfloat16}
        _assert_mostly_equal(tensors, {name: expected[name] for name in half}, part)
        for name in expected.keys() - half:
            by_muon = "muon" in str(run.overrides) and part != "state" and "blocks" in name
            torch.testing.assert_close(
                tensors[name],
                expected[name],
                rtol=TOLERANCE,
                atol=_MUON_TOLERANCE if by_muon else TOLERANCE,
                msg=lambda text, label=f"{part} of {name}": f"{label}: {text}",
            )


def _assert_mostly_equal(found, expected, part):
    """A difference in the last bit of fp32 can send a rare value to its other 16-bit neighbour."""
    if not expected:
        return
    ours, theirs = (
        torch.cat([tensors[name].flatten().float() for name in expected])
        for tensors in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=2**-6, atol=2**-9, msg=lambda t: f"{part}: {t}")
    differing = ~torch.isclose(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE)
    assert differing.float().mean() <= _ROUNDED_OTHERWISE, part
