"""No run leaves the bounds, and neither does the answer."""

import math

import pytest

from hydra_optim import ConfigError, tune
from tests.tuning.landscapes import Counted, bowl, config

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("no_plot")]


def near(best):
    return Counted(lambda cfg: math.log10(cfg["lr"] / best) ** 2)


def lrs(objective):
    return [cfg["lr"] for cfg in objective.calls]


@pytest.mark.parametrize(("best", "bound"), [(1, 4.567e-3), (1e-7, 1.234e-4)])
def test_a_best_beyond_a_bound_gives_that_very_bound(best, bound):
    objective = near(best)
    found = tune(objective, {"lr": 1e-3}, 7, keys="lr", bounds={"lr": (1.234e-4, 4.567e-3)})
    assert 1.234e-4 <= min(lrs(objective)) < max(lrs(objective)) <= 4.567e-3
    assert len(set(lrs(objective))) == 7
    assert found.cfg["lr"] == bound
    assert "on a bound of lr" in str(found) and "larger budget" not in str(found)


@pytest.mark.parametrize(("bounds", "first"), [((None, 1e-4), 1e-4), ((1e9, math.inf), 1e9)])
def test_a_start_outside_begins_at_the_nearest_bound(bounds, first):
    objective = Counted(lambda cfg: 1)
    found = tune(objective, {"lr": 1e-3}, 3, keys="lr", bounds={"lr": bounds})
    assert lrs(objective)[0] == found.cfg["lr"] == first
    assert len(set(lrs(objective))) == 3
    assert "outside the bounds of lr" in str(found) and "stays" not in str(found)


def test_a_multipliers_bounds_hold_while_its_base_moves():
    objective, key = Counted(bowl), "group.text.lr_mult"
    found = tune(objective, config(), bounds={key: (0.05, 0.2)})
    assert all(0.05 <= cfg["group"]["text"]["lr_mult"] <= 0.2 for cfg in objective.calls)
    # The base wants 0.02, and the text 3e-5 / 0.05. They meet at the geometric mean.
    assert found.best.values[key] == 0.05
    assert found.best.values["optimizer.lr"] == pytest.approx(math.sqrt(0.02 * 6e-4), rel=0.4)


def test_a_retreat_from_divergence_ends_at_the_bound():
    objective = Counted(lambda cfg: math.nan)
    with pytest.raises(ConfigError, match="lower bounds"):
        tune(objective, {"lr": 1}, keys="lr", bounds={"lr": (0.03, 2)})
    assert lrs(objective) == [1, 0.1, 0.03]


def test_the_bounds_of_a_folder_may_change(tmp_path):
    def search(budget, *bounds):
        limits = {"lr": bounds or None}
        return tune(objective, {"lr": 1e-3}, budget, keys="lr", bounds=limits, folder=tmp_path)

    objective = near(0.1)
    assert search(4, 1e-4, 5e-3).cfg["lr"] == 5e-3
    assert search(9).cfg["lr"] == pytest.approx(0.1, rel=0.3)
    assert search(9, 1e-4, 5e-3).cfg["lr"] == 5e-3
    with pytest.raises(ConfigError, match="within these bounds"):
        search(9, 1e-9, 1e-8)
    assert search(11, 1e-9, 1e-8).cfg["lr"] == 1e-8
    assert len(set(lrs(objective))) == len(objective.calls) == 11


@pytest.mark.parametrize(("done", "highest"), [(0, 5e-4), (1, 2e-3)])
def test_a_waiting_run_outside_newer_bounds_is_not_run(tmp_path, done, highest):
    with pytest.raises(KeyboardInterrupt):
        tune(Counted(near(1), killed_at=done), {"lr": 1e-3}, keys="lr", folder=tmp_path)
    objective = near(1)
    tune(objective, {"lr": 1e-3}, 3, keys="lr", folder=tmp_path, bounds={"lr": (0, highest)})
    assert len(objective.calls) == 3 - done and max(lrs(objective)) == highest


@pytest.mark.parametrize(
    ("key", "start", "bounds", "expected"),
    [
        ("warmup", "5%", ("4%", 0.07), {"4%", "7%"}),
        ("warmup", 0.05, ("4%", 0.07), {0.04, 0.07}),
        ("warmup", "2 epochs", ("1 epoch", "3ep"), {"1 epoch", "3 epochs"}),
        ("warmup", 100, (75, 125), {75, 125}),
        ("beta2", 0.99, (0.98, 0.995), {0.98, 0.995}),
        ("gain", 1, (0.5, 1.5), {0.5, 1.5}),
        ("gain", 0.95, (0.5, 1.5), {0.5, 1.5}),
    ],
)
def test_bounds_are_in_the_keys_own_unit(key, start, bounds, expected):
    found = tune(lambda cfg: 0, {key: start}, 5, keys=key, bounds={key: bounds})
    assert expected <= {trial.values[key] for trial in found.trials}


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"lrr": (1, 2)}, "does not move this key. Did you mean 'lr'"),
        ({"seed": (1, 2)}, "add it to `keys`"),
        ((1, 2), "a pair for each key"),
        ({"lr": 1}, "lowest, highest"),
        ({"lr": (1, 2, 3)}, "lowest, highest"),
        ({"lr": (2, 1)}, "first bound must be below"),
        ({"lr": (-1, 1)}, "below 0"),
        ({"lr": (math.nan, 1)}, "finite"),
        ({"lr": ("low", 1)}, "expected a number"),
        ({"lr": ("1%", "5%")}, "as the config writes"),
        ({"warmup": (10, 500)}, "like '5%'"),
        ({"steps": (0.1, 0.5)}, "like 5"),
        ({"beta1": (0.5, 2)}, "like 0.5"),
        ({"layer_decay": (2, 3)}, "between 0 and 1"),
    ],
)
def test_mistakes(bounds, message):
    cfg = {"lr": 1, "warmup": "5%", "steps": 10, "beta1": 0.9, "layer_decay": 0.5}
    with pytest.raises(ConfigError, match=message):
        tune(lambda cfg: 0, cfg | {"seed": 1}, keys=list(cfg), bounds=bounds)
