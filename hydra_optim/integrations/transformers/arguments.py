"""The training arguments that the config replaces, and what the config has in their place."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import transformers
from omegaconf import OmegaConf

from hydra_optim.config.schema import OptimConfig, Schedule
from hydra_optim.config.store import PRESETS
from hydra_optim.planning.targets import Target, read_target

REPLACED = {
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "optim": "optimizer",
    "optim_args": "optimizer",
    "adafactor": "optimizer",  # before version 5
    "optim_target_modules": "a rule's optimizer",
    "lr_scheduler_type": "schedule",
    "lr_scheduler_kwargs": "schedule",
    "warmup_steps": "schedule.warmup",
    "warmup_ratio": "schedule.warmup",
}
"""Each argument, and the key that takes its place."""

SCHEDULED = "scheduled"

_OUR_WORDS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "constant_with_warmup": "constant",
    "polynomial": "poly",
    "reduce_lr_on_plateau": "plateau",
    "warmup_stable_decay": "wsd",
}


def main_target(config: OptimConfig) -> Target:
    return read_target(config.optimizer, "optimizer")


def with_curves_marked(config: OptimConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizer's options, with `SCHEDULED` for each that a curve replaces."""
    curves = set(config.option_schedules)
    if "momentum" in curves and not main_target(config).takes("momentum"):
        curves.add("beta1")
    marked = {name: SCHEDULED if name in curves else value for name, value in options.items()}
    if betas := marked.get("betas"):
        numbered = enumerate(betas, start=1)
        marked["betas"] = [SCHEDULED if f"beta{n}" in curves else beta for n, beta in numbered]
    return marked


def in_config(config: OptimConfig) -> dict[str, Any]:
    """What the config has for each argument. None where it has nothing of the kind."""
    target = main_target(config)
    schedule: Any = config.schedule or Schedule("constant")
    options = with_curves_marked(config, {name: target.setting(name) for name in ("betas", "eps")})
    betas = [None if beta == SCHEDULED else beta for beta in options["betas"] or (None, None)]
    is_ours = isinstance(schedule, Schedule)
    return dict.fromkeys(REPLACED) | {
        "learning_rate": target.setting("lr"),
        "weight_decay": target.setting("weight_decay") or 0.0,
        "adam_beta1": betas[0],
        "adam_beta2": betas[1] if len(betas) > 1 else None,
        "adam_epsilon": None if options["eps"] == SCHEDULED else options["eps"],
        "optim": target.name,
        "lr_scheduler_type": schedule.kind if is_ours else name_of(schedule["_target_"]),
        "warmup_steps": schedule.warmup if is_ours else None,
        "warmup_ratio": schedule.warmup if is_ours else None,
    }


def unused(args: Any, config: OptimConfig, settled: Collection[str] = ()) -> Iterator[str]:
    """A warning for each argument that someone chose and the config contradicts."""
    ours, own, usual = in_config(config), defaults(type(args)), defaults()
    for name, key in REPLACED.items():
        value = getattr(args, name, None)
        value = getattr(value, "value", value)
        if name in settled or value is None or _agree(value, ours[name]):
            continue
        instead = "" if ours[name] is None else f" The run uses {ours[name]}."
        if not _same(value, own.get(name)):
            yield (
                f"{name}={value} in the training arguments is not used. Set {key} instead.{instead}"
            )
        elif not _same(value, usual.get(name)) and not is_chosen(key, config):
            confirm = f", or confirm it with {name}={ours[name]} in the training arguments"
            yield (
                f"{type(args).__name__} has {name}={value} by default, which is not used.{instead} "
                f"Set {key}{confirm if isinstance(ours[name], float | int) else ''}."
            )


def is_chosen(key: str, config: OptimConfig) -> bool:
    """Whether the config has something at `key` that its presets did not put there."""
    section, _, option = key.partition(".")
    if section == "schedule":
        return config.schedule not in (None, Schedule("constant"))
    node = config.optimizer
    if not option:
        return main_target(config).name != "AdamW"
    if option not in node:
        return False
    presets: Iterator[Any] = map(OmegaConf.load, PRESETS.glob("optimizer/*.yaml"))
    # A node that lacks some of a preset's keys was written by hand.
    origins = (p for p in presets if p["_target_"] == node["_target_"] and set(p) <= set(node))
    return all(preset.get(option) != node[option] for preset in origins)


def defaults(cls: Any = transformers.TrainingArguments) -> dict[str, Any]:
    found = {}
    for field in dataclasses.fields(cls):
        make = field.default_factory
        found[field.name] = field.default if make is dataclasses.MISSING else make()
    return found


def own_fields(args: Any) -> dict[str, Any]:
    """The arguments that a subclass adds, if they are set."""
    names = defaults(type(args)).keys() - defaults().keys() - REPLACED.keys()
    return {name: value for name in sorted(names) if (value := getattr(args, name, None))}


@contextlib.contextmanager
def temporarily_set(owner: object, **values: object) -> Iterator[None]:
    """In place, since the Trainer, its callbacks and the user all hold the same object."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values.keys() & attributes.keys()}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


def name_of(target: object) -> str:
    if isinstance(target, str):
        return target
    named: Any = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}.{named.__qualname__}"


def _same(value: object, default: object) -> bool:
    return bool(value == default or not (value or default))


def _agree(theirs: object, ours: object) -> bool:
    if isinstance(theirs, str) and isinstance(ours, str):
        return _OUR_WORDS.get(theirs, theirs) == ours.lower()
    return theirs == ours
