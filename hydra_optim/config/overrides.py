"""Hydra's overrides: reading one, and saying briefly why Hydra refused it."""

import re
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import MarkedYAMLError

from hydra_optim.config.advice import DECIMAL_POINT, missing_section
from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.parsing import mistake
from hydra_optim.config.store import PRESETS

LOST_HEADER = (
    "The first line of a recipe or experiment must be '# @package _global_', with no comment or "
    "--- above it, in a file saved as UTF-8 without a byte-order mark."
)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse_override(text: str) -> Override:
    """Its `input_line` is `text`, with the quotes that Hydra needs around non-ASCII letters."""
    key, equals, value = text.partition("=")
    if key.startswith("-"):
        raise ConfigError(f"{text}: a key takes no dashes. Write {text.lstrip('-')}.")
    if " " in key or not key.lstrip("+~") or not (equals or key.startswith("~")):
        raise ConfigError(f"{text}: expected key=value, with no spaces around the = sign.")
    if not key.isascii():
        raise ConfigError(f"{text}: Hydra reads only ASCII in a key. Set it in a YAML file.")
    if re.fullmatch(r"[\d,.]*\d,0\d[\d,.]*", value):  # a sweep would take 0,001 for 0 and 1
        raise ConfigError(f"{text}: commas separate the values of a sweep. {_decimal_point(value)}")
    is_word = not value.isascii() and not set(value) & set(",[]{}'\"")
    try:
        [override] = OverridesParser.create().parse_overrides([_as_text(text) if is_word else text])
    except HydraException:
        raise ConfigError(f"{text}: Hydra cannot read this. {_syntax_fix(text)}") from None
    # Hydra has no message of its own for `group=null` or `optimizer=0.1`.
    scalar = isinstance(override.value(), int | float | None) and not override.is_delete()
    if scalar and (presets := _presets(override.key_or_group)):
        raise ConfigError(f"{text}: expected a preset's name. {suggest(value, presets)}")
    return override


def explain_composition_error(error: Exception) -> ConfigError:
    """Hydra's error, cut down to the cause and the likely fix."""
    text, cause = str(error), error.__cause__
    if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
        return ConfigError(
            f"{mark.name}, line {mark.line + 1}: not valid YAML ({error.problem}). Indent with "
            "spaces, not tabs; put a space after each colon; quote a value such as '*.bias'."
        )
    header = r"In '((recipe|experiment)/.*)': (Could not|Invalid .*\n).* '\w+@\2\."
    if found := re.match(header, text):
        return ConfigError(f"{found[1]}: Hydra did not see its header. {LOST_HEADER}")
    if found := re.match(r"In '(.*)': Invalid .* override '(/?\w+)/recipe: (\w+)'", text):
        return ConfigError(
            f"{found[1]}: this Hydra takes no slash in a choice of a defaults list. "
            f"Write 'override {found[2]}: recipe_{found[3]}'."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.partition("/")
        if presets := error.options or _presets(group):
            return mistake(group, name, f"no such preset. {suggest(name, presets)}")
    appended = re.search(r"To append to your config use \+(.*)", text)
    if appended and isinstance(cause, OmegaConfBaseException) and cause.parent_node is not None:
        add = f" To add the key, write +{appended[1]}" if _takes_new_keys(cause) else ""
        return ConfigError(f"{appended[1]}: unknown key. {_likely_key(cause)}{add}")
    if found := re.search(r"Either remove \+ prefix: '(.*)'", text):
        return ConfigError(f"+{found[1]}: the key exists. Write it without the +.")
    if found := re.match(r"Multiple values for (\S+)\. .* 'override \S+ (.*)'", text):
        stack = " To stack presets, list them: 'group=[a,b]'." if found[1] == "group" else ""
        fix = f"a preset is chosen already. To replace it, leave out the +.{stack}"
        return ConfigError(f"+{found[1]}={found[2]}: {fix}")
    if found := re.match(r"Ambiguous value for argument '(.*?)=(.*)'", text):
        key, value = found.groups()
        fix = f"For a list, write '{key}=[{value}]'."
        if re.fullmatch(r"\d+,\d+(e-?\d+)?", value) and not key.endswith("milestones"):
            fix = _decimal_point(value)
        return ConfigError(f"{key}={value}: several values make a sweep, which needs -m. {fix}")
    message = re.split(r"\n\s*(?:Config search path|See https|full_key)", text)[0]
    if cause is not None and message.startswith("Error merging override"):
        message += f": {str(cause).splitlines()[0]}"
    return ConfigError(" ".join(message.split()))


def _as_text(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={quoted(value)}"


def _decimal_point(value: str) -> str:
    example = value.replace(",", ".") if value.count(",") == 1 else "0.001"
    return DECIMAL_POINT.replace("0.001", example)


def _syntax_fix(override: str) -> str:
    value = override.partition("=")[2]
    if re.search(r"\s[+~]*[\w.]+=", value):
        return "Pass each override as a string of its own."
    if re.fullmatch(r"\([^()]*,[^()]*\)", value):
        return f"A list takes square brackets: [{value[1:-1]}]."
    return f'Close any open bracket or, if it is text, quote it for Hydra: "{_as_text(override)}"'


def _takes_new_keys(cause: OmegaConfBaseException) -> bool:
    """Elsewhere every key is listed already, so one added with `+` is refused or never read."""
    section, _, name = str(cause.full_key).rpartition(".")
    if section in ("model", "data") and "kind" in cast(Any, cause.parent_node):
        return name == "args"
    ours = ("lookahead", "grad_clip", "weight_average", "lr_transfer")
    return section not in ("", *ours, "trainer", "augment")


def _likely_key(cause: OmegaConfBaseException) -> str:
    """A preset that was not chosen, a section that was left out, or a typo."""
    section = cast(dict[str, Any], OmegaConf.to_container(cause.parent_node))
    name, prefix = str(cause.key), str(cause.full_key).removesuffix(str(cause.key))
    if prefix == "group." and (presets := _presets_with_rule(name)):
        return f"That rule comes with {' or '.join(presets)}."
    return missing_section(name, section, prefix) or suggest(name, section)


def _presets(group: str) -> list[str]:
    return [path.stem for path in (PRESETS / group).glob("*.yaml")]


def _presets_with_rule(name: str) -> list[str]:
    paths = sorted(PRESETS.glob("group/*.yaml"))
    return [f"group={path.stem}" for path in paths if name in OmegaConf.load(path)]
