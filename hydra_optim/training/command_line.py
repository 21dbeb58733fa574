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


def prepare(arguments: list[str]) -> list[str]:
    """Hydra's options, then the overrides, with a resumed run's own overrides before the new."""
    args, unknown = get_args_parser().parse_known_intermixed_args(arguments)
    if unknown:
        example = unknown[0].lstrip("-") + ("" if "=" in unknown[0] else "=VALUE")
        raise ConfigError(f"{unknown[0]}: no such option. A key takes no dashes: {example}")
    options = [argument for argument in arguments if argument not in args.overrides]
    overrides = [_parse(text) for text in args.overrides]
    texts = [cast(str, override.input_line) for override in overrides]
    given = {override.key_or_group: override for override in overrides}

    resume = given.get("resume")
    if resume and not resume.is_sweep_override() and resume.value() is not None:
        folder = str(resume.value())
        recorded = RunFolder(Path(folder)).recorded().overrides
        if settings_among(texts):
            texts = _not_superseded(recorded, texts) + texts
        if not given.keys() & {"hydra.run.dir", "dry_run", "explain"}:
            texts.append(f"hydra.run.dir={quoted(folder)}")
    # argparse takes overrides in one run only, and `--info` would swallow the first of them.
    return [*options, "--", *texts] if texts else options


def settings_among(overrides: list[str]) -> list[str]:
    """The overrides that say how to train, as opposed to what to do or where."""
    others = (*ACTIONS, "hydra")
    return [text for text in overrides if re.split("[./=]", text.lstrip("+~"))[0] not in others]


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
    if ambiguous := re.match(r"Ambiguous value for argument '(.*?)=(.*)'", str(error)):
        key, value = ambiguous.groups()
        fix = "to sweep over these values, add -m."
        if re.fullmatch(r"\d+,\d+(e-?\d+)?", value):
            return ConfigError(f"{key}={value}: {fix} {_decimal_point(value)}")
        return ConfigError(f"{key}={value}: {fix} For a list, write '{key}=[{value}]'.")
    return explain_composition_error(error)


def _parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    if not equals and not text.startswith("~"):
        raise ConfigError(f"{text}: expected key=value, with no spaces around the = sign.")
    if re.fullmatch(r"[\d,.]*\d,0\d[\d,.]*", value):  # a sweep would take 0,001 for 0 and 1
        raise ConfigError(f"{text}: commas separate the values of a sweep. {_decimal_point(value)}")
    parser = OverridesParser.create()
    try:
        return parser.parse_overrides([text])[0]
    except OverrideParseException:
        as_text = f"{key}={quoted(value)}"
        if key.isascii() and not value.isascii() and not set(value) & set(",[]{}'\""):
            return parser.parse_overrides([as_text])[0]  # Hydra takes only ASCII without quotes
        raise ConfigError(
            f"{text}: Hydra cannot read this. Close any open bracket or, if the value is text, "
            f'quote it for Hydra too: "{as_text}"'
        ) from None


def _decimal_point(value: str) -> str:
    example = value.replace(",", ".") if value.count(",") == 1 else "0.001"
    return f"Write decimals with a point, as in {example}, and thousands with no mark."


def _not_superseded(old: list[str], new: list[str]) -> list[str]:
    """Hydra lets the last value of a key win, but refuses to add or remove a key twice."""
    keys = {text.partition("=")[0] for text in new}
    keys |= {key.lstrip("+") for key in keys}
    return [text for text in old if text.partition("=")[0] not in keys]
