"""Checks of apex's arguments, which apex itself mostly takes on trust."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hydra_optim.config.errors import ConfigError


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _are_betas(value: Any) -> bool:
    pair = isinstance(value, list | tuple) and len(value) == 2
    return pair and all(_is_number(beta) and 0 <= beta < 1 for beta in value)


_Check = tuple[Callable[[Any], bool], str]
_AMOUNT: _Check = (lambda value: _is_number(value) and value >= 0, "Give a number, 0 or more.")
_SWITCH: _Check = (lambda value: value in (False, True), "Give true or false.")
_NO_GRAPHS: _Check = (
    lambda value: not value,
    "With this option, apex needs each lr as a tensor, and leaves master weights out of "
    "checkpoints. Remove it. For CUDA graphs, use optimizer=adamw +optimizer.capturable=true.",
)
_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(("lr", "weight_decay", "eps", "momentum", "dampening"), _AMOUNT),
    **dict.fromkeys(("bias_correction", "grad_averaging", "init_zero", "nesterov"), _SWITCH),
    **dict.fromkeys(("adam_w_mode", "use_nvlamb", "reg_inside_moment"), _SWITCH),
    **dict.fromkeys(("wd_after_momentum", "set_grad_none"), _SWITCH),
    "betas": (_are_betas, "Give two numbers, each at least 0 and below 1."),
    "norm_type": (lambda value: value in (0, 2), "Give 2, or 0 for the maximum norm."),
    "max_grad_norm": (
        lambda value: value is None or (_is_number(value) and value > 0),
        "Give a number above 0, or null for no clipping.",
    ),
    "amsgrad": (
        lambda value: not value,
        "apex has no AMSGrad. Use optimizer=adamw +optimizer.amsgrad=true.",
    ),
    "capturable": _NO_GRAPHS,
    "master_weights": _NO_GRAPHS,
    "backend": (lambda value: value in ("auto", "apex", "native"), "Give auto, apex or native."),
}

WHOLE_OPTIMIZER = frozenset(
    {
        *("adam_w_mode", "adagrad_w_mode", "reg_inside_moment", "wd_after_momentum"),
        *("max_grad_norm", "use_nvlamb", "backend"),
    }
)
"""Arguments that apex reads once, and silently ignores in a group."""


def check_arguments(arguments: Mapping[str, Any], where: str = "optimizer.") -> None:
    for name, value in arguments.items():
        if name in _CHECKS and not _CHECKS[name][0](value):
            raise ConfigError(f"{where}{name}={value!r}: {_CHECKS[name][1]}")


def check_group(group: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """Check a group's own options, given the optimizer's arguments."""
    where = f"Group {group['name']!r}, option " if "name" in group else "A group's option "
    check_arguments(group, where)
    for name in sorted(WHOLE_OPTIMIZER & group.keys() & arguments.keys()):
        if group[name] != arguments[name]:
            raise ConfigError(
                f"{where}{name}={group[name]!r}: this option holds for a whole optimizer, where it "
                f"is {arguments[name]!r}. Set optimizer.{name}, or give the rule its own "
                "`optimizer`."
            )


def as_groups(params: Iterable[Any]) -> list[dict[str, Any]]:
    """What torch's optimizers take as `params`, as groups whose lists can be read twice."""
    items = list(params)
    if not items or not isinstance(items[0], dict):
        return [{"params": items}]
    for group in items:
        one = hasattr(group["params"], "requires_grad")
        group["params"] = [group["params"]] if one else list(group["params"])
    return items


def parameters_of(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    entries = (entry for group in groups for entry in group["params"])
    return [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
