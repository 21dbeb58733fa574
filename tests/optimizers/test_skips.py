"""Steps that `grad_clip` skips: which, what is said of them, and how they are counted."""

import copy
import math
import pickle
import random
import statistics
import warnings

import pytest
import torch

import hydra_optim
from hydra_optim import OptimWarning
from tests.helpers import ADAMW, SGD, model_of, through_a_file, unit_step
from tests.optimizers.saving import WAYS

pytestmark = pytest.mark.filterwarnings(
    "error::hydra_optim.OptimWarning", "ignore:torch.distributed is disabled"
)

CALM = [1.0, 1.25] * 35
NAN = math.nan


def config(optimizer=SGD, **clip):
    return {"optimizer": optimizer, "grad_clip": clip}


def built(optimizer=SGD, **clip):
    model = model_of({"w": [1]})
    return model, hydra_optim.build_optimizer(model, config(optimizer, **clip))


def run(pair, norms):
    """The indices of the steps that left the weight as it was, and the warnings."""
    (model, optimizer), skipped = pair, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OptimWarning)
        for index, norm in enumerate(norms):
            before = model.w.item()
            unit_step(model, optimizer, norm)
            optimizer.zero_grad()
            skipped += [index] * (model.w.item() == before)
    return skipped, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("clip", [{"norm": math.inf}, {"max_skips": 9}, {"skip_above_sigma": 6}])
def test_skipping_needs_no_clipping(clip):
    model, optimizer = built(**clip)
    skipped, said = run((model, optimizer), [1000.0, NAN, math.inf, 1000.0])
    assert (skipped, model.w.item(), optimizer.skipped_steps) == ([1, 2], -199, 2)
    [message] = said
    assert "not finite" in message and "step 2." in message


@pytest.mark.parametrize("others", [{}, {"norm": 0.5}, {"value": 0.5}])
def test_spikes_are_those_that_plain_statistics_find(others):
    """The level moves, so a window of another length finds other ones."""
    draw = random.Random(0).lognormvariate
    norms = [torch.tensor(draw(math.cos(step / 40) / 4, 0.5)).item() for step in range(500)]
    taken, expected = [], []
    for index, norm in enumerate(norms):
        last = taken[-128:]
        if len(last) >= 63 and norm > statistics.fmean(last) + 2 * statistics.stdev(last):
            expected.append(index)
        else:
            taken.append(norm)
    assert len(expected) > 5
    assert run(built(skip_above_sigma=2, **others), norms)[0] == expected


@pytest.mark.parametrize(("step", "is_skipped"), [(63, False), (64, True)])
def test_step_64_is_the_first_that_is_judged(step, is_skipped):
    skipped, said = run(built(skip_above_sigma=6), [*CALM[: step - 1], 50.0])
    assert bool(skipped) == is_skipped
    assert ["is 50, far above" in text and "step 64." in text for text in said] == [
        True
    ] * is_skipped


def test_equal_norms_are_no_spikes():
    assert run(built(skip_above_sigma=0.1), [0.1] * 150) == ([], [])


@pytest.mark.parametrize(("norm", "advice"), [(NAN, "lower lr"), (50.0, "skip_above_sigma")])
def test_a_run_that_only_skips_is_reported_but_not_at_every_step(norm, advice):
    skipped, said = run(built(skip_above_sigma=6), CALM + [norm] * 200)
    assert len(skipped) == 200
    first, tenth, hundredth = said
    assert "step 71." in first
    assert tenth.startswith("10 optimizer steps in a row were skipped, up to step 80.")
    assert hundredth.startswith("100 ") and advice in hundredth and "max_skips" in hundredth


def test_scattered_skips_do_not_flood():
    said = run(built(norm=1), [NAN, 1.0] * 120)[1]
    assert len(said) == 11
    assert said[-1].endswith("step 199. optimizer.skipped_steps is now 100.")


def test_max_skips_counts_only_those_in_a_row():
    model, optimizer = pair = built(max_skips=3)
    run(pair, [NAN, NAN, 1.0, NAN, NAN])
    with pytest.raises(FloatingPointError, match=r"max_skips=3: 3 .* up to step 6"):
        run(pair, [NAN])
    assert (model.w.item(), optimizer.skipped_steps) == (pytest.approx(0.9), 5)
    assert run(pair, [1.0, NAN])[0] == [1]


CLIP = {"skip_above_sigma": 6, "max_skips": 3}


def _replanned(source, _):
    hydra_optim.replan(source[1], source[0], config(ADAMW, norm=5, **CLIP))
    return source


def _adopted(source, _):
    new = hydra_optim.build_optimizer(source[0], config(ADAMW, **CLIP))
    hydra_optim.adopt(new, source[1])
    return source[0], new


def _inside_lookahead(source, _):
    model, optimizer = built(ADAMW, **CLIP)
    outer = hydra_optim.Lookahead(optimizer)
    outer.load_state_dict(through_a_file(hydra_optim.Lookahead(source[1]).state_dict()))
    return model, outer


def _loaded(way):
    def load(source, folder):
        destination = built(ADAMW, **CLIP)
        run(destination, [NAN, 900.0])
        WAYS[way](folder, source, destination)
        return destination

    return load


CHANGES = {
    "replan": _replanned,
    "adopt": _adopted,
    "lookahead": _inside_lookahead,
    "copy": lambda source, _: copy.deepcopy(source),
    "pickle": lambda source, _: pickle.loads(pickle.dumps(source)),
} | {way: _loaded(way) for way in WAYS}


@pytest.mark.parametrize("change", CHANGES)
def test_the_counts_and_the_history_go_on(change, tmp_path, mesh):
    source = built(ADAMW, **CLIP)
    run(source, [NAN, *CALM, 50.0, NAN])
    pair = CHANGES[change](source, tmp_path)
    assert pair[1].skipped_steps == 3
    with pytest.raises(FloatingPointError, match="up to step 74"):
        run(pair, [50.0])


def test_the_count_outlasts_clipping():
    model, optimizer = pair = built(norm=1)
    run(pair, [NAN, 1.0])
    hydra_optim.replan(optimizer, model, config())
    run(pair, [1.0])
    optimizer.load_state_dict(optimizer.state_dict())
    hydra_optim.replan(optimizer, model, config(norm=1))
    assert run(pair, [NAN])[1][0].endswith("step 4. optimizer.skipped_steps is now 2.")


@pytest.mark.parametrize("before", [{}, {"norm": 9}, {"skip_above_sigma": 6, "norm_type": 1}])
def test_a_history_starts_when_the_key_is_turned_on_or_its_norm_changes(before):
    source, pair = built(ADAMW, **before), built(ADAMW, skip_above_sigma=6)
    run(source, CALM)
    with pytest.warns(OptimWarning, match="Changed grad_clip") as caught:
        pair[1].load_state_dict(source[1].state_dict())
    assert len(caught) == 1
    skipped, [message] = run(pair, [50.0, NAN])
    assert skipped == [1] and "step 72." in message


@pytest.mark.parametrize(("clip", "version"), [({"norm": 1}, 1.1), ({"skip_above_sigma": 6}, 1.2)])
def test_only_a_history_needs_the_newer_format(clip, version):
    pair = built(ADAMW, **clip)
    run(pair, [1.0, NAN])
    assert pair[1].state_dict()["param_groups"][0]["planned"]["format"] == version
