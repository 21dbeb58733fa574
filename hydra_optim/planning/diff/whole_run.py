"""Compares what holds for a whole run. Only a plan and an optimizer of ours show that."""

import json
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hydra_optim.config.schedule_validation import functions_in
from hydra_optim.config.schema import CURVE_KEYS, OptimConfig
from hydra_optim.planning.diff.settings import Settings, changed_settings, has_plateau
from hydra_optim.planning.optimizer_wrappers import optimizers_in
from hydra_optim.planning.planned import Planned, run_settings

_KEYS = ("schedule", *CURVE_KEYS, "weight_average")


def planned_run(config: OptimConfig, tensors: Iterable[Tensor]) -> Settings:
    run = _decoded(run_settings(config))
    if any(tensor.is_floating_point() and tensor.element_size() == 2 for tensor in tensors):
        run["weight_rounding"] = config.weight_rounding.replace("auto", "stochastic")
    # As text, a function that came as an object is only its key.
    run["the average's function"] = _functions(config.weight_average.decay)
    rules = list(config.group.values())
    run["functions"] = _functions([config.weight_decay_schedule, config.option_schedules, *rules])
    return run


def _functions(value: object) -> list[Any]:
    return [function.call for function in functions_in(value).values()]


def live_run(other: object) -> Settings:
    groups = (group for each in optimizers_in(other, "other") for group in each.param_groups)
    planned = next(filter(None, map(Planned.of, groups)), None)
    return _decoded(planned.run) if planned else {}


def _decoded(run: dict[str, str | None]) -> Settings:
    return {key: json.loads(run.get(key) or "null") for key in _KEYS}


def run_differences(mine: Settings, theirs: Settings, by_steps: bool) -> list[str]:
    """The lines that differ.

    With `by_steps`, schedules are left out, unless they have a plateau.
    """
    here, there = dict(mine), dict(theirs)
    if not by_steps:
        del here["schedule"]
    for key in ("schedule", *CURVE_KEYS, "functions") if by_steps else ():
        if has_plateau(here[key], there.get(key)):
            there.setdefault(key, "no plateau that can be compared")
        else:
            del here[key]
    return [f"{key}: {here[key]} here, {there[key]} there" for key in changed_settings(here, there)]
