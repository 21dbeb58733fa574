"""A broken machine or program stops the search. Divergence does not."""

import math
import sys

import pytest
import torch

from hydra_optim import ConfigError, OptimWarning, tune
from tests.tuning.landscapes import Counted, bowl, config, write_record

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("no_plot")]


def breaks(error, after, objective=bowl):
    def run(cfg):
        if len(counted.calls) > after:
            raise error
        return objective(cfg)

    return (counted := Counted(run))


def caused_by(cause):
    error = RuntimeError("the loss could not be logged")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(28, "No space left on device"),
        FileNotFoundError("nan.csv"),
        MemoryError(),
        ModuleNotFoundError("wandb"),
        torch.OutOfMemoryError("Tried to get 2 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."),
        caused_by(TimeoutError()),
        ExceptionGroup("in workers", [ConnectionError()]),
    ],
    ids=repr,
)
def test_an_outage_stops_it_at_once_and_a_resume_is_as_if_there_was_none(tmp_path, error):
    broken, mended, whole = breaks(error, after=3), Counted(bowl), Counted(bowl)
    with pytest.raises(type(error)) as caught:
        tune(broken, config(), 5, folder=tmp_path)
    assert str(tmp_path) in caught.value.__notes__[-1]
    assert tune(mended, config(), 5, folder=tmp_path) == tune(whole, config(), 5)
    assert (broken.calls, mended.calls) == (whole.calls[:4], whole.calls[3:])


@pytest.mark.parametrize("after", [1, 5])
@pytest.mark.parametrize("error", [KeyError("x"), RuntimeError("shapes"), ConfigError("no data")])
def test_an_error_that_lower_lrs_do_not_cure_stops_it(tmp_path, error, after):
    broken, mended = breaks(error, after), Counted(bowl)
    with pytest.raises(type(error)):
        tune(broken, config(), folder=tmp_path)
    assert len(broken.calls) == {1: 5, 5: 7}[after]  # a step along each axis comes first
    found = tune(mended, config(), len(broken.calls), folder=tmp_path)
    assert mended.calls == broken.calls[after:]
    assert {trial.status for trial in found.trials} == {"finished"}


def test_it_stops_with_no_lr_to_lower():
    broken = breaks(KeyError("x"), 2, lambda cfg: cfg["k"])
    with pytest.raises(KeyError):
        tune(broken, {"k": 9}, keys="k")
    assert len(broken.calls) == 4 and broken.calls[-1] == {"k": 9}


def test_an_outage_in_the_first_run_leaves_the_folder_free(tmp_path):
    with pytest.raises(MemoryError):
        tune(broken := breaks(MemoryError(), 0), config(), folder=tmp_path)
    assert len(broken.calls) == 1
    assert len(tune(bowl, config() | {"batch_size": 8}, 1, folder=tmp_path).trials) == 1


@pytest.mark.parametrize(
    "error",
    [ValueError("Input contains NaN"), AssertionError(), RuntimeError("boom"), KeyError("best")],
    ids=repr,
)
def test_any_error_at_high_lrs_alone_is_divergence(error):
    def objective(cfg):
        try:
            raise FileNotFoundError("no cache")
        except OSError:
            if cfg["lr"] > 0.05:
                raise error  # noqa: B904
        return math.log10(cfg["lr"] / 0.01) ** 2

    with pytest.warns(OptimWarning, match="counted as diverged"):
        found = tune(objective, {"lr": 0.03}, 10, keys="lr")
    assert len({trial.values["lr"] for trial in found.trials}) == 10
    assert found.cfg["lr"] == pytest.approx(0.01, rel=0.25)


def test_an_outage_that_an_earlier_release_took_for_divergence_is_run_again(tmp_path):
    runs = [(1.0, 1), (3.2, "OSError: disk full"), (0.32, sys.float_info.max)]
    write_record(tmp_path, {"lr": 1}, "lr", runs)
    found = tune(lambda cfg: 0, {"lr": 1}, 3, keys="lr", folder=tmp_path)
    assert [trial.score for trial in found.trials] == [1, 0, None]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
@pytest.mark.parametrize(
    "score", [sys.float_info.max, -sys.float_info.max, 3.4e38, 10**400, sys.maxsize], ids=type
)
def test_an_absurd_score_is_divergence(score, mode, sign):
    def objective(cfg):
        return sign * (score if cfg["lr"] > 1 else cfg["lr"])

    found = tune(objective, {"lr": 1}, 3, keys="lr", mode=mode)
    assert [trial.status for trial in found.trials] == ["finished", "diverged", "finished"]


def test_scores_that_are_all_large_are_scores():
    found = tune(lambda cfg: 1e21 / cfg["lr"], {"lr": 1}, 2, keys="lr")
    assert found.cfg["lr"] == 3.2
