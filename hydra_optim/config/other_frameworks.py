"""Other frameworks' keys, in a config that comes to us whole, for settings that would be lost.

An app may well carry out a key itself, so each kind is reported only where it cannot have:

- Groups and the optimizer's own clipping are up to whoever builds the optimizer, which is us.
- A schedule is lost once our scheduler is built without one, as that sets the lr at every step.
- A plain limit on the gradients may be for the app's loop, so only the gradients can tell.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from hydra_optim.config.schema import OptimConfig, Schedule

_SCHEDULES = {
    "scheduler": "schedule",  # lightning-hydra-template, DeepSpeed
    "lr_scheduler": "schedule",  # torchtune, torchtitan, fairseq
    "param_scheduler": "schedule",  # mmengine
    "lr_config": "schedule",  # mmcv
    "lr_multiplier": "schedule",  # detectron2's lazy configs
    "lr_schedule": "schedule",
    "optim.sched": "schedule",  # NeMo
    "sched": "schedule.kind",  # timm
    "lr_scheduler_type": "schedule.kind",  # transformers
    "SOLVER.LR_SCHEDULER_NAME": "schedule.kind",  # detectron2
    "warmup_steps": "schedule.warmup",  # transformers
    "warmup_ratio": "schedule.warmup",
    "warmup_epochs": "schedule.warmup, as in '5 epochs'",  # timm
    "warmup_updates": "schedule.warmup",  # fairseq
    "training.warmup_steps": "schedule.warmup",  # torchtitan
}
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
_CLIPPING_LIMITS = (
    "max_grad_norm",  # transformers
    "clip_grad",  # timm
    "clip_grad_norm",  # torchtune
    "gradient_clipping",  # DeepSpeed
    "gradient_clip_val",  # Lightning
    "gradient_clip",
    "training.max_norm",  # torchtitan
    "optimization.clip_norm",  # fairseq
    "clip_norm",
)
_CLIPPING_MODES = ("clip_mode", "gradient_clip_algorithm")

_ABOUT_LR = re.compile(r"lr\b|\blr|_lr|warm|cosine|plateau|anneal|step|linear|poly|cycl|sqrt")
_ABOUT_NOISE = re.compile(r"beta_|timesteps|diffus|noise|sigma")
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
    sam2_options = any(_is_node(_peek(cfg, f"options.{k}")) for k in ("lr", "weight_decay"))
    if sam2_options and not (rules or has_shape(config.schedule)):
        yield _ignored("options", "optimizer.lr, schedule, and rules under group")
    for key in () if _clips(config) else _CLIPPING_NODES:
        if isinstance(node := _peek(cfg, key), Mapping) and _is_on(node):
            yield _ignored(key, "grad_clip.norm or grad_clip.value")
    if isinstance(config.optimizer["_target_"], str | type):  # a function may hold its own values
        for argument, keys in _ARGUMENTS.items():
            stated = [key for key in keys if _is_on(_peek(cfg, key))]
            if stated and argument not in config.optimizer:
                yield _ignored(stated[0], f"optimizer.{argument}")


def lost_in_scheduler(cfg: Mapping[Any, Any]) -> str | None:
    """The warning for a scheduler that has no schedule, if the config has one by another name."""
    for key, ours in _SCHEDULES.items():
        if _is_on(value := _peek(cfg, key)):
            words = " ".join(_words(value)).lower()
            # A diffusion model's noise and a cluster's jobs have a `scheduler` too.
            if key != "scheduler" or (_ABOUT_LR.search(words) and not _ABOUT_NOISE.search(words)):
                return f"The lr will stay constant: {_ignored(key, ours)}"
    return None


def with_own_clipping(cfg: Mapping[Any, Any], config: OptimConfig) -> OptimConfig:
    """`config`, with a note for the loop checks if the app has a limit on the norm and we don't."""
    if not _clips(config) and all(str(_peek(cfg, k)) in ("None", "norm") for k in _CLIPPING_MODES):
        for key in _CLIPPING_LIMITS:
            if (limit := _number(_peek(cfg, key))) > 0:
                return ConfigWithOwnClipping(**vars(config), clipping=(key, limit))
    return config


def holder_of_optimizer(cfg: Mapping[Any, Any]) -> str | None:
    """The section in which another framework's layout keeps the optimizer."""
    sections = ("optim", "optim_wrapper", "model", "trainer.optim")
    return next((key for key in sections if _is_on(_peek(cfg, f"{key}.optimizer"))), None)


def has_shape(schedule: object) -> bool:
    return schedule not in (None, Schedule("constant"))


def _ignored(key: str, ours: str) -> str:
    return f"{key} is not our key, so it has no effect. Write it as {ours}, or remove it."


def _clips(config: OptimConfig) -> bool:
    return bool(config.grad_clip.norm or config.grad_clip.value)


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
    """The keys, texts and class names near the top of a node."""
    if isinstance(value, functools.partial):  # what Hydra's instantiate leaves of a node
        value = value.func
    if isinstance(value, str):
        yield value
    elif callable(value):
        yield f"{getattr(value, '__module__', '')} {getattr(value, '__name__', '')}"
    elif depth and _is_node(value):
        for name in value.keys() if isinstance(value, Mapping) else range(len(value)):
            yield str(name)
            yield from _words(_written(value, name), depth - 1)
