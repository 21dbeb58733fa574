"""Reading the `model` and `data` nodes: a built-in `kind`, or the user's own `_target_`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import get_object
from omegaconf import DictConfig

from hydra_optim.config.errors import ConfigError, first_line, suggest
from hydra_optim.config.hydra_versions import instantiate
from hydra_optim.config.parsing import child, mistake, parse, plain

T = TypeVar("T")


def read_node(
    cfg: DictConfig, key: str, kinds: Mapping[str, type[T]], custom: Callable[[dict[str, Any]], T]
) -> T:
    """`cfg[key]` as the dataclass that its `kind` names or, with a `_target_`, via `custom`."""
    node = plain(child(cfg, key, "") if key in cfg else None, key)
    if not isinstance(node, dict):
        raise mistake(key, node, "expected a preset, or a mapping with a _target_.")
    kind = str(node.get("kind"))
    if "_target_" not in node:
        if kind not in kinds:
            raise mistake(f"{key}.kind", node.get("kind"), suggest(kind, kinds))
        return parse(kinds[kind], {name: node[name] for name in node if name != "kind"}, key)
    if kind in kinds:
        raise ConfigError(
            f"{key}._target_={node['_target_']!r} would get the keys of the preset {kind!r}. "
            f"Write {key}=custom {key}._target_={node['_target_']}."
        )
    return custom(node)


@dataclass
class UserTarget:
    """A class or function of the user's, with its arguments."""

    node: dict[str, Any]
    key: str

    def __str__(self) -> str:
        return f"{self.key}._target_={self.node['_target_']!r}"

    def call(self, **offers: object) -> Any:
        """Each offer is passed if the target names that argument and the config leaves it out."""
        target = self._locate()
        try:
            named = set(inspect.signature(target).parameters)
        except ValueError:  # written in C
            named = set()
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
