"""What the library puts into Hydra's ConfigStore."""

import importlib.util
import sys
from pathlib import Path

from hydra.core.config_store import ConfigStore

from hydra_optim.config import schema
from hydra_optim.config.validation import LOOKAHEAD_MARK

_LINK = Path(__file__).parent.parent / "conf"
# In a checkout it is a symbolic link, which zip files and Windows do not keep.
PRESETS = _LINK if _LINK.is_dir() else _LINK.parent.parent / "conf"

_SCHEMAS = {
    "selector": schema.Selector,
    "rule": schema.Rule,
    "lookahead": schema.LookaheadConfig,
    "grad_clip": schema.GradClip,
    "schedule": schema.Schedule,
    "weight_average": schema.WeightAverage,
    "optim": schema.OptimConfig,
}


def register() -> None:
    """Register the dataclasses, and the presets `lookahead_NAME` and `recipe_NAME`."""
    if PRESETS != _LINK:
        _import_presets()
    store = ConfigStore.instance()
    for name, node in _SCHEMAS.items():
        store.store(name, node, group="hydra_optim", provider="hydra_optim")
    for preset in PRESETS.glob("optimizer/*.yaml"):
        # A preset cannot write outside its own node when the config is nested under a key, so it
        # leaves a mark there, which `lookahead.k` reads.
        shorthand = {"defaults": [preset.stem, "_self_"], LOOKAHEAD_MARK: 6}
        store.store(
            f"lookahead_{preset.stem}", shorthand, group="optimizer", provider="hydra_optim"
        )
    for preset in PRESETS.glob("*/recipe/*.yaml"):
        # In a defaults list, Hydra 1.4 takes `recipe/NAME` for a choice in a group of its own.
        alias = {"defaults": [f"recipe/{preset.stem}@_here_"]}
        store.store(f"recipe_{preset.stem}", alias, preset.parts[-3], provider="hydra_optim")


def _import_presets() -> None:
    """Do what the link would: make the folder `pkg://hydra_optim.conf`."""
    spec = importlib.util.spec_from_file_location("hydra_optim.conf", PRESETS / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
