"""Composing the presets outside a Hydra app, or inside one without disturbing it."""

from typing import cast

from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.overrides import LOST_HEADER, explain_composition_error, parse_override
from hydra_optim.config.parsing import mistake


def compose(*overrides: str) -> DictConfig:
    """Make a config from the presets, with overrides as on Hydra's command line.

    It needs no Hydra app, so it works in a script or a notebook. It also works inside a running
    app, and does not disturb it.

    Args:
        overrides: One string for each, such as `"optimizer=sgd"` or `"group.vision.lr_mult=0.3"`.
            A key that the config does not have yet needs a `+` in front.

    Returns:
        The config, for `build_optimizer` and `build_scheduler`. Without overrides it is AdamW at
        a constant lr, with no weight decay for biases, norms and their like.

    Raises:
        ConfigError: A preset or key is unknown, or Hydra cannot read an override.

    >>> compose("optimizer=adamw", "group=vision_lowlr").group.vision.lr_mult
    0.1
    """
    for override in overrides:
        if not isinstance(override, str):
            raise mistake("override", override, "pass each as a string: compose('a=1', 'b=2').")
    texts = [cast(str, parse_override(override).input_line) for override in overrides]
    setup_globals()
    # Hydra's public `initialize` owns a global, and raises inside a running app.
    private_api.check("compose")
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path

    loader = ConfigLoaderImpl(create_config_search_path("pkg://hydra_optim.conf"))
    try:
        cfg = loader.load_configuration("optim", texts, RunMode.RUN, from_shell=False)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise explain_composition_error(error) from None
    except (TypeError, ValueError) as error:  # Hydra's answer to a preset such as 0.5 or [[a]]
        raise ConfigError(f"{' '.join(overrides)}: {error}") from None
    if "recipe" in cfg:
        cause = "Hydra has put the recipe's keys in a section that nothing reads."
        raise ConfigError(f"recipe: {cause} {LOST_HEADER}")
    with open_dict(cfg):
        del cfg["hydra"]
    return cfg
