"""Turns YAML, overrides, dicts or dataclasses into checked dataclasses, led by their annotations.

OmegaConf's own schemas are too lenient for this: they drop unknown keys that were added with `+`,
and cannot say that one value stands for a list of one.
"""

import dataclasses
import functools
import itertools
import math
import numbers
import re
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, Union, cast

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from hydra_optim.config import advice
from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.schema import (
    MAX_NESTING,
    MAX_REPEATED,
    WHOLE_RUN,
    BareIndex,
    Curve,
    Duration,
    GivenFunction,
    Selector,
)

T = TypeVar("T")

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_EPOCHS = re.compile(r"(.*[\d.])\s*(?:epochs?|ep)", re.IGNORECASE)
_hints = functools.cache(typing.get_type_hints)


def mistake(key: str, value: object, fix: str) -> ConfigError:
    """An error that reads `key=value: fix`."""
    shown = _BRIEF.repr(value)
    if "\n" in shown:  # a model, an optimizer, a tensor
        shown = f"<{type(value).__name__} object>"
    return ConfigError(f"{key}={shown}: {fix}")


def parse(cls: type[T], value: object, key: str) -> T:
    """Check `value` against a dataclass, or a dict of them. `key` is its address, for messages."""
    return cast(T, _convert(cls, plain(value, key), key, {}))


def plain(value: Any, key: str) -> Any:
    """A copy made of dicts and lists alone, with interpolations resolved."""
    return _Copier().copy(value, key, 0)


class _Copier:
    """Reads a container once, however many aliases lead to it, and counts what they stand for."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int], tuple[object, object, int]] = {}
        self._values = 0
        self._repeated = 0

    def copy(self, value: Any, key: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ConfigError(f"{key[:60]}...: nested over {MAX_NESTING} levels deep. Flatten it.")
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = "all" if isinstance(value, Selector) and value == Selector() else vars(value)
        self._values += 1
        if not isinstance(value, Mapping | list | tuple | ListConfig):
            return value
        if (id(value), depth) in self._copies:
            _, copy, size = self._copies[id(value), depth]
            self._count_again(size, key)
            return _unshared(copy)
        before = self._values
        copy = self._contents(value, key, depth + 1)
        # The original is kept, or another object could take its id.
        self._copies[id(value), depth] = value, copy, self._values - before
        return copy

    def _contents(self, value: Any, key: str, depth: int) -> dict[str, Any] | list[Any]:
        if not isinstance(value, Mapping):
            indices = range(len(value))
            return [self.copy(child(value, i, key), f"{key}.{i}", depth) for i in indices]
        copy = {str(n): self.copy(child(value, n, key), _join(key, n), depth) for n in value}
        _refuse_decimal_comma(copy, key)
        return copy

    def _count_again(self, size: int, key: str) -> None:
        self._values += size
        self._repeated += size
        if self._repeated > MAX_REPEATED:
            raise ConfigError(
                f"{key[:60]}...: aliases or interpolations repeat over {MAX_REPEATED:,} values. "
                "Name a selector once under roles, and refer to it with role."
            )


def _unshared(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unshared(item) for name, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def child(container: Any, name: Any, key: str) -> Any:
    """`container[name]`, where a `???` or a broken interpolation is a ConfigError."""
    try:
        if isinstance(value := container[name], str) and value == "???":
            raise MissingMandatoryValue  # a plain dict does not know OmegaConf's mark
        return value
    except MissingMandatoryValue:
        raise mistake(_join(key, name), "???", "this value is missing. Set it.") from None
    except OmegaConfBaseException as error:
        assert isinstance(container, DictConfig | ListConfig)
        written = cast(Any, OmegaConf.to_container(container))[name]
        raise mistake(_join(key, name), written, str(error).splitlines()[0]) from None


def number(value: object, key: str, checks: Mapping[str, Any] | None = None) -> float:
    """A float, also from text: YAML 1.1 readers leave `1e-3` as a string."""
    checks = checks or {}
    try:
        if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
            raise ValueError
        result = float(value)
    except (ValueError, OverflowError):
        raise mistake(key, value, advice.not_a_number(value)) from None
    if math.isnan(result) or (math.isinf(result) and not checks.get("infinite")):
        raise mistake(key, value, "expected a finite number.")
    if result < checks.get("min", -math.inf):
        raise mistake(key, value, f"must be at least {checks['min']}.{advice.too_low(key)}")
    if "above" in checks and result <= checks["above"]:
        raise mistake(key, value, f"must be above {checks['above']}.{advice.too_low(key)}")
    if "below" in checks and result >= checks["below"]:
        raise mistake(key, value, f"must be below {checks['below']}.")
    if result > checks.get("max", math.inf):
        raise mistake(key, value, f"must be at most {checks['max']}.")
    return result


def boolean(value: object, key: str) -> bool:
    if isinstance(value, bool | str) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    timed = " For a part of the run, use freeze_until." if key.endswith(".freeze") else ""
    raise mistake(key, value, f"expected true or false.{timed}")


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _convert(hint: Any, value: Any, key: str, checks: Mapping[str, Any]) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if checks.get("points"):
        return _points(value, key)
    if checks.get("function"):
        return _function(value, key)
    if checks.get("or_curve"):
        is_curve = isinstance(value, dict | list) or callable(value)
        return _curve(value, key) if is_curve else number(value, key, checks)
    if checks.get("count_or_sizes"):
        hint = list[int] if isinstance(value, list) and value else int
        return _convert(hint, value, key, {"min": checks["min"]})
    if hint is Any:
        return value
    if origin in (Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        if set(options) == set(typing.get_args(Duration)):
            return _duration(value, key, checks.get("signed", False))
        return _convert(options[0], value, key, checks)
    if origin is Literal:
        return _convert(str, value, key, {"choices": arguments})
    if origin is list:
        items = value if isinstance(value, list) else [value]
        return [_convert(arguments[0], item, key, checks) for item in items]
    if origin is dict:
        if not isinstance(value, dict):
            raise mistake(key, value, "expected a mapping in which each entry has a name.")
        return {
            name: _convert(arguments[1], item, _join(key, name), checks)
            for name, item in value.items()
            if item is not None
        }
    if hint is Selector:
        return _selector(value, key)
    if hint is Curve:
        return _curve(value, key)
    if dataclasses.is_dataclass(hint):
        return _dataclass(hint, value, key)
    return _scalar(hint, value, key, checks)


def _scalar(hint: type, value: Any, key: str, checks: Mapping[str, Any]) -> Any:
    if hint is bool:
        return boolean(value, key)
    if hint is float:
        return number(value, key, checks)
    if hint is int:
        if not (result := number(value, key, checks)).is_integer():
            raise mistake(key, value, "expected a whole number.")
        return value if isinstance(value, int) else int(result)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise mistake(key, value, advice.not_text(value))
    if "choices" in checks and (value := str(value).replace(" ", "")) not in checks["choices"]:
        raise mistake(key, value, suggest(value, checks["choices"]))
    return str(value)


def _dataclass(cls: Any, given: object, key: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if not isinstance(given, dict):
        raise mistake(key, given, advice.not_a_mapping(cls, given))
    for name, item in given.items():
        if name not in fields:
            fix = advice.unknown_key(cls, name, key)
            raise mistake(_join(key, name), item, f"unknown key. {fix}")
    for name, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        if (required or field.default == MISSING) and given.get(name) is None:
            stated = {other: item for other, item in given.items() if item is not None}
            raise mistake(key, stated, f"{name!r} is required. Set {_join(key, name)}.")
    return cls(
        **{
            name: _convert(_hints(cls)[name], item, _join(key, name), fields[name].metadata)
            for name, item in given.items()
            if item is not None
        }
    )


def _selector(value: object, key: str) -> Selector:
    if isinstance(value, str) and value.lower() == "all":
        return Selector()
    if not isinstance(value, dict):
        raise mistake(key, value, advice.not_a_selector(value))
    selector: Selector = _dataclass(Selector, value, key)
    if selector == Selector():
        raise mistake(key, value, "this selector is empty. Write 'all' to select everything.")
    if selector.blocks:
        given = value["blocks"] if isinstance(value["blocks"], list) else [value["blocks"]]
        selector.blocks = [BareIndex(b) if isinstance(b, int) else str(b) for b in given]
    return selector


def _curve(value: object, key: str) -> Curve:
    if isinstance(value, dict) and value.get("kind") == "curve":  # as a schedule would have it
        value = {name: item for name, item in value.items() if name != "kind"}
    curve: Curve = _dataclass(Curve, {"function": value} if callable(value) else value, key)
    return curve


def _points(value: object, key: str) -> list[list[Any]]:
    if not (isinstance(value, list) and value):
        raise mistake(key, value, advice.NOT_POINTS)
    points = []
    for index, pair in enumerate(value):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise mistake(f"{key}.{index}", pair, advice.NOT_POINTS)
        when = _duration(pair[0], f"{key}.{index}.0") or 0
        points.append([when, number(pair[1], f"{key}.{index}.1")])
    return points


def _function(value: object, key: str) -> str | dict[str, Any] | GivenFunction:
    if callable(value):
        return GivenFunction(value, key)
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        return value
    if not isinstance(value, str):
        fix = "expected a function's dotted path, such as my_module.ramp. To give it more arguments"
        raise mistake(key, value, f"{fix}, write {{_target_: my_module.ramp, tau: 2000}}.")
    return value


def _refuse_decimal_comma(mapping: dict[str, Any], key: str) -> None:
    """YAML reads `{lr: 0,5}` as an lr of 0, and a key 5 that is null and so counts as unset."""
    for (name, whole), (decimals, value) in itertools.pairwise(mapping.items()):
        if type(whole) is int and value is None and decimals[:1].isdigit():
            fix = f"inside braces, a comma ends the value. {advice.DECIMAL_POINT}"
            raise mistake(_join(key, name), whole, fix)


def _duration(value: object, key: str, signed: bool = False) -> Duration:
    """Steps as an int, a share of the run as a float, or epochs as text such as "5 epochs"."""
    text = str(value).strip()
    epochs = _EPOCHS.fullmatch(text)
    digits = epochs[1] if epochs else text.removesuffix("%")
    try:
        amount = number(digits if isinstance(value, str) else value, key)
    except ConfigError:
        raise mistake(key, value, advice.not_a_duration(value)) from None
    if amount < 0 and not signed:
        raise mistake(key, value, "must be at least 0.")
    if epochs and amount:
        return "1 epoch" if amount == 1 else f"{amount:.15g} epochs"
    if text.endswith("%"):
        if abs(amount) > 100:
            raise mistake(key, value, "a share of the run is at most 100%.")
        is_freeze = key.endswith((".freeze_until", ".freeze_from"))  # checkpoints have it as 1.0
        return WHOLE_RUN if amount == 100 and not is_freeze else amount / 100
    if amount == 1 and text != "1":
        fix = "this is ambiguous. Write 1 for one step, or '100%' for the whole run."
        raise mistake(key, value, fix)
    if abs(amount) > 1 and not amount.is_integer():
        raise mistake(key, value, advice.not_a_duration(value))
    return int(amount) if amount.is_integer() else amount
