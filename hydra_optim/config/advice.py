"""The likely fix for a value of the wrong form: what its writer probably meant."""

import dataclasses
from collections.abc import Mapping

from hydra_optim.config.errors import suggest
from hydra_optim.config.schema import (
    Curve,
    GradClip,
    LookaheadConfig,
    Rule,
    Schedule,
    Selector,
    WeightAverage,
)

DECIMAL_POINT = "Write decimals with a point, as in 0.001, and thousands without a separator."
NOT_POINTS = "expected pairs of a duration and a value, such as [[0, 0.85], [400, 0.95]]."
_OPTIMIZER_OPTIONS = ("betas", "eps", "momentum", "nesterov", "maximize", "amsgrad")


def not_a_number(value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    if text.startswith("${"):
        return "a plain dict cannot resolve an interpolation. Pass it through OmegaConf.create."
    if text.lower() in ("none", "null"):
        return "expected a number. To unset it, write null, without quotes."
    return f"expected a number. {DECIMAL_POINT}" if "," in text else "expected a number."


def not_text(value: object) -> str:
    if isinstance(value, type):
        return f"expected text. Give the class by name: '{value.__name__}'."
    return "expected text, or a list where several are allowed. If it is text, put it in quotes."


def too_low(key: str) -> str:
    """A sentence to append, if a low value has a usual purpose under this key."""
    if key.endswith((".lr", ".lr_mult")):
        return " For gradient ascent, set the option maximize: true."
    if key in ("lookahead.k", "grad_clip.norm", "grad_clip.value"):
        return " To turn it off, set it to null."
    return ""


def not_a_duration(value: object) -> str:
    fix = "expected whole steps (500), a share of the run (0.05, '5%') or epochs ('5 epochs')."
    if isinstance(value, str) and "," in value:
        return f"{fix} Decimals take a point, and a list takes brackets, as in [30, 60]."
    return fix


def not_a_selector(value: object) -> str:
    example = "{name: PATTERN}"
    if isinstance(value, str) and len(value) < 40:
        example = f"{{name: {value}}} or {{role: {value}}}"
    elif isinstance(value, list):
        example = "{name: [a, b]} or {any: [{role: a}, {name: b}]}"
    return f"expected 'all' or a selector, such as {example}."


def not_a_mapping(cls: type, value: object) -> str:
    """People often give the one value that matters in place of its section."""
    word = isinstance(value, str) and value.isidentifier()
    examples: dict[type, str] = {
        Rule: "{select: {role: vision}, lr_mult: 0.1}",
        Schedule: f"{{kind: {value if word else 'cosine'}}}",
        Curve: "{points: [[0, 0.85], [400, 0.95]]} or {function: my_module.ramp}",
        LookaheadConfig: "{k: 6}",
        WeightAverage: f"{{decay: {value if type(value) is float else 0.999}}}",
        GradClip: f"{{norm: {value if type(value) in (int, float) else 1}}}",
    }
    if cls in examples:
        off = ", or null to turn it off" if value is False else ""
        return f"expected a mapping, such as {examples[cls]}{off}."
    return f"expected a mapping with keys such as {', '.join(_keys(cls)[:3])}."


def unknown_key(cls: type, name: str, key: str) -> str:
    """Where `name` belongs, or what it should be. `key` is the address of its section."""
    if cls is Rule and name in _keys(Selector):
        return f"Put it under {key}.select."
    if cls is Rule and name in _OPTIMIZER_OPTIONS:
        return f"Put it under {key}.options."
    if cls is Selector and name in _keys(Rule):
        return "It belongs beside the selector, not inside it: check the indentation."
    return suggest(name, _keys(cls))


def missing_section(name: str, config: Mapping[str, object], prefix: str = "") -> str | None:
    """The fix if one of the sections of `config` has this key, as with `lr` for `optimizer.lr`."""
    for section, keys in {"trainer": None, **config}.items():  # the trainer's own keys come first
        if section != name and isinstance(keys, dict) and name in keys:
            return f"Did you mean '{prefix}{section}.{name}'?"
    return None


def _keys(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]
