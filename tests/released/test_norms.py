"""A checkpoint of format 1.1 has no averaged statistics, which then start from the model's.

That release evaluated with the live statistics. This is a corrected result, and all else is equal.
"""

import copy

import pytest
import torch

import hydra_optim
from tests.released.checks import OPTIONS, assert_same_weights, load_distributed, unpack
from tests.released.normed_runs import DECAY, STEPS, STOP, start, step

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("1.1_norms", tmp_path_factory.mktemp("norms"))


def evaluated(model, optimizer):
    with hydra_optim.eval_weights(optimizer):
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("form", ["model first", "optimizer first", *OPTIONS])
def test_the_statistics_start_from_the_models(stored, form, has_trained):
    model, optimizer = start(seed=1)
    for number in range(2 * has_trained):
        step(model, optimizer, number)
    saved, parts = torch.load(stored / "torch.pt"), {"model": model, "optimizer": optimizer}
    if form in OPTIONS:
        load_distributed(model, optimizer, stored, form)
    else:
        for key in sorted(parts, reverse=form == "optimizer first"):
            parts[key].load_state_dict(saved[key])
    names = ("1.running_mean", "1.running_var")
    assert all(torch.equal(evaluated(model, optimizer)[n], saved["model"][n]) for n in names)

    averages = {}
    for number in range(STOP, STEPS):
        step(model, optimizer, number)
        live = {name: model.get_buffer(name).clone() for name in names}
        averages = {n: DECAY * averages.get(n, now) + (1 - DECAY) * now for n, now in live.items()}
    then = torch.load(stored / "evaluated.pt")
    assert_same_weights(live, {name: then[name] for name in names})
    assert_same_weights(evaluated(model, optimizer), then | averages)
