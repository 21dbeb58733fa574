"""What a release pickled loads in this one, and goes on working."""

import json
import pickle
import pkgutil

import pytest
import torch
from timm.optim import Muon

import hydra_optim
from hydra_optim import old_pickles
from hydra_optim.optimizers.attachment import built_parts
from tests.released.checks import assert_same_end, unpack
from tests.released.models import Net
from tests.released.optimizer_runs import PICKLES, STEPS, build, dataclass_config, train

pytestmark = pytest.mark.filterwarnings("error")

NEEDS_ITS_TIMM = pytest.mark.skipif(
    "adamw_lr" in Muon([torch.ones(1)]).defaults, reason="a newer timm has pickled this Muon"
)
RUNS = [
    pytest.param(version, name, marks=[NEEDS_ITS_TIMM] if (version, name) == ("1", "muon") else [])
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
    again = pickle.dumps(load_objects(folder / "objects.pkl"))
    assert b"old_pickles" not in again
    assert_trains_on(version, name, folder, *pickle.loads(again))


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_pickled_run_is_made_as_a_new_one_is(stored, version, name):
    run = PICKLES[version][name]
    _, *pickled = load_objects(stored[version] / name / "objects.pkl")
    _, *new = build(run, Net().to(run.dtype))

    def outline(optimizer, scheduler):
        parts = built_parts(optimizer)
        assert {id(each.loop) for each in parts.values()} == {id(scheduler._loop)}
        return (
            [(type(each), set(vars(each))) for each in (scheduler, scheduler._loop.checks)],
            [(type(part), each.contained, each.common.optimizer) for part, each in parts.items()],
            type(optimizer),
            type(getattr(optimizer, "optimizer", None)),
            optimizer.skipped_steps,
            scheduler._loop.checks._container_only,
        )

    assert outline(*pickled) == outline(*new)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_pickled_run_saves_and_loads_by_name(stored, version, name):
    """Its state goes to a new optimizer whose parameters have another order, and comes back."""
    run, folder = PICKLES[version][name], stored[version] / name
    pickled = load_objects(folder / "objects.pkl")
    reordered = Net().to(run.dtype)
    stem = reordered.stem
    del reordered.stem
    reordered.stem = stem
    if (version, name) == ("1", "muon"):  # its role hidden_matrix took this model's stem too
        select = "{any:[{role:hidden_matrix},{name:stem.weight}]}"
        own = ("~group.muon.select", f"+group.muon.select={select}")
        run = run._replace(overrides=run.overrides + own)
    new = build(run, reordered)

    def hand_over(sources, targets):
        for source, target in zip(sources, targets, strict=True):
            target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))

    hand_over(pickled, new)
    train(run, *pickled, [0])  # so that a load that does nothing is noticed
    hand_over(new, pickled)
    assert_trains_on(version, name, folder, *pickled)


@pytest.mark.parametrize("version", PICKLES)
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
    assert b"old_pickles" not in pickle.dumps(monitor)
    new = hydra_optim.Monitor(*objects[:2], every=1)
    assert_trains_on("1.1", "plain", stored["1.1"] / "plain", *objects)
    assert new.metrics.keys() >= expected["metrics"].keys()
    monitor.remove()


@pytest.mark.parametrize("version", PICKLES)
def test_every_global_that_the_pickles_name_can_be_imported(stored, version):
    names = read_json(stored[version] / "globals.json")
    assert "hydra_optim.planning.plan:Plan" in names
    for name in names:
        assert callable(pkgutil.resolve_name(name)), name


@pytest.mark.parametrize("module", old_pickles._NAMES)
def test_every_old_name_leads_to_a_present_one(module):
    """Also those that the recorded pickles do not hold."""
    for name in old_pickles._NAMES[module]:
        assert callable(pkgutil.resolve_name(f"hydra_optim.{module}:{name}")), name
    assert not hasattr(pkgutil.resolve_name(f"hydra_optim.{module}"), "never_there")
