"""Reads the library's keys out of an app's config, and checks what concerns several fields."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from hydra_optim.config import other_frameworks
from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.config.parsing import child, mistake, parse, plain
from hydra_optim.config.schema import (
    DECAYING_KINDS,
    MAX_RULES,
    GradClip,
    LookaheadConfig,
    OptimConfig,
    Rule,
    Schedule,
    Selector,
    block_slice,
)

LOOKAHEAD_MARK = "_lookahead_"
"""The key by which an `optimizer=lookahead_NAME` preset carries its k."""

_KINDS_THAT_READ = {
    "power": ("poly",),
    "cooldown": ("wsd",),
    "timescale": ("inverse_sqrt",),
    "milestones": ("multistep",),
    "gamma": ("multistep", "plateau"),
    "mode": ("plateau",),
    "patience": ("plateau",),
    "stages": ("stages",),
    "extend": DECAYING_KINDS,
    "cycles": (*DECAYING_KINDS, "constant", "multistep", "stages"),
}
_KEY_REQUIRED_BY = {"wsd": "cooldown", "multistep": "milestones", "stages": "stages"}


def read_config(cfg: object) -> OptimConfig:
    """The library's keys, checked. Optimizers come back as dicts with a `_target_`."""
    keys = _as_mapping(cfg).keys()
    if "groups" in keys and "group" not in keys:
        raise ConfigError("groups: the key for rules is 'group'. Rename it.")
    raw = _pick(cfg, (field.name for field in dataclasses.fields(OptimConfig)))
    if raw["optimizer"] is None:
        if section := other_frameworks.holder_of_optimizer(_as_mapping(cfg)):
            raise ConfigError(
                f"optimizer is not set, but {section}.optimizer is. Pass cfg.{section}."
            )
        raise ConfigError(
            "optimizer is not set. Pass the whole config, with a key such as "
            "optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}."
        )
    _refuse_bare_sections(raw)
    if isinstance(raw["optimizer"], dict) and raw["lookahead"] is None:
        raw["lookahead"] = {"k": raw["optimizer"].get(LOOKAHEAD_MARK)}
    schedule, decay_schedule = _schedules(raw.pop("schedule"), raw.pop("weight_decay_schedule"))
    config = parse(OptimConfig, raw, "")
    config.schedule, config.weight_decay_schedule = schedule, decay_schedule
    config.optimizer = _optimizer_node(config.optimizer, "optimizer")
    for key, entries in (("group", config.group), ("roles", config.roles)):
        if len(entries) > MAX_RULES:
            raise ConfigError(
                f"{key} has {len(entries)} entries, over the limit of {MAX_RULES}. "
                "One selector can take a list of patterns."
            )
    for name, rule in config.group.items():
        _check_rule(rule, name)
    for name, selector in config.roles.items():
        _check_selector(selector, f"roles.{name}")
    if config.lookahead.k is None and config.lookahead != LookaheadConfig():
        warn("lookahead has settings, but it is off until lookahead.k is set, such as to 6.")
    if config.grad_clip.norm is None and config.grad_clip.norm_type != GradClip.norm_type:
        warn("grad_clip.norm_type has no effect until grad_clip.norm is set.")
    if config.weight_average.decay is None and config.weight_average.warmup:
        warn("weight_average.warmup has no effect until weight_average.decay is set.")
    for warning in other_frameworks.lost_in_optimizer(_as_mapping(cfg), config):
        warn(warning)
    return other_frameworks.with_own_clipping(_as_mapping(cfg), config)


def read_schedules(cfg: object) -> tuple[Schedule | dict[str, Any] | None, Schedule | None]:
    """The lr schedule (a dict if it has a `_target_`) and the weight-decay schedule."""
    schedule, decay = _schedules(*_pick(cfg, ("schedule", "weight_decay_schedule")).values())
    for warning in other_frameworks.lost_in_scheduler(_as_mapping(cfg), schedule):
        warn(warning)
    return schedule, decay


def _as_mapping(cfg: object) -> Mapping[Any, Any]:
    if isinstance(cfg, Mapping):
        return cfg
    if dataclasses.is_dataclass(cfg) and not isinstance(cfg, type):
        return vars(cfg)
    fix = (
        "Read a file with OmegaConf.load." if isinstance(cfg, str | PurePath) else "See compose()."
    )
    raise mistake("cfg", cfg, f"expected a DictConfig, a dict or an OptimConfig. {fix}")


def _refuse_bare_sections(raw: dict[str, Any]) -> None:
    for key in ("optimizer", "group"):
        if isinstance(name := raw[key], str) and name.isidentifier():
            fix = f"only Hydra knows presets by name. Use compose('{key}={name}'), or write it out."
            raise mistake(key, name, fix)
    rules = raw["group"]
    if isinstance(rules, dict) and "select" in rules and not _has_select(rules["select"]):
        raise mistake("group", rules, "Give the rule a name: group: {my_rule: {select: ...}}.")


def _has_select(node: object) -> bool:
    return isinstance(node, dict) and "select" in node


def _pick(cfg: object, names: Iterable[str]) -> dict[str, Any]:
    """Other keys belong to the app: they may be missing or unresolvable, so they stay untouched."""
    mapping = _as_mapping(cfg)
    present = set(mapping.keys())
    return {
        name: plain(child(mapping, name, ""), name) if name in present else None for name in names
    }


def _optimizer_node(node: Any, key: str) -> dict[str, Any]:
    if isinstance(node, functools.partial) and not node.args:
        return {"_target_": node.func, **plain(node.keywords, key)}
    if callable(node):
        return {"_target_": node}
    if isinstance(node, dict) and node.get("_target_") is None:
        for name in ("_component_", "type", "name", "_name"):  # torchtune, mmengine, NeMo, fairseq
            if name in node:
                fix = "our key is _target_, with the class's whole path, as in torch.optim.AdamW."
                raise mistake(f"{key}.{name}", node[name], fix)
    if not isinstance(node, dict) or node.get("_target_") is None:
        raise mistake(
            key,
            node,
            "expected a class, or a node such as {_target_: torch.optim.AdamW, lr: 1e-3}.",
        )
    if "params" in node:
        fix = "the parameters come from the model. Remove the key, and choose them with rules."
        raise mistake(f"{key}.params", node["params"], fix)
    # How the target is called is the builder's business.
    ignored = ("_partial_", "_convert_", LOOKAHEAD_MARK)
    return {name: value for name, value in node.items() if name not in ignored}


def _check_rule(rule: Rule, name: str) -> None:
    key = f"group.{name}"
    _check_selector(rule.select, f"{key}.select")
    _check_selector(rule.exclude, f"{key}.exclude")
    for setting in ("lr", "weight_decay"):
        value, factor = getattr(rule, setting), getattr(rule, f"{setting}_mult")
        if value is not None and factor is not None:
            raise ConfigError(
                f"{key} has both {setting}={value} and {setting}_mult={factor}. "
                "Keep one, and set the other to null."
            )
        if rule.options and setting in rule.options:
            raise mistake(
                f"{key}.options.{setting}", rule.options[setting], f"write it as {key}.{setting}."
            )
    if rule.stacks is not None:
        _check_stacks(rule.stacks, rule, key)
    if rule == Rule(rule.select, rule.exclude):
        raise ConfigError(
            f"{key} selects parameters but does nothing to them. Give it an effect, such as "
            f"lr_mult or freeze, or remove it with {key}=null."
        )
    if rule.freeze and (rule.freeze_until is not None or rule.freeze_from is not None):
        raise mistake(
            f"{key}.freeze", True, "freezes for the whole run. Unset it to time a freeze."
        )
    if rule.optimizer is not None:
        if name == "default":
            raise ConfigError(f"{key}: 'default' is the main optimizer's name. Rename the rule.")
        rule.optimizer = _optimizer_node(rule.optimizer, f"{key}.optimizer")
    if rule.schedule is not None:
        _check_schedule(rule.schedule, f"{key}.schedule")


def _check_stacks(stacks: list[list[str]], rule: Rule, key: str) -> None:
    if rule.layer_decay is None:
        raise mistake(f"{key}.stacks", stacks, f"has no effect without {key}.layer_decay.")
    if not stacks or not all(paths and all(paths) for paths in stacks):
        fix = "is empty. List module paths from input to output, or remove the key."
        raise mistake(f"{key}.stacks", stacks, fix)


def _check_selector(selector: Selector | None, key: str) -> None:
    if selector is None:
        return
    for name, value in vars(selector).items():
        if isinstance(value, list) and (not value or "" in value):
            raise mistake(f"{key}.{name}", value, "is empty. Give a pattern, or remove the key.")
    for pattern in selector.regex or ():
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            fix = f"not a regular expression ({error}). For a glob such as *.bias, use 'name'."
            raise mistake(f"{key}.regex", pattern, fix) from None
    for text in selector.blocks or ():
        try:
            block_slice(text)
        except ValueError:
            fix = "expected an index or a quoted slice, such as 0, '-4:' or '24:32'."
            raise mistake(f"{key}.blocks", text, fix) from None
    for index, option in enumerate(selector.any or ()):
        _check_selector(option, f"{key}.any.{index}")
    _check_selector(selector.exclude, f"{key}.exclude")


def _schedules(lr: Any, decay: Any) -> tuple[Schedule | dict[str, Any] | None, Schedule | None]:
    decay_schedule = _schedule(decay, "weight_decay_schedule")
    if decay_schedule is not None:
        _check_decay_schedule(decay_schedule, "weight_decay_schedule")
    if not (isinstance(lr, dict) and lr.get("_target_") is not None):
        return _schedule(lr, "schedule"), decay_schedule
    # The constant preset is the blank that a `_target_` is added to.
    if (kind := lr.get("kind")) not in (None, "constant"):
        raise mistake("schedule.kind", kind, "cannot go with a _target_. Choose schedule=constant.")
    node = {name: value for name, value in lr.items() if value is not None and name != "kind"}
    return node, decay_schedule


def _schedule(node: Any, key: str) -> Schedule | None:
    if node is None or (isinstance(node, dict) and all(value is None for value in node.values())):
        return None
    schedule = parse(Schedule, node, key)
    _check_schedule(schedule, key)
    return schedule


def _check_schedule(schedule: Schedule, key: str) -> None:
    kind = schedule.kind
    for name, value in vars(schedule).items():
        if name == "kind" or value == getattr(Schedule, name):
            continue
        if kind == "stages" and name not in ("stages", "cycles"):
            raise mistake(f"{key}.{name}", value, "set it in each stage's own schedule.")
        if kind not in (kinds := _KINDS_THAT_READ.get(name, (kind,))):
            fix = f"has no effect on kind {kind!r}, only on {', '.join(kinds)}. Set it to null."
            raise mistake(f"{key}.{name}", value, fix)
    if (required := _KEY_REQUIRED_BY.get(kind)) and not getattr(schedule, required):
        raise mistake(f"{key}.kind", kind, f"needs {key}.{required}.")
    if schedule.end_ratio is not None and schedule.min_lr is not None:
        raise ConfigError(
            f"{key} has two floors, end_ratio={schedule.end_ratio} and min_lr={schedule.min_lr}. "
            "Set one to null."
        )
    if schedule.mult_above_min and schedule.min_lr is None:
        raise mistake(f"{key}.mult_above_min", True, f"needs {key}.min_lr.")
    if kind == "plateau" and (schedule.gamma or 0) >= 1:
        raise mistake(f"{key}.gamma", schedule.gamma, "must be below 1.")
    if schedule.timescale == 0:
        raise mistake(f"{key}.timescale", 0, "must be above 0.")
    for index, stage in enumerate(schedule.stages or ()):
        address = f"{key}.stages.{index}"
        if stage.steps == 0:
            raise mistake(f"{address}.steps", 0, "must be above 0.")
        _check_schedule(stage.schedule, f"{address}.schedule")


def _check_decay_schedule(schedule: Schedule, key: str) -> None:
    if schedule.min_lr is not None:
        raise mistake(f"{key}.min_lr", schedule.min_lr, "is for learning rates. Use end_ratio.")
    if schedule.kind in (*DECAYING_KINDS, "inverse_sqrt") and schedule.end_ratio is None:
        raise mistake(
            f"{key}.kind", schedule.kind, f"needs {key}.end_ratio: 10 takes a decay of 0.04 to 0.4."
        )
    for index, stage in enumerate(schedule.stages or ()):
        _check_decay_schedule(stage.schedule, f"{key}.stages.{index}.schedule")
