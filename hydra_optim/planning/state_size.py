"""The bytes of an optimizer's own state: by formula for the usual classes, and else observed."""

import importlib.util
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hydra_optim.config.schema import OptimConfig
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.state_probe import Sample, observed_bytes
from hydra_optim.planning.targets import Target

_FUSED = "hydra_optim.optimizers.fused.factories."
_AS_KERNEL = {
    f"{_FUSED}fused_adam": "adam",
    f"{_FUSED}fused_sgd": "sgd",
    f"{_FUSED}fused_lamb": "apex_lamb",
    f"{_FUSED}fused_novograd": "apex_novograd",
}
_COUNTER = 4  # bytes


class WeightKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_off_muon: bool


def state_bytes(
    target: Target, groups: Sequence[tuple[GroupPlan, Counter[WeightKind]]], config: OptimConfig
) -> int | None:
    """The bytes of a target's state. `groups` counts the kinds of weight in each of its groups."""
    total, samples = 0, list[Sample]()
    for group, weights in groups:
        options = group.options | _momentum_from_a_curve(target, group, config)
        for weight, count in weights.items():
            if _depends_on_apex(target, weight, config):
                return None
            if formula := _formula(target, options, weight):
                moments, scalars = formula
                size = math.prod(weight.shape) * weight.dtype.itemsize
                total += count * (moments * size + scalars)
            else:
                settings = {"lr": group.lr, "weight_decay": group.weight_decay, **options}
                samples.append(Sample(settings, weight.shape, weight.dtype, count))
    return observed_bytes(target, samples) if samples else total


def _formula(target: Target, options: dict[str, Any], weight: WeightKind) -> tuple[int, int] | None:
    """How many tensors like the weight it keeps, and the bytes of its scalars."""

    def is_on(option: str) -> bool:
        return bool(options.get(option, target.setting(option)))

    match _AS_KERNEL.get(target.path) or target.traits.kernel or target.path:
        case "adam":
            return 2 + is_on("amsgrad"), _COUNTER
        case "sgd":
            return int(is_on("momentum")), 0
        case "lion":
            return 1, 0
        case "apex_lamb":
            return 2, _COUNTER
        case "apex_novograd":
            return 1, _COUNTER + max(4, weight.dtype.itemsize)
        case "timm_lamb" | "timm.optim.adahessian.Adahessian":
            return 2, 0
        case "timm_novograd":
            return 1, 4 + 4 * is_on("amsgrad")
        case "timm.optim.muon.Muon":
            is_adaptive = options.get("algo", target.arguments.get("algo")) == "adamuon"
            return (2, _COUNTER) if weight.is_off_muon or is_adaptive else (1, 0)
        case "torch.optim._muon.Muon":
            return 1, 0
    return None


def _momentum_from_a_curve(target: Target, group: GroupPlan, config: OptimConfig) -> dict[str, Any]:
    """A curve may turn on a momentum that the config leaves at 0, and with it a buffer."""
    curves = {*config.option_schedules, *(group.option_schedules or ())}
    return {"momentum": 0.9} if "momentum" in curves and target.takes("momentum") else {}


def _depends_on_apex(target: Target, weight: WeightKind, config: OptimConfig) -> bool:
    """apex keeps other dtypes beside half-precision weights, if the build finds that it can run."""
    backend = target.arguments.get("backend", "auto")
    if target.path not in _AS_KERNEL or weight.dtype.itemsize > 2 or backend == "native":
        return False
    may_choose = config.weight_rounding == "nearest" and importlib.util.find_spec("apex")
    return backend == "apex" or bool(may_choose)
