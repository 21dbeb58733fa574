"""What a release pickled loads in this one, and goes on working."""

import json
import pickle
import pkgutil

import pytest
import torch

import hydra_optim
from tests.released.checks import assert_same_end, unpack
from tests.released.models import Net
from tests.released.optimizer_runs import PICKLES, STEPS, build, dataclass_config, train

pytestmark = pytest.mark.filterwarnings("error")

NOT_MIGRATED = pytest.mark.xfail(
    strict=True,
    raises=(ImportError, AttributeError),
    reason="pickles of format 1 name modules and classes that are gone",
)
MARKS = {"1": [NOT_MIGRATED], "1.1": []}
VERSIONS = [pytest.param(version, marks=MARKS[version]) for version in PICKLES]
RUNS = [
    pytest.param(version, name, marks=MARKS[version])
    for version in PICKLES
    for name in PICKLES[version]
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return {v: unpack(f"{v}_pickles", tmp_path_factory.mktemp("pickles")) for v in PICKLES}


def unpickle(path):
    return pickle.loads(path.read_bytes())


def read_json(path):
    return json.loads(path.read_bytes())


def load_objects(path):
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else unpickle(path)


def assert_trains_on(version, name, folder, model, optimizer, scheduler):
    run, end = PICKLES[version][name], torch.load(folder / "end.pt")
    train(run, model, optimizer, scheduler, range(run.stop, STEPS))
    if (version, name) == ("1", "bf16"):  # it rounded to nearest, and may now round stochastically
        torch.testing.assert_close(model.state_dict(), end["weights"], rtol=0, atol=2e-2)
    else:
        assert_same_end(run, model, optimizer, end)


@pytest.mark.parametrize("file", ["objects.pkl", "objects.pt"])
@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_pickled_run_trains_on_to_the_same_end(stored, version, name, file):
    folder = stored[version] / name
    assert_trains_on(version, name, folder, *load_objects(folder / file))


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_pickled_run_can_be_pickled_again(stored, version, name):
    folder = stored[version] / name
    objects = pickle.loads(pickle.dumps(load_objects(folder / "objects.pkl")))
    assert_trains_on(version, name, folder, *objects)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_pickled_run_saves_and_loads_by_name(stored, version, name):
    """Its state goes to a new optimizer whose parameters have another order, and comes back."""
    run, folder = PICKLES[version][name], stored[version] / name
    pickled = load_objects(folder / "objects.pkl")
    reordered = Net().to(run.dtype)
    stem = reordered.stem
    del reordered.stem
    reordered.stem = stem
    new = build(run, reordered)

    def hand_over(sources, targets):
        for source, target in zip(sources, targets, strict=True):
            target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))

    hand_over(pickled, new)
    train(run, *pickled, [0])  # so that a load that does nothing is noticed
    hand_over(new, pickled)
    assert_trains_on(version, name, folder, *pickled)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_pickled_plan_says_the_same(stored, version):
    plan = unpickle(stored[version] / "plan.pkl")
    assert isinstance(plan, hydra_optim.Plan)
    expected = read_json(stored[version] / "plan.json")
    found = plan.to_dict()
    for key in ("optimizers", "lookahead", "grad_clip", "parameters"):
        assert found[key] == expected[key]
    assert [group.name for group in plan.groups] == [group["name"] for group in expected["groups"]]
    assert "slow" in plan["blocks.0.mix.weight"].rules
    assert "slow" in str(plan)
    assert "slow" in plan.explain("blocks.0.mix.weight")
    assert plan.diff(hydra_optim.resolve(Net(), dataclass_config()), total_steps=STEPS) == []


@pytest.mark.parametrize("version", PICKLES)
def test_a_pickled_config_is_the_same(stored, version):
    cfg = unpickle(stored[version] / "config.pkl")
    assert cfg == dataclass_config()
    assert hydra_optim.resolve(Net(), cfg) == hydra_optim.resolve(Net(), dataclass_config())


def test_a_pickled_monitor_keeps_its_last_measurement(stored):
    """Its hooks were not pickled, so measuring on takes a new monitor."""
    *objects, monitor = load_objects(stored["1.1"] / "monitor.pkl")
    assert isinstance(monitor, hydra_optim.Monitor)
    expected = read_json(stored["1.1"] / "monitor.json")
    assert {key: getattr(monitor, key) for key in expected} == expected
    new = hydra_optim.Monitor(*objects[:2], every=1)
    assert_trains_on("1.1", "plain", stored["1.1"] / "plain", *objects)
    assert new.metrics.keys() >= expected["metrics"].keys()
    monitor.remove()


@pytest.mark.parametrize("version", VERSIONS)
def test_every_global_that_the_pickles_name_can_be_imported(stored, version):
    names = read_json(stored[version] / "globals.json")
    assert "hydra_optim.planning.plan:Plan" in names
    for name in names:
        assert callable(pkgutil.resolve_name(name)), name
