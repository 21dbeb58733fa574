"""The targets of the `fused*` presets: apex's arguments and maths, with or without apex."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.optimizers.fused import availability
from hydra_optim.optimizers.fused.apex import subclass_named
from hydra_optim.optimizers.fused.arguments import (
    WHOLE_OPTIMIZER,
    as_groups,
    check_arguments,
    check_group,
    parameters_of,
)
from hydra_optim.optimizers.fused.native import NativeLamb, NativeNovoGrad
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.part import check_steps
from hydra_optim.optimizers.update.class_step import torch_flags

log = logging.getLogger(__name__)

Arguments = dict[str, Any]


def fused_adam(
    params: Iterable[Any],
    *,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
    capturable: bool = False,
    master_weights: bool = False,
    backend: str = "auto",
) -> Optimizer:
    """apex's `FusedAdam`, or torch's `AdamW` (`Adam` without `adam_w_mode`)."""
    return _build("FusedAdam", _native_adam, **locals())


def fused_sgd(
    params: Iterable[Any],
    *,
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    wd_after_momentum: bool = False,
    materialize_master_grads: bool = True,
    set_grad_none: bool = False,
    backend: str = "auto",
) -> Optimizer:
    """apex's `FusedSGD`, or torch's `SGD`."""
    if nesterov and (momentum == 0 or dampening != 0):
        raise ConfigError(
            f"optimizer.momentum={momentum!r}, dampening={dampening!r}: Nesterov needs a momentum "
            "above 0 and no dampening. For SGD without Nesterov, use optimizer=fusedmomentum."
        )
    return _build("FusedSGD", _native_sgd, **locals())


def fused_lamb(
    params: Iterable[Any],
    *,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    amsgrad: bool = False,
    adam_w_mode: bool = True,
    grad_averaging: bool = True,
    set_grad_none: bool = True,
    max_grad_norm: float | None = 1.0,
    use_nvlamb: bool = False,
    backend: str = "auto",
) -> Optimizer:
    """apex's `FusedLAMB`, or our own LAMB."""
    return _build("FusedLAMB", _native_lamb, **locals())


def fused_novograd(
    params: Iterable[Any],
    *,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    reg_inside_moment: bool = False,
    grad_averaging: bool = True,
    norm_type: int = 2,
    init_zero: bool = False,
    set_grad_none: bool = True,
    backend: str = "auto",
) -> Optimizer:
    """apex's `FusedNovoGrad`, or our own NovoGrad."""
    return _build("FusedNovoGrad", _native_novograd, **locals())


def _build(
    name: str,
    native: Callable[[list[Group], Arguments], Optimizer],
    params: Iterable[Any],
    **arguments: Any,
) -> Optimizer:
    groups = as_groups(params)
    check_arguments(arguments)
    for group in groups:
        check_group(group, arguments)
    for options in (arguments, *groups):
        if "betas" in options:
            options["betas"] = tuple(float(beta) for beta in options["betas"])
    backend = arguments.pop("backend")
    obstacle = _obstacle_to_apex(name, backend, parameters_of(groups))
    if obstacle is None:
        log.info("%s runs on apex.", name)
        optimizer: Optimizer = subclass_named(name)(groups, **arguments)
        return optimizer
    if backend == "apex":
        raise ConfigError(f"optimizer.backend='apex': {obstacle} Or use optimizer.backend=native.")
    optimizer = native(groups, arguments)
    if optimizer.defaults.get("fused"):
        check_steps(optimizer)
    log.info("%s runs natively, as %s: %s", name, type(optimizer).__name__, obstacle)
    return optimizer


def _obstacle_to_apex(name: str, backend: str, params: list[torch.Tensor]) -> str | None:
    if backend == "native":
        return "the config says so."
    if backend == "auto" and not availability.has_gpu():
        return "there is no GPU for apex."  # Without importing apex to find that out.
    return availability.missing_part() or availability.unsuitable(name, params)


def _native_adam(groups: list[Group], arguments: Arguments) -> Optimizer:
    _require(groups, arguments, "bias_correction", True)
    adam = torch.optim.AdamW if arguments["adam_w_mode"] else torch.optim.Adam
    options = _pick(arguments, "lr", "betas", "eps", "weight_decay")
    return adam(groups, **options, **torch_flags(adam, options, groups, parameters_of(groups)))


def _native_sgd(groups: list[Group], arguments: Arguments) -> Optimizer:
    _require(groups, arguments, "wd_after_momentum", False)
    options = _pick(arguments, "lr", "momentum", "dampening", "weight_decay", "nesterov")
    flags = torch_flags(torch.optim.SGD, options, groups, parameters_of(groups))
    return torch.optim.SGD(groups, **options, **flags)


def _native_lamb(groups: list[Group], arguments: Arguments) -> Optimizer:
    return NativeLamb(groups, *_settings_and_defaults(arguments))


def _native_novograd(groups: list[Group], arguments: Arguments) -> Optimizer:
    return NativeNovoGrad(groups, *_settings_and_defaults(arguments))


def _settings_and_defaults(arguments: Arguments) -> tuple[Arguments, Arguments]:
    settings = WHOLE_OPTIMIZER & arguments.keys()
    no_effect = {"amsgrad", "set_grad_none"}
    defaults = [name for name in arguments if name not in settings | no_effect]
    return _pick(arguments, *sorted(settings)), _pick(arguments, *defaults)


def _require(groups: list[Group], arguments: Arguments, name: str, value: bool) -> None:
    if any(group.get(name, arguments[name]) != value for group in groups):
        raise ConfigError(
            f"optimizer.{name}={not value}: only apex has this, and the native back end is in use. "
            "Remove it, or set optimizer.backend=apex."
        )


def _pick(arguments: Arguments, *names: str) -> Arguments:
    return {name: arguments[name] for name in names}
