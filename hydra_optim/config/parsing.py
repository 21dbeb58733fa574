"""Turns YAML, overrides, dicts or dataclasses into checked dataclasses, led by their annotations.

OmegaConf's own schemas are too lenient for this: they drop unknown keys that were added with `+`,
and cannot say that one value stands for a list of one.
"""

import dataclasses
import functools
import math
import numbers
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, Union, cast

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.schema import MAX_NESTING, Duration, Selector

T = TypeVar("T")

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_hints = functools.cache(typing.get_type_hints)


def mistake(key: str, value: object, fix: str) -> ConfigError:
    return ConfigError(f"{key}={_BRIEF.repr(value)}: {fix}")


def parse(cls: type[T], value: object, key: str) -> T:
    """Check `value` against the dataclass `cls`. `key` is its address, for messages."""
    return cast(T, _convert(cls, plain(value, key), key, {}))


def plain(value: Any, key: str, depth: int = 0) -> Any:
    """A copy made of dicts and lists alone, with interpolations resolved."""
    if depth > MAX_NESTING:
        raise ConfigError(f"{key[:60]}...: nested over {MAX_NESTING} levels deep. Flatten it.")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = "all" if isinstance(value, Selector) and value == Selector() else vars(value)
    if isinstance(value, Mapping):
        return {
            str(name): plain(child(value, name, key), _join(key, name), depth + 1) for name in value
        }
    if isinstance(value, list | tuple | ListConfig):
        indices = range(len(value))
        return [plain(child(value, i, key), f"{key}.{i}", depth + 1) for i in indices]
    return value


def child(container: Any, name: Any, key: str) -> Any:
    """`container[name]`, where a `???` or a broken interpolation is a ConfigError."""
    try:
        return container[name]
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
        comma = " Write decimals with a point, as in 0.001." if "," in str(value) else ""
        raise mistake(key, value, f"expected a number.{comma}") from None
    if math.isnan(result) or (math.isinf(result) and not checks.get("infinite")):
        raise mistake(key, value, "expected a finite number.")
    if result < checks.get("min", -math.inf):
        ascend = " To ascend, set the option maximize: true." if ".lr" in key else ""
        raise mistake(key, value, f"must be at least {checks['min']}.{ascend}")
    if "above" in checks and result <= checks["above"]:
        raise mistake(key, value, f"must be above {checks['above']}.")
    if result > checks.get("max", math.inf):
        raise mistake(key, value, f"must be at most {checks['max']}.")
    return result


def boolean(value: object, key: str) -> bool:
    if isinstance(value, bool | str) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    raise mistake(key, value, "expected true or false.")


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _convert(hint: Any, value: Any, key: str, checks: Mapping[str, Any]) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        if set(options) == set(typing.get_args(Duration)):
            return _duration(value, key)
        return _convert(options[0], value, key, checks)
    if origin is Literal:
        return _convert(str, value, key, {"choices": arguments})
    if origin is list:
        items = value if isinstance(value, list) else [value]
        return [_convert(arguments[0], item, key, checks) for item in items]
    if origin is dict:
        entries = _mapping(value, key, "names").items()
        return {
            name: _convert(arguments[1], item, _join(key, name), checks)
            for name, item in entries
            if item is not None
        }
    if hint is Selector:
        return _selector(value, key)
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
        raise mistake(key, value, "expected text. Put it in quotes.")
    if "choices" in checks and value not in checks["choices"]:
        raise mistake(key, value, suggest(value, checks["choices"]))
    return str(value)


def _mapping(value: object, key: str, keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise mistake(key, value, f"expected a mapping of {keys}.")
    return value


def _dataclass(cls: Any, value: object, key: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    given = _mapping(value, key, f"keys such as {', '.join(list(fields)[:3])}")
    for name, item in given.items():
        if name not in fields:
            raise mistake(_join(key, name), item, f"unknown key. {suggest(name, fields)}")
    for name, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and given.get(name) is None:
            raise mistake(key, value, f"{name!r} is required. Set {_join(key, name)}.")
    return cls(
        **{
            name: _convert(_hints(cls)[name], item, _join(key, name), fields[name].metadata)
            for name, item in given.items()
            if item is not None
        }
    )


def _selector(value: object, key: str) -> Selector:
    if isinstance(value, str) and value == "all":
        return Selector()
    if not isinstance(value, dict):
        example = (
            f"{{name: {value}}} or {{role: {value}}}" if isinstance(value, str) else "a mapping"
        )
        raise mistake(key, value, f"expected 'all' or a selector, such as {example}.")
    selector: Selector = _dataclass(Selector, value, key)
    if selector == Selector():
        raise mistake(key, value, "this selector is empty. Write 'all' to select everything.")
    return selector


def _duration(value: object, key: str) -> int | float:
    """Steps as an int, or a share of the run as a float."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return number(value.strip()[:-1], key, {"min": 0, "max": 100}) / 100
    amount = number(value, key, {"min": 0})
    if amount == 1 and str(value).strip() != "1":
        raise mistake(key, value, "ambiguous. Write 1 for one step, or '100%' for the whole run.")
    if amount.is_integer():
        return int(amount)
    if amount > 1:
        raise mistake(key, value, "expected whole steps (500) or a share of the run (0.05, '5%').")
    return amount
