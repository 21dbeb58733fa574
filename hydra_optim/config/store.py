"""What the library puts into Hydra's ConfigStore."""

from pathlib import Path

from hydra.core.config_store import ConfigStore

from hydra_optim.config import schema
from hydra_optim.config.validation import LOOKAHEAD_MARK

PRESETS = Path(__file__).parent.parent / "conf"

_SCHEMAS = {
    "selector": schema.Selector,
    "rule": schema.Rule,
    "lookahead": schema.LookaheadConfig,
    "grad_clip": schema.GradClip,
    "schedule": schema.Schedule,
    "optim": schema.OptimConfig,
}


def register() -> None:
    """Register the dataclasses, and a `lookahead_NAME` beside each optimizer preset."""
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
