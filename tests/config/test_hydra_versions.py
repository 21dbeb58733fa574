"""What must hold on every Hydra that we claim. `.ci/versions hydra` runs this on each."""

import subprocess
import sys

import hydra
import pytest
import torch
import yaml

from hydra_optim import ConfigError, build_optimizer, build_scheduler, compose
from hydra_optim.config.hydra_versions import HYDRA_1_3
from tests.helpers import ROOT, Net, presets

since_1_4 = pytest.mark.skipif(HYDRA_1_3, reason="needs Hydra 1.4")
FOREIGN = {"_target_": "pytorch_optimizer.Lion", "lr": 0.1}
WITH_OPTION = f"{__name__}.with_option"


def with_option(params, option, lr=0.1, weight_decay=0.0):
    return torch.optim.SGD(params, lr=lr, momentum=option)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("group", ["optimizer", "schedule"])
def test_a_recipes_preset_is_its_file_under_both_names(group):
    for name in presets(f"{group}/recipe"):
        keys = yaml.safe_load((ROOT / f"conf/{group}/recipe/{name}.yaml").read_text()).keys()
        cfg = compose(f"{group}=recipe_{name}")
        assert cfg == compose(f"{group}=recipe/{name}")
        assert keys <= cfg[group].keys()


@pytest.mark.filterwarnings("error")
def test_targets_are_built_with_no_warning():
    half = {"_target_": "builtins.float", "_args_": ["0.5"]}
    schedule = {"_target_": "torch.optim.lr_scheduler.ConstantLR", "factor": half}
    cfg = {"optimizer": {"_target_": WITH_OPTION, "option": half}, "schedule": schedule}
    optimizer = build_optimizer(Net(), cfg)
    build_scheduler(optimizer, cfg, 10)
    assert (optimizer.param_groups[0]["momentum"], optimizer.param_groups[0]["lr"]) == (0.5, 0.05)


@since_1_4
def test_the_trainer_takes_the_users_targets_with_no_warning(tmp_path):
    command = [sys.executable, ROOT / "train.py", "-m", f"hydra.sweep.dir={tmp_path}"]
    command += ["model=custom", "model._target_=torch.nn.Linear", "dry_run=true"]
    command += ["+model.in_features=2", "+model.out_features=2"]
    command += ["+hydra.callbacks.mine._target_=hydra.experimental.callback.Callback"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@since_1_4
def test_an_apps_whitelist_holds_and_need_not_name_the_presets():
    with hydra.utils.execution_whitelist("my_app.*"):
        for name in ("adamw", "lamb", "fusedadamw"):
            build_optimizer(Net(), compose(f"optimizer={name}"))
        with pytest.raises(ConfigError, match="not in your app's execution whitelist"):
            build_optimizer(Net(), {"optimizer": FOREIGN})
    with hydra.utils.execution_whitelist("pytorch_optimizer.*"):
        assert type(build_optimizer(Net(), {"optimizer": FOREIGN})).__name__ == "Lion"


@since_1_4
def test_hydras_blocklist_holds(tmp_path):
    (kept := tmp_path / "kept").touch()
    remove = {"_target_": "os.remove", "path": str(kept)}
    with pytest.raises(ConfigError, match=r"(?s)os\.remove.*blacklisted"):
        build_optimizer(Net(), {"optimizer": {"_target_": WITH_OPTION, "option": remove}})
    assert kept.exists()


@since_1_4
def test_a_recipe_with_a_slash_in_its_defaults_is_told_what_to_write(tmp_path):
    recipe = "# @package _global_\ndefaults: [override /optimizer: recipe/model_hooks]"
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(recipe)
    with pytest.raises(ConfigError, match="Write 'override /optimizer: recipe_model_hooks'"):
        compose(f"hydra.searchpath=['{tmp_path}']", "recipe=mine")
