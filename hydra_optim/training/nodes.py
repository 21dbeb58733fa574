"""Reading the `model` and `data` nodes: a built-in `kind`, or the user's own `_target_`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.parsing import parse, plain

T = TypeVar("T")


def read_node(cfg: DictConfig, key: str) -> dict[str, Any]:
    """`cfg[key]` as plain data, with either a `kind` or a `_target_`."""
    node = cfg.get(key)
    if not isinstance(node, DictConfig):
        raise ConfigError(f"{key}={node!r}: expected a preset, or a mapping with a _target_.")
    values: dict[str, Any] = plain(node, key)
    if "_target_" in values and "kind" in values:
        raise ConfigError(
            f"{key}._target_={values['_target_']!r} would get the keys of the preset "
            f"{values['kind']!r}. Write {key}=custom {key}._target_={values['_target_']}."
        )
    return values


def parse_kind(kinds: Mapping[str, type[T]], node: dict[str, Any], key: str) -> T:
    """The node, validated against the dataclass that its `kind` names."""
    kind = node.get("kind")
    if not isinstance(kind, str) or kind not in kinds:
        raise ConfigError(f"{key}.kind={kind!r} is unknown. {suggest(kind, kinds)}")
    return parse(kinds[kind], {name: node[name] for name in node if name != "kind"}, key)


@dataclass
class Target:
    """A class or function of the user's, with its arguments."""

    node: dict[str, Any]
    key: str

    def __str__(self) -> str:
        return f"{self.key}._target_={self.node['_target_']!r}"

    def call(self, **offers: object) -> Any:
        """Each offer is passed if the target names that argument and the config leaves it out."""
        named = inspect.signature(self._locate()).parameters
        taken = {
            name: value
            for name, value in offers.items()
            if name in named and value is not None and self.node.get(name) is None
        }
        try:
            return instantiate({"_convert_": "all", **self.node, **taken})
        except InstantiationException as error:
            cause = error.__cause__ or error
            raise ConfigError(
                f"{self} raised {type(cause).__name__}: {first_line(cause)}"
            ) from error

    def _locate(self) -> Callable[..., object]:
        fix = "Give the dotted path of a class or function that Python can import."
        try:
            target: object = get_object(str(self.node["_target_"]))
        except (ImportError, ValueError) as error:
            raise ConfigError(f"{self}: {first_line(error.__cause__ or error)}. {fix}") from error
        if not callable(target):
            raise ConfigError(f"{self} cannot be called. {fix}")
        return target


def first_line(error: BaseException) -> str:
    """Enough of another library's error to quote in ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
