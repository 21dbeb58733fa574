"""What happens to the arguments before Hydra reads them."""

import re
from pathlib import Path
from typing import cast

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.overrides import parse_override, quoted
from hydra_optim.training.own_files import experiment_folder
from hydra_optim.training.runs.folder import RunFolder
from hydra_optim.training.settings import ACTIONS


def prepare(arguments: list[str]) -> list[str]:
    """Hydra's options, then the overrides, with a resumed run's own overrides before the new."""
    private_api.check("command_line")
    from hydra._internal.utils import get_args_parser

    args, unknown = get_args_parser().parse_known_intermixed_args(arguments)
    if unknown:
        example = unknown[0].lstrip("-") + ("" if "=" in unknown[0] else "=VALUE")
        raise ConfigError(f"{unknown[0]}: no such option. A key takes no dashes: {example}")
    options = [argument for argument in arguments if argument not in args.overrides]
    overrides = [parse_override(text) for text in args.overrides]
    texts = [cast(str, override.input_line) for override in overrides]
    if args.config_name is None:  # our own config has no such group, so it must be appended
        texts = [f"+{text}" if text.startswith("experiment=") else text for text in texts]
    given = {override.key_or_group: override for override in overrides}

    resume = given.get("resume")
    if resume and not resume.is_sweep_override() and resume.value() is not None:
        folder = RunFolder.named(str(resume.value()))
        record = folder.recorded()
        if settings_among(texts):
            texts = _not_superseded(record.overrides, texts) + texts
            for option in record.options:
                name, _, value = option.partition("=")
                is_gone = name != "--config-name" and not Path(value).is_dir()
                if vars(args)[_attribute(name)] is None and not is_gone:
                    vars(args)[_attribute(name)] = value
                    options.insert(0, option)
        if not given.keys() & {"hydra.run.dir", "dry_run", "explain"}:
            texts.append(f"hydra.run.dir={quoted(str(folder.path))}")
    is_experiment = any(text.startswith("+experiment=") for text in texts)
    if is_experiment and args.config_dir is None and (presets := experiment_folder()):
        options.insert(0, f"--config-dir={presets}")
    # argparse takes overrides in one run only, and `--info` would swallow the first of them.
    return [*options, "--", *texts] if texts else options


def settings_among(overrides: list[str]) -> list[str]:
    """The overrides that say how to train, as opposed to what to do or where."""
    others = (*ACTIONS, "hydra")
    return [text for text in overrides if re.split("[./=]", text.lstrip("+~"))[0] not in others]


def _attribute(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def _not_superseded(old: list[str], new: list[str]) -> list[str]:
    """Hydra lets a key's last value win, but will not add a key twice or set one that is gone."""
    before, now = (dict(text.partition("=")[::2] for text in texts) for texts in (old, new))
    replaced = {*now, *(key.lstrip("+") for key in now)}
    switched = tuple(f"{key}." for key in now if before.get(key, now[key]) != now[key])
    return [
        text
        for text in old
        if text.partition("=")[0] not in replaced and not text.lstrip("+~").startswith(switched)
    ]
