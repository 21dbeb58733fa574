"""What happens to the arguments before Hydra reads them, and to its complaints after."""

import re
from pathlib import Path
from typing import Any, cast

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError

from hydra_optim.config.composition import explain_composition_error
from hydra_optim.config.errors import ConfigError
from hydra_optim.training.folder import RunFolder
from hydra_optim.training.settings import ACTIONS, suggest_key

_NOT_SETTINGS = (*ACTIONS, "hydra")


def prepare(arguments: list[str]) -> list[str]:
    """Hydra's options, then the overrides, with a resumed run's own overrides before the new."""
    args = get_args_parser().parse_intermixed_args(arguments)
    options = [argument for argument in arguments if argument not in args.overrides]
    overrides = [_parse(text, args.multirun) for text in args.overrides]
    texts = [cast(str, override.input_line) for override in overrides]
    given = {override.key_or_group: override for override in overrides}

    resume = given.get("resume")
    if resume and not resume.is_sweep_override() and (folder := _text(resume)):
        own = RunFolder(Path(folder)).recorded().overrides
        if settings_among(texts):
            texts = [text for text in settings_among(own) if _key(text) not in given] + texts
        if not given.keys() & {"hydra.run.dir", "dry_run", "explain"}:
            texts.append(f"hydra.run.dir={quoted(folder)}")
    # argparse takes overrides in one run only, and `--info` would swallow the first of them.
    return [*options, "--", *texts] if texts else options


def settings_among(overrides: list[str]) -> list[str]:
    """The overrides that say how to train, as opposed to what to do or where."""
    return [text for text in overrides if re.split("[./]", _key(text))[0] not in _NOT_SETTINGS]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def explain_hydra_error(error: BaseException) -> BaseException:
    """A ConfigError for what went wrong while composing; any other error as it is."""
    if not isinstance(error, HydraException):
        return error
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError) and cause.parent_node is not None:
        section = cast(dict[str, Any], OmegaConf.to_container(cause.parent_node))
        fix = suggest_key(str(cause.key), section, list(section))
        return ConfigError(f"{cause.full_key}: unknown key. {fix} To add a key, put + before it.")
    return explain_composition_error(error)


def _parse(text: str, sweeping: bool) -> Override:
    key, equals, value = text.partition("=")
    if not equals and not text.startswith("~"):
        raise ConfigError(f"{text}: expected key=value, with no spaces around the = sign.")
    # A sweep would take 0,001 for the values 0 and 1.
    if re.fullmatch(r"\d+,0\d+" if sweeping else r"\d+,\d+(e-?\d+)?", value):
        raise ConfigError(
            f"{text}: a comma separates the values of a sweep, which needs -m. "
            f"Write decimals with a point, as in {value.replace(',', '.')}, and no thousands marks."
        )
    parser = OverridesParser.create()
    try:
        return parser.parse_overrides([text])[0]
    except OverrideParseException:
        if not value.isascii() and not set(value) & set(",[]{}'\""):
            # Hydra's grammar takes nothing but ASCII without quotes.
            return parser.parse_overrides([f"{key}={quoted(value)}"])[0]
        raise ConfigError(
            f"{text}: Hydra cannot read this. Close any open bracket or, if the value is text, "
            f'quote it for Hydra too: "{key}={quoted(value)}"'
        ) from None


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _text(override: Override) -> str | None:
    return None if override.value() is None else str(override.value())
