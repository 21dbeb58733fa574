"""Reads the library's keys out of an app's config, and checks what concerns several fields."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from omegaconf import DictConfig, open_dict, read_write

from hydra_optim.config import other_frameworks
from hydra_optim.config.errors import ConfigError, warn
from hydra_optim.config.parsing import child, mistake, parse, plain
from hydra_optim.config.schedule_validation import (
    RunSchedules,
    check_curves,
    check_rules_schedules,
    functions_in,
    read_decay_schedule,
    read_lr_schedule,
    take_presets_momentum,
)
from hydra_optim.config.schema import (
    CURVE_KEYS,
    MAX_RULES,
    Curve,
    GivenFunction,
    GradClip,
    LookaheadConfig,
    LrTransfer,
    OptimConfig,
    Rule,
    Selector,
    WeightAverage,
    block_slice,
    stated,
)

LOOKAHEAD_MARK = "_lookahead_"
"""The key by which an `optimizer=lookahead_NAME` preset carries its k."""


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
    take_presets_momentum(raw)
    decay_schedule = read_decay_schedule(raw.pop("weight_decay_schedule"))
    schedule = read_lr_schedule(raw.pop("schedule"))
    config = parse(OptimConfig, raw, "")
    config.schedule, config.weight_decay_schedule = schedule, decay_schedule
    check_curves(config)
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
    clip = config.grad_clip
    if not (clip.norm or clip.skip_above_sigma) and clip.norm_type != GradClip.norm_type:
        warn("grad_clip.norm_type has no effect until grad_clip.norm is set.")
    for name in stated(config.weight_average) if config.weight_average.decay is None else ():
        warn(f"weight_average.{name} has no effect until weight_average.decay is set.")
    for warning in other_frameworks.lost_in_optimizer(_as_mapping(cfg), config):
        warn(warning)
    return other_frameworks.with_own_clipping(_as_mapping(cfg), config)


def read_schedules(cfg: object) -> RunSchedules:
    """All that a scheduler takes from a config, which need not name an optimizer."""
    raw = _pick(cfg, ("schedule", *CURVE_KEYS, "weight_average", "lr_transfer"))
    take_presets_momentum(raw)
    average = parse(WeightAverage, raw["weight_average"] or {}, "weight_average")
    transfer = parse(LrTransfer, raw["lr_transfer"] or {}, "lr_transfer")
    config = OptimConfig(None, weight_average=average, lr_transfer=transfer)
    config.schedule = read_lr_schedule(raw["schedule"])
    config.weight_decay_schedule = read_decay_schedule(raw["weight_decay_schedule"])
    curves = raw["option_schedules"] or {}
    config.option_schedules = parse(dict[str, Curve], curves, "option_schedules")
    check_curves(config)
    for warning in other_frameworks.lost_in_scheduler(_as_mapping(cfg), config.schedule):
        warn(warning)
    return RunSchedules.of(config)


def read_rules_functions(cfg: object) -> dict[str, GivenFunction]:
    """A group can carry only the key of a function that its rule was given as an object."""
    return functions_in(parse(dict[str, Rule], _pick(cfg, ["group"])["group"] or {}, "group"))


def with_batch_size(cfg: Any, count: Callable[[], float | None]) -> Any:
    """For a trainer, which knows how many examples make a step. It counts only if they matter."""
    section = _pick(cfg, ["lr_transfer"])["lr_transfer"]
    transfer = parse(LrTransfer, section or {}, "lr_transfer")
    if transfer.base_batch_size is None or transfer.batch_size is not None:
        return cfg
    section = section | {"batch_size": count()}
    if isinstance(cfg, DictConfig):
        cfg = copy.deepcopy(cfg)
        with read_write(cfg), open_dict(cfg):
            cfg.lr_transfer.batch_size = section["batch_size"]
        return cfg
    return {**_as_mapping(cfg), "lr_transfer": section}


def _as_mapping(cfg: object) -> Mapping[Any, Any]:
    if isinstance(cfg, Mapping):
        return cfg
    if dataclasses.is_dataclass(cfg) and not isinstance(cfg, type):
        return vars(cfg)
    is_path = isinstance(cfg, str | PurePath)
    fix = "Read a file with OmegaConf.load." if is_path else "hydra_optim.compose() makes one."
    raise mistake("cfg", cfg, f"expected a DictConfig, a dict or an OptimConfig. {fix}")


def _refuse_bare_sections(raw: dict[str, Any]) -> None:
    for key in ("optimizer", "group"):
        if isinstance(name := raw[key], str) and name.isidentifier():
            fix = (
                f"only Hydra knows presets by name. Use compose('{key}={name}'), or write it out. "
                f"If your app has our keys under SECTION, type {key}@SECTION.{key}={name}."
            )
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
                fix = "name the class under _target_, by its whole path, as in torch.optim.AdamW."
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
        fix = "this freezes for the whole run. Unset it if you want freeze_until or freeze_from."
        raise mistake(f"{key}.freeze", True, fix)
    if rule.optimizer is not None:
        if name == "default":
            raise ConfigError(f"{key}: 'default' is the main optimizer's name. Rename the rule.")
        rule.optimizer = _optimizer_node(rule.optimizer, f"{key}.optimizer")
    if rule.grad_clip is not None:
        _check_rules_clipping(rule.grad_clip, f"{key}.grad_clip")
    check_rules_schedules(rule, key)


def _check_rules_clipping(clip: GradClip, key: str) -> None:
    for name in ("skip_above_sigma", "max_skips"):
        if (value := getattr(clip, name)) is not None:
            fix = f"a rule cannot skip a step for its own parameters. Set grad_clip.{name} instead."
            raise mistake(f"{key}.{name}", value, fix)
    if not clip.limits:
        raise mistake(key, stated(clip), "clips nothing. Give it a finite norm, or a value.")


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
