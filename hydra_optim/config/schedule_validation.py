"""Checks schedules and curves, as far as that needs neither the run's length nor the optimizer."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake, number, parse
from hydra_optim.config.schema import (
    DECAYING_KINDS,
    WHOLE_RUN,
    Curve,
    Duration,
    GivenFunction,
    OptimConfig,
    Rule,
    Schedule,
    Stage,
)

Limits = Mapping[str, float]
"""As `parsing.number` takes them."""

SHARE: Limits = {"min": 0}
AVERAGES_DECAY: Limits = {"min": 0, "max": 1}

PRESETS_MOMENTUM = "_momentum_"
"""The curve that `schedule=one_cycle` carries, since a preset cannot write outside its own node.

Among the option schedules it keeps this name: it yields to the user's own, and to a class that has
no momentum.
"""

_KINDS_WITH_A_FLOOR = ("constant", *DECAYING_KINDS, "inverse_sqrt", "multistep", "plateau")
_KINDS_THAT_READ = {
    "power": ("poly",),
    **dict.fromkeys(("cooldown", "cooldown_shape"), ("wsd",)),
    "timescale": ("inverse_sqrt",),
    **dict.fromkeys(("milestones", "drop_every"), ("multistep",)),
    "gamma": ("multistep", "plateau"),
    **dict.fromkeys(("mode", "patience"), ("plateau",)),
    "stages": ("stages",),
    "extend": DECAYING_KINDS,
    "decay_from_start": (*DECAYING_KINDS, "inverse_sqrt"),
    "cycles": (*DECAYING_KINDS, "constant", "multistep", "stages", "curve"),
    **dict.fromkeys(("points", "between", "function"), ("curve",)),
    **dict.fromkeys(("end_ratio", "min_lr"), _KINDS_WITH_A_FLOOR),
}
_KEY_REQUIRED_BY = {
    "wsd": ("cooldown",),
    "multistep": ("milestones", "drop_every"),
    "stages": ("stages",),
}
_KEYS_BESIDE_STAGES = ("stages", "cycles", "every", "count_from", "own_clock")
_HAS_OWN_KEY = {"lr": "schedule", "weight_decay": "weight_decay_schedule"}


class RunSchedules(NamedTuple):
    """All that moves over time for the whole run."""

    lr: Schedule | dict[str, Any] | None = None
    """A dict if it has a `_target_`."""
    weight_decay: Schedule | None = None
    options: dict[str, Curve] | None = None
    average_decay: Curve | None = None
    functions: dict[str, GivenFunction] | None = None
    """Those that rules were given as objects, by the text that their groups carry."""
    batch_ratio: float = 1.0
    """The average's decay is raised to this."""

    @classmethod
    def of(cls, config: OptimConfig) -> "RunSchedules":
        decay = config.weight_average.decay
        return cls(
            config.schedule,
            config.weight_decay_schedule,
            config.option_schedules,
            decay if isinstance(decay, Curve) else None,
            functions_in(config.group),
            config.lr_transfer.batch_ratio,
        )


def take_presets_momentum(raw: dict[str, Any]) -> None:
    if isinstance(node := raw["schedule"], dict) and (curve := node.pop(PRESETS_MOMENTUM, None)):
        own = raw["option_schedules"] or {}
        raw["option_schedules"] = {PRESETS_MOMENTUM: curve} | own if isinstance(own, dict) else own


def read_lr_schedule(node: Any) -> Schedule | dict[str, Any] | None:
    if not (isinstance(node, dict) and node.get("_target_") is not None):
        return _read(node, "schedule")
    # The constant preset is the blank that a `_target_` is added to.
    if (kind := node.get("kind")) not in (None, "constant"):
        fix = "a kind cannot go with a _target_. Add the _target_ to schedule=constant."
        raise mistake("schedule.kind", kind, fix)
    return {name: value for name, value in node.items() if value is not None and name != "kind"}


def read_decay_schedule(node: Any) -> Schedule | None:
    if (schedule := _read(node, "weight_decay_schedule")) is not None:
        _check_decay_schedule(schedule, "weight_decay_schedule")
    return schedule


def check_curves(config: OptimConfig) -> None:
    _check_option_curves(config.option_schedules, "option_schedules")
    if isinstance(decay := config.weight_average.decay, Curve):
        check_curve(decay, "weight_average.decay", AVERAGES_DECAY)


def check_rules_schedules(rule: Rule, key: str) -> None:
    if rule.schedule is not None:
        _check_schedule(rule.schedule, f"{key}.schedule")
    if rule.weight_decay_schedule is not None:
        _check_schedule(rule.weight_decay_schedule, f"{key}.weight_decay_schedule")
        _check_decay_schedule(rule.weight_decay_schedule, f"{key}.weight_decay_schedule")
    _check_option_curves(rule.option_schedules or {}, f"{key}.option_schedules")


def limits_of(option: str) -> Limits:
    """The range of an optimizer's option, as far as its name tells."""
    if re.fullmatch(r"beta\d", option):
        return {"min": 0, "below": 1}
    if option in ("momentum", "dampening", "rho", PRESETS_MOMENTUM):
        return {"min": 0, "max": 1}
    return {"min": 0} if option == "eps" else {}


def check_curve(curve: Curve | Schedule, key: str, limits: Limits) -> None:
    if (curve.points is None) == (curve.function is None):
        raise ConfigError(f"{key} needs either {key}.points or {key}.function, and not both.")
    if curve.points is None:
        if curve.between != Curve.between:
            raise mistake(
                f"{key}.between", curve.between, "has no effect on a function. Remove it."
            )
        return
    for when, value in curve.points:
        number(value, f"{key}.points at {named(when)}", limits)
        if curve.between == "exponential" and value <= 0:
            fix = "an exponential curve never reaches 0. Give a value above 0."
            raise mistake(f"{key}.points at {named(when)}", value, fix)
    for (first, _), (second, _) in itertools.pairwise(curve.points):
        (then, unit), (now, other_unit) = _in_its_unit(first), _in_its_unit(second)
        if unit == other_unit and now <= then:
            raise out_of_order(key, first, second)


def named(when: Duration) -> str:
    if isinstance(when, float):
        return f"{when * 100:g}%"
    return f"step {when}" if isinstance(when, int) else when


def out_of_order(key: str, first: Duration, second: Duration, run: str = "") -> ConfigError:
    return ConfigError(
        f"{key}.points: {named(second)} is listed after {named(first)}, but does not come later"
        f"{run}. Put the points in order."
    )


def functions_in(value: object) -> dict[str, GivenFunction]:
    if isinstance(value, GivenFunction):
        return {repr(value): value}
    if isinstance(value, Rule | Schedule | Stage | Curve):
        value = vars(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {text: function for item in items for text, function in functions_in(item).items()}


def _in_its_unit(when: Duration) -> tuple[float, type]:
    when = 1.0 if when == WHOLE_RUN else when
    return float(when.split()[0]) if isinstance(when, str) else when, type(when)


def _check_option_curves(curves: Mapping[str, Curve], key: str) -> None:
    for name, curve in curves.items():
        if name == "betas":
            raise ConfigError(f"{key}.betas: a curve moves one number. Name beta1 or beta2.")
        if own_key := _HAS_OWN_KEY.get(name):
            raise ConfigError(
                f"{key}.{name} would give all its groups one value, whatever the rules say. Write "
                f"it as {key.replace('option_schedules', own_key)}, with kind: curve. The values "
                f"are then shares of each group's own {name}."
            )
        check_curve(curve, f"{key}.{name}", limits_of(name))


def _read(node: Any, key: str) -> Schedule | None:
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
        if name == "own_clock" and key != "schedule":
            fix = "all schedules count the same steps. Set it once, as schedule.own_clock."
            raise mistake(f"{key}.{name}", value, fix)
        if kind == "stages" and name not in _KEYS_BESIDE_STAGES:
            fix = "a schedule of stages does not read this. Set it in each stage's own schedule."
            raise mistake(f"{key}.{name}", value, fix)
        if kind not in (kinds := _KINDS_THAT_READ.get(name, (kind,))):
            fix = f"has no effect on kind {kind!r}, only on {', '.join(kinds)}. Set it to null."
            raise mistake(f"{key}.{name}", value, fix)
    required = _KEY_REQUIRED_BY.get(kind, ())
    if required and not any(getattr(schedule, name) for name in required):
        needed = " or ".join(f"{key}.{name}" for name in required)
        raise mistake(f"{key}.kind", kind, f"needs {needed}.")
    if schedule.milestones and schedule.drop_every:
        raise ConfigError(f"{key} has both milestones and drop_every. Set one to null.")
    if schedule.end_ratio is not None and schedule.min_lr is not None:
        raise ConfigError(
            f"{key} has two floors, end_ratio={schedule.end_ratio} and min_lr={schedule.min_lr}. "
            "Set one to null."
        )
    if schedule.mult_above_min and schedule.min_lr is None:
        raise mistake(f"{key}.mult_above_min", True, f"needs {key}.min_lr.")
    if kind == "plateau" and (schedule.gamma or 0) >= 1:
        raise mistake(f"{key}.gamma", schedule.gamma, "must be below 1.")
    if kind == "curve":
        check_curve(schedule, key, SHARE)
    for name in ("timescale", "every", "drop_every"):
        if getattr(schedule, name) == 0:
            raise mistake(f"{key}.{name}", 0, "must be above 0.")
    for index, stage in enumerate(stages := schedule.stages or ()):
        address = f"{key}.stages.{index}"
        if stage.steps == 0:
            raise mistake(f"{address}.steps", 0, "must be above 0.")
        if stage.steps is None and index < len(stages) - 1:
            raise ConfigError(
                f"{address}.steps is required: only the last stage may be open-ended."
            )
        _check_schedule(stage.schedule, f"{address}.schedule")


def _check_decay_schedule(schedule: Schedule, key: str) -> None:
    if schedule.min_lr is not None:
        raise mistake(f"{key}.min_lr", schedule.min_lr, "is for learning rates. Use end_ratio.")
    if schedule.kind in (*DECAYING_KINDS, "inverse_sqrt") and schedule.end_ratio is None:
        fix = (
            f"needs {key}.end_ratio, the last weight decay divided by the first. For example, 10 "
            "takes a decay of 0.04 to 0.4."
        )
        raise mistake(f"{key}.kind", schedule.kind, fix)
    for index, stage in enumerate(schedule.stages or ()):
        _check_decay_schedule(stage.schedule, f"{key}.stages.{index}.schedule")
