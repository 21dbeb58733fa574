"""The shapes of the base model, at which a config was tuned, and their counterparts here."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from hydra.errors import InstantiationException
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config.errors import first_line
from hydra_optim.config.hydra_versions import instantiate
from hydra_optim.config.parsing import mistake
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.models import as_module

Shape = tuple[int, ...]

KEY = "lr_transfer.base_model"
_TO_WRITE = "In your own loop, write one with json.dump(plan.to_dict(), file)."
_NUMBER = re.compile(r"\d+")


class BaseModel:
    def __init__(self, given: Any) -> None:
        self.shapes = _read_shapes(given)
        """Each tensor's shape, under every name that it has."""
        self._numbered: dict[str, list[str]] = defaultdict(list)
        for name in self.shapes:
            self._numbered[_NUMBER.sub("#", name)].append(name)

    def counterpart(self, names: Iterable[str]) -> str | None:
        """The base's name for a tensor. For a block that it lacks, that in its last block."""
        names = list(names)
        if exact := next((name for name in names if name in self.shapes), None):
            return exact
        return next(filter(None, map(self._in_the_last_block, names)), None)

    def _in_the_last_block(self, name: str) -> str | None:
        alike = {other: _numbers(other) for other in self._numbered.get(_NUMBER.sub("#", name), ())}
        for position, number in enumerate(_numbers(name) if alike else ()):
            theirs = {numbers[position] for numbers in alike.values()}
            chosen = number if number in theirs else max(theirs)
            alike = {other: each for other, each in alike.items() if each[position] == chosen}
        return next(iter(alike), None)


def _numbers(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name)))


def _read_shapes(given: Any) -> dict[str, Shape]:
    if isinstance(given, str | PurePath):
        return _from_plan(Path(given))
    if isinstance(given, Mapping) and "_target_" in given:
        given = _built(given)
    if not isinstance(given, torch.nn.Module | Mapping):
        fix = "expected a node with _target_, a module, or the path of a plan.json."
        raise mistake(KEY, given, fix)
    return {slot.name: slot.parameter.shape for slot in Inventory(as_module(given, KEY)).slots}


def _built(node: Mapping[str, Any]) -> Any:
    try:
        # A constructor may draw on the host, and must not change the run's own weights or batches.
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return instantiate(node)
    except (InstantiationException, OmegaConfBaseException) as error:
        fix = (
            f"cannot be built on the meta device ({first_line(error.__cause__ or error)}). Correct "
            "the node, or give the module itself, or the plan.json of the small run."
        )
        raise mistake(f"{KEY}._target_", node["_target_"], fix) from error


def _from_plan(path: Path) -> dict[str, Shape]:
    file = path.expanduser() / "plan.json" if path.expanduser().is_dir() else path.expanduser()
    try:
        parameters = json.loads(file.read_bytes())["parameters"]
        return {
            each: tuple(map(int, entry["shape"]))
            for name, entry in parameters.items()
            for each in (name, *entry["aliases"])
        }
    except OSError as error:
        fix = f"cannot be read ({error.strerror}). Give the small run's plan.json. {_TO_WRITE}"
        raise mistake(KEY, str(path), fix) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise mistake(KEY, str(path), f"is not a plan.json. {_TO_WRITE}") from None
