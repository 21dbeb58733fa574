"""The recipes against numbers from the code that they replace, in `expected/`."""

import json
import shlex
from pathlib import Path

import pytest

from hydra_optim import ConfigError, build_optimizer, build_scheduler, compose, resolve
from hydra_optim.config.validation import read_config
from tests.helpers import ROOT, model_of, presets
from tests.training.helpers import train

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

CASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted((Path(__file__).parent / "expected").glob("*.json"))
}


def model_for(case):
    spec = case["model"]
    model = model_of(spec["parameters"])
    for name in spec.get("frozen", ()):
        model.get_parameter(name).requires_grad_(False)
    for method, path in spec.get("named_parameter_methods", {}).items():
        setattr(model, method, model.get_submodule(path).named_parameters)
    for method, names in spec.get("name_set_methods", {}).items():
        setattr(model, method, lambda names=names: set(names))
    vars(model).update(spec.get("attributes", {}))
    return model


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_recipe_gives_the_published_numbers(case):
    optimizer = build_optimizer(model_for(case), compose(*case["overrides"]))
    parts = getattr(optimizer, "optimizers", {"default": optimizer})
    found = {
        name: {**group, "optimizer": owner, "betas": list(group["betas"])}
        for owner, part in parts.items()
        for group in part.param_groups
        for name in group["param_names"]
    }
    assert found.keys() == case["expected"].keys()
    for name, expected in case["expected"].items():
        for key, value in expected.items():
            close = pytest.approx(value, rel=1e-9, abs=0) if isinstance(value, float) else value
            assert found[name][key] == close, (name, key)
    if "schedule" in case:
        scheduler = build_scheduler(optimizer, {"schedule": case["schedule"]}, case["total_steps"])
        for step in range(case["total_steps"]):
            lrs = {n: g["lr"] for g in optimizer.param_groups for n in g["param_names"]}
            for name, expected in case["lr_by_step"].items():
                assert lrs[name] == pytest.approx(expected[step], rel=1e-9, abs=0), (name, step)
            scheduler.step()


@pytest.mark.filterwarnings("ignore:.*the peak is never reached")
@pytest.mark.parametrize("name", presets("recipe"))
def test_the_command_that_opens_a_recipe_trains(name, tmp_path):
    command = (ROOT / "conf" / "recipe" / f"{name}.yaml").read_text().splitlines()[1]
    *program, overrides = command.split(" ", 3)
    assert program == ["#", "python", "train.py"]
    assert train(tmp_path, *shlex.split(overrides))["status"] == "finished"


def test_a_choice_beside_a_recipe_leaves_nothing_of_the_old_one():
    choices = ("optimizer=momentum", "schedule=cosine")
    for name in presets("recipe"):
        cfg, alone = compose(f"recipe={name}", *choices, "group=layer_decay"), compose(*choices)
        assert (cfg.optimizer, cfg.schedule) == (alone.optimizer, alone.schedule)
        assert list(read_config(cfg).group)[:2] == ["no_decay", "layer_decay"]


@pytest.mark.parametrize("name", presets("schedule/recipe"))
def test_each_alternative_schedule_peaks_at_the_planned_lr(name):
    cfg = compose(f"schedule=recipe/{name}")
    scheduler = build_scheduler(build_optimizer(model_of({"w": [1]}), cfg), cfg, 2000)
    lrs = [scheduler.step() or scheduler.get_last_lr()[0] for _ in range(2000)]
    assert lrs[0] < max(lrs) == pytest.approx(1e-3)


def test_every_tower_parameter_must_be_in_exactly_one_part():
    model, cfg = model_for(CASES["tower_optimizers"]), compose("recipe=tower_optimizers")
    model.joint.requires_grad_(False)
    assert "joint" not in build_optimizer(model, cfg).optimizers
    model.joint_named_params = model.text.named_parameters
    with pytest.raises(ConfigError, match="both claim"):
        resolve(model, cfg)
    model.joint_named_params = model.text_named_params = list
    with pytest.raises(ConfigError, match="in_no_part"):
        resolve(model, cfg)


def test_one_override_exempts_the_encoders_gains_too():
    cfg = compose("recipe=video_segmentation", "group.vectors.exclude=null")
    plan = resolve(model_for(CASES["video_segmentation_poly"]), cfg)
    assert plan["encoder.bn.weight"].weight_decay == 0
