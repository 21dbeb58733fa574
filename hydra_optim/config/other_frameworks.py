"""Warns of other frameworks' keys in an app's config, if their settings would be lost.

An app may well apply such a key itself. So we warn only where it cannot have done that:

- Groups and the optimizer's own clipping are up to whoever builds the optimizer, which is us.
- An lr schedule is lost once our scheduler is built without one, as that sets the lr at every step.
  Schedules of weight decay and momentum go with the scheduler that ours replaces.
- A plain limit on the gradients may be for the app's loop, so only the gradients can tell.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from hydra_optim.config.schedule_validation import PRESETS_MOMENTUM
from hydra_optim.config.schema import OptimConfig, Schedule

_SECTIONS = ("optim", "optimization", "solver", "train", "training")


def _schedule_of(subject: str) -> str:
    """All of the name must be known: a `teacher_momentum_schedule` is none of ours."""
    return (
        rf"({subject})_(sched|schedules?|schedulers?|policy)"
        r"(_(type|name|cfg|config|args|kwargs|params))?"
    )


_LR = "lr|learning_rate"
_LR_SCHEDULES = {
    rf"({_LR})_(scheduler|schedule)_(type|name)|sched": "schedule.kind",
    rf"{_schedule_of(f'{_LR}|param')}|schedulers?|lr_config|lr_multiplier": "schedule",
    _schedule_of(f"(({_LR})_)?warmup|warmup_({_LR})"): "schedule.warmup",
    rf"(num_|({_LR})_)?warmup_(steps|iters|updates|ratio)": "schedule.warmup",
    rf"(num_|({_LR})_)?warmup_epochs": "schedule.warmup, as in '5 epochs'",
}
_DECAY_SCHEDULES = rf"{_schedule_of('weight_decay|wd')}|(weight_decay|wd)_end|final_wd"
_MOMENTUM_SCHEDULES = rf"{_schedule_of('momentum|mom|beta1')}|momentum_config|warmup_momentum"
_AVERAGES = r"(.*_)?(ema|teacher|momentum_encoder|target_encoder)(_.*)?"
_RULES = (
    "param_group_modifiers",  # SAM2
    "paramwise_cfg",  # mmengine
    "optim_wrapper.paramwise_cfg",
    "optim_param_groups",  # NeMo
    "param_groups",
)
_FACTORS = {
    "layer_decay": "layer_decay",  # timm
    "SOLVER.BIAS_LR_FACTOR": "lr_mult",  # detectron2
    "SOLVER.BACKBONE_MULTIPLIER": "lr_mult",
}
_ARGUMENTS = {
    "lr": ("lr", "learning_rate", "SOLVER.BASE_LR", "optimization.lr"),
    "weight_decay": ("weight_decay", "SOLVER.WEIGHT_DECAY"),
    "betas": ("opt_betas", "adam_beta1", "adam_beta2"),
    "eps": ("opt_eps", "adam_epsilon"),
}
_CLIPPING_NODES = (
    "gradient_clip",  # SAM2
    "clip_grad",  # mmengine
    "optim_wrapper.clip_grad",
    "optimizer_config.grad_clip",  # mmcv
    "SOLVER.CLIP_GRADIENTS",  # detectron2
)
# Two of the three words, since `clip_range` and `max_norm` are about other things.
_CLIPPING_WORDS = ("clip(ping)?", "grad(ient)?s?", "norm")
_CLIPPING_NAME = rf"(({'|'.join(_CLIPPING_WORDS)}|max|global|l2|val|thresh|threshold)(_|$))+"
_CLIPPING_MODES = r"(grad(ient)?_)?clip_(mode|algorithm|type)"

_ABOUT_LR = re.compile(r"lr\b|\blr|_lr|warm|cosine|plateau|anneal|step|linear|poly|cycl|sqrt")
_ABOUT_NOISE = re.compile(r"beta_|timesteps|diffus|noise|sigma")
_MOVING = re.compile(r"cosine|linear|poly|step|exponential|composite|start_value|end_value")
_OFF = ("", "none", "null", "constant", "fixed", "false", "auto")


@dataclass
class ConfigWithOwnClipping(OptimConfig):
    """A config whose app says, in a key of its own, that gradients are clipped."""

    clipping: tuple[str, float] = ("", 0.0)


def lost_in_optimizer(cfg: Mapping[Any, Any], config: OptimConfig) -> Iterator[str]:
    """A warning for each setting that only the optimizer's builder could have carried out."""
    rules = [rule for name, rule in config.group.items() if name != "no_decay"]
    for key in () if rules else _RULES:
        if _is_node(node := _peek(cfg, key)) and _is_on(node):
            yield _ignored(key, "rules under group")
    for key, effect in _FACTORS.items():
        if _number(_peek(cfg, key)) not in (0, 1) and not any(getattr(r, effect) for r in rules):
            yield _ignored(key, f"a rule under group, with {effect}")
    if ours := _lost_of_sam2s_options(cfg, config, bool(rules)):
        yield _ignored("options", ours)
    for key in () if config.clips else _CLIPPING_NODES:
        if isinstance(node := _peek(cfg, key), Mapping) and _is_on(node):
            yield _ignored(key, "grad_clip.norm or grad_clip.value")
    if isinstance(config.optimizer["_target_"], str | type):  # a function may hold its own values
        for argument, keys in _ARGUMENTS.items():
            stated = [key for key in keys if _is_on(_peek(cfg, key))]
            if stated and argument not in config.optimizer:
                yield _ignored(stated[0], f"optimizer.{argument}")


def _lost_of_sam2s_options(cfg: Mapping[Any, Any], config: OptimConfig, has_rules: bool) -> str:
    """Each option is a list of schedulers, for some parameters each. A rule is no schedule."""
    nodes = {key: _peek(cfg, f"options.{key}") for key in ("lr", "weight_decay")}
    if any(map(_is_node, nodes.values())) and not (has_rules or has_shape(config.schedule)):
        return "optimizer.lr, schedule, and rules under group"
    scheduled = {
        "schedule": has_shape(config.schedule) or _in_a_rule(cfg, "schedule"),
        "weight_decay_schedule": _is_stated(cfg, "weight_decay_schedule"),
    }
    lost = (
        ours
        for ours, node in zip(scheduled, nodes.values(), strict=True)
        if _is_node(node) and not scheduled[ours]
        if any(_MOVING.search(word.lower()) for word in _words(node, depth=4))
    )
    return " and ".join(lost)


def lost_in_scheduler(cfg: Mapping[Any, Any], schedule: object) -> Iterator[str]:
    """A warning for each value that our scheduler holds still, and another key would move."""
    for names, ours in () if has_shape(schedule) else _LR_SCHEDULES.items():
        if key := next((key for key, value in _named(cfg, names) if _is_of_lr(key, value)), None):
            ours = ours.removesuffix(".kind") if _is_node(_peek(cfg, key)) else ours
            yield f"The lr will stay constant: {_ignored(key, ours)}"
            break
    if not _is_stated(cfg, "weight_decay_schedule"):
        keys = (key for key, _ in _named(cfg, _DECAY_SCHEDULES) if key != "weight_decay_schedule")
        yield from _held_still("weight decay", next(keys, None), "weight_decay_schedule")
    cycles = isinstance(schedule, Mapping) and "cycl" in str(schedule.get("_target_")).lower()
    cycles = cycles or _peek(cfg, f"schedule.{PRESETS_MOMENTUM}") is not None
    # Self-supervised methods call the decay of their teacher's average a momentum too.
    if not (cycles or _is_stated(cfg, "option_schedules") or any(_named(cfg, _AVERAGES))):
        keys = (key for key, value in _named(cfg, _MOMENTUM_SCHEDULES) if not _is_of_average(value))
        yield from _held_still("momentum", next(keys, None), "option_schedules.momentum")


def _held_still(value: str, key: str | None, ours: str) -> Iterator[str]:
    if key:
        yield (
            f"The {value} will stay constant: {_ignored(key, ours)} If your own loop applies it, "
            "start the key's name with a word of your own, such as my_, and this warning stops."
        )


def _is_of_lr(key: str, value: object) -> bool:
    """A diffusion model's noise and a cluster's jobs have a `scheduler` too."""
    if not re.search(r"(^|\.)schedulers?$", key.lower()):
        return True
    words = " ".join(_words(value)).lower()
    return bool(_ABOUT_LR.search(words) and not _ABOUT_NOISE.search(words))


def _is_of_average(value: object) -> bool:
    words = list(_words(value))
    shares = [number for number in map(_number, words) if 0 < number <= 1]
    is_named = any(re.fullmatch(_AVERAGES, _snake_case(word)) for word in words)
    return is_named or min(shares, default=0) >= 0.99


def with_own_clipping(cfg: Mapping[Any, Any], config: OptimConfig) -> OptimConfig:
    """`config`, with a note for the loop checks if the app has a limit on the norm and we don't."""
    if config.clips or any(mode != "norm" for _, mode in _named(cfg, _CLIPPING_MODES)):
        return config
    for key, value in _named(cfg, _CLIPPING_NAME):
        words = sum(bool(re.search(word, key.lower())) for word in _CLIPPING_WORDS)
        if (limit := _number(value)) > 0 and (words > 1 or key == "training.max_norm"):
            return ConfigWithOwnClipping(**vars(config), clipping=(key, limit))
    return config


def holder_of_optimizer(cfg: Mapping[Any, Any]) -> str | None:
    """The section in which another framework's layout keeps the optimizer."""
    sections = ("optim", "optim_wrapper", "model", "trainer.optim")
    return next((key for key in sections if _is_on(_peek(cfg, f"{key}.optimizer"))), None)


def has_shape(schedule: object) -> bool:
    return schedule not in (None, Schedule("constant"))


def _ignored(key: str, ours: str) -> str:
    return (
        f"{key} is not a key of hydra_optim, so it has no effect. Write it as {ours}, or remove it."
    )


def _is_stated(cfg: Mapping[Any, Any], key: str) -> bool:
    """Whether the run or a rule has this key of ours, which may be an interpolation."""
    node = cfg.get(key)
    # The presets list its keys, as null.
    is_set = any(node[name] is not None for name in node) if isinstance(node, Mapping) else node
    return bool(is_set) or _in_a_rule(cfg, key)


def _in_a_rule(cfg: Mapping[Any, Any], key: str) -> bool:
    rules = cfg.get("group")
    return isinstance(rules, Mapping) and any(
        rule.get(key) if isinstance(rule, Mapping) else getattr(rule, key, None)
        for rule in (_written(rules, name) for name in rules)
    )


def _named(cfg: Mapping[Any, Any], names: str) -> Iterator[tuple[str, Any]]:
    """The keys that are on and match `names`, at the top or in a section about training."""
    sections = {f"{key}.": _written(cfg, key) for key in cfg if str(key).lower() in _SECTIONS}
    for prefix, node in {"": cfg, **sections}.items():
        for key in node if isinstance(node, Mapping) else ():
            if re.fullmatch(names, _snake_case(key)) and _is_on(value := _written(node, key)):
                yield f"{prefix}{key}", value


def _snake_case(name: object) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name)).lower()
    return words.replace("warm_up", "warmup")


def _peek(node: Any, path: str) -> Any:
    for name in path.split("."):
        present = isinstance(node, Mapping) and name in list(node.keys())
        node = _written(node, name) if present else None
    return node


def _written(node: Any, name: Any) -> Any:
    """None for an interpolation: resolving the app's could fail, or have effects."""
    if isinstance(node, DictConfig | ListConfig) and (
        OmegaConf.is_interpolation(node, name) or OmegaConf.is_missing(node, name)
    ):
        return None
    value = node[name]
    return None if isinstance(value, str) and (value == "???" or "${" in value) else value


def _is_node(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple | ListConfig)


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        switches = (_peek(value, key) for key in ("enabled", "ENABLED"))
        return len(value) > 0 and not any(switch is False for switch in switches)
    if isinstance(value, str):
        return value.strip().lower() not in _OFF
    if isinstance(value, int | float):
        return value > 0
    return len(value) > 0 if _is_node(value) else callable(value)


def _number(value: object) -> float:
    """0 for anything else. YAML 1.1 readers leave `1e-3` as a string."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return 0.0


def _words(value: Any, depth: int = 2) -> Iterator[str]:
    """The keys, texts, floats and class names near the top of a node."""
    if isinstance(value, functools.partial):  # what Hydra's instantiate leaves of a node
        value = value.func
    if isinstance(value, str | float):
        yield str(value)
    elif callable(value):
        yield f"{getattr(value, '__module__', '')} {getattr(value, '__name__', '')}"
    elif depth and _is_node(value):
        for name in value.keys() if isinstance(value, Mapping) else range(len(value)):
            yield str(name)
            yield from _words(_written(value, name), depth - 1)
