"""Carries the values of `hyperparameter_search`'s trials into the config."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from hydra_optim.config.errors import ConfigError, suggest
from hydra_optim.config.schema import OptimConfig, Schedule
from hydra_optim.integrations.run import config_of, plan_of
from hydra_optim.integrations.transformers.arguments import REPLACED, in_config, main_target
from hydra_optim.selection.examples import Example
from hydra_optim.selection.model.models import Model

_KEYS = REPLACED | {"max_grad_norm": "grad_clip.norm"}
_SECTIONS = {field.name for field in dataclasses.fields(OptimConfig)}


class Search:
    """A trial names training arguments, or our keys. Each holds until the config changes there.

    The Trainer leaves the last trial's values in its arguments, and users write the best ones
    there for a last run.
    """

    def __init__(self) -> None:
        self._tried: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}

    def begin_trial(
        self,
        values: Mapping[str, Any],
        args: Any,
        cfg: object,
        model: Model,
        unused: Collection[str],
        example: Example | None,
    ) -> None:
        """`unused` are the arguments that are read only by the methods that ours replace."""
        for name, value in values.items():
            if name == "max_grad_norm" and not config_of(cfg).grad_clip.limits:
                continue
            if name in unused or (name in _KEYS and hasattr(args, name)):
                if name not in self._tried and not _has_effect(name, cfg, model, example):
                    raise ConfigError(
                        f"The search tries values of {name}, which would not change how this "
                        "config trains. In hp_space, name a key of the config in its place, such "
                        "as 'group.head.lr', or set trainer.optim_cfg in model_init(trial)."
                    )
                value = float(value)
            elif "." not in name or name.partition(".")[0] not in _SECTIONS:
                continue
            # The Trainer has cast it to the old value's type, which makes 0 of a warm-up of 0.1.
            setattr(args, name, value)
            self._tried[name], self._replaced[name] = value, _value(name, config_of(cfg))

    def config(self, args: Any, cfg: object) -> object:
        values = {name: getattr(args, name) for name in self._in_force(args, cfg)}
        return _with_values(cfg, values) if values else cfg

    def settled(self, args: Any, cfg: object) -> set[str]:
        """The arguments that are used, or that only a trial has set."""
        left = {name for name, value in self._tried.items() if getattr(args, name, None) == value}
        return left | set(self._in_force(args, cfg))

    def _in_force(self, args: Any, cfg: object) -> list[str]:
        searched = ((name, old) for name, old in self._replaced.items() if hasattr(args, name))
        return [name for name, old in searched if _value(name, config_of(cfg)) == old]


def _value(name: str, config: OptimConfig) -> Any:
    if name in REPLACED:
        return in_config(config)[name]
    node: Any = config
    for part in _KEYS.get(name, name).split("."):
        node = node.get(part) if isinstance(node, dict) else getattr(node, part, None)
    return node


def _with_values(cfg: object, values: Mapping[str, Any]) -> object:
    config, changes = config_of(cfg), dict[str, Any]()
    for name, value in values.items():
        key = _KEYS.get(name, name)
        if key.startswith("schedule.") and config.schedule is None:
            changes.setdefault("schedule.kind", "constant")
        if name.startswith("adam_beta"):
            betas = changes.setdefault(key, list(main_target(config).setting("betas")))
            betas[name == "adam_beta2"] = value
        elif name.startswith("warmup_"):
            changes[key] = value if 0 < value < 1 else int(value)
        elif name == "max_grad_norm":
            changes[key] = value or None
        else:
            changes[key] = value
    if isinstance(cfg, DictConfig):  # so that what interpolates a key follows it, as Muon's lr does
        with read_write(copied := copy.deepcopy(cfg)):
            for key, value in changes.items():
                OmegaConf.update(copied, key, value, force_add=True)
        return copied
    config.schedule = config.schedule or Schedule("constant")
    for key, value in changes.items():
        config = _replaced(config, key.split("."), value, key)
    return config


def _replaced(node: Any, path: list[str], value: object, key: str) -> Any:
    if not path:
        return value
    node = copy.copy(node)
    entries = node if isinstance(node, dict) else getattr(node, "__dict__", {})
    if path[0] not in entries and not (isinstance(node, dict) and len(path) == 1):
        hint = suggest(path[0], entries)
        raise ConfigError(f"The search tries values of {key}, which the config lacks. {hint}")
    entries[path[0]] = _replaced(entries.get(path[0]), path[1:], value, key)
    return node


def _has_effect(name: str, cfg: object, model: Model, example: Example | None) -> bool:
    if "." not in _KEYS.get(name, "") or _value(name, config_of(cfg)) is None:
        return False
    first, second = (
        _values_in_groups(name, _with_values(cfg, {name: x}), model, example) for x in (0.1, 0.2)
    )
    return first != second


def _values_in_groups(
    name: str, cfg: object, model: Model, example: Example | None
) -> list[object]:
    """The value that each group ends up with, after the rules."""
    plan = plan_of(model, cfg, example)
    section, option = _KEYS[name].split(".")
    if section == "grad_clip":
        return [plan._config.grad_clip.norm]
    if section == "schedule":
        return [group.schedule or plan._config.schedule for group in plan.groups]
    return [
        group.as_param_group().get(option, plan._targets[group.optimizer].setting(option))
        for group in plan.groups
    ]
