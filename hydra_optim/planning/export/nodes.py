"""The config's nodes for a live optimizer's class and for what goes around it."""

import json
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError
from hydra_optim.config.schedule_validation import PRESETS_MOMENTUM
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.targets import reads_groups, signature_of
from hydra_optim.planning.traits import traits_of
from hydra_optim.selection.model.patterns import lineage

_FACTORIES = {"FusedLAMB": "fused_lamb", "FusedNovoGrad": "fused_novograd"}
_CLIPPING = {"max_norm": "norm", "norm_type": "norm_type", "clip_value": "value"}


def optimizer_node(optimizer: Optimizer, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `optimizer` node: the lr, the weight decay, and the settings that are not defaults."""
    path = _public_path(optimizer)
    factory = pkgutil.resolve_name(path)
    signature, node = signature_of(factory)[0], {"_target_": path}
    if reads_groups(factory):
        given = {key: settings[key] for key in ("lr", *settings) if key not in signature}
        node |= {key: as_data(value) for key, value in given.items() if value is not None}
        if not node.get("weight_decay"):
            node.pop("weight_decay", None)
    for name in dict.fromkeys(("lr", "weight_decay", *signature)):
        if name in settings and name in signature:
            value = as_data(settings[name])
            if name in ("lr", "weight_decay") or value != as_data(signature[name].default):
                node[name] = value
    return node


def _public_path(optimizer: Optimizer) -> str:
    """The shortest path that imports the class or, for one of ours, its public equivalent."""
    if factory := _FACTORIES.get(str(traits_of(optimizer).same_as)):
        return f"hydra_optim.optimizers.fused.{factory}"
    cls = next(c for c in type(optimizer).__mro__ if not c.__module__.startswith("hydra_optim."))
    packages = cls.__module__.split(".")
    for count in range(1, len(packages) + 1):
        package = ".".join(packages[:count])
        if getattr(pkgutil.resolve_name(package), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    raise ConfigError(
        f"A config cannot name {cls.__qualname__}, because it cannot be imported. "
        "Define it at the top level of a module. If all it adds is clipping, as detectron2's "
        "classes do, export its base class over the same param_groups, and set grad_clip."
    )


def run_nodes(optimizers: list[Optimizer]) -> dict[str, Any]:
    """The keys that hold for a whole run, as far as the optimizers know them."""
    first, *others = map(_run_nodes, optimizers)
    if different := [k for other in others for k in first | other if first.get(k) != other.get(k)]:
        raise ConfigError(
            f"These optimizers differ in {different[0]}, but a config has only one such setting "
            "for all its optimizers. Export them one by one."
        )
    return first


def _run_nodes(optimizer: Optimizer) -> dict[str, Any]:
    group = optimizer.param_groups[0]
    run = (Planned.of(group) or Planned()).run
    nodes = {key: json.loads(text) for key, text in run.items() if text}
    if curve := nodes.get("option_schedules", {}).pop(PRESETS_MOMENTUM, None):
        nodes["schedule"] = nodes.get("schedule", {}) | {PRESETS_MOMENTUM: curve}
    if "lookahead_k" in group:  # timm's
        k, alpha = group["lookahead_k"], group["lookahead_alpha"]
        nodes["lookahead"] = {"k": k, "alpha": alpha, "slow_init": "first_sync"}
    for layer in layers(optimizer):
        if ("hydra_optim", "Lookahead") in lineage(type(layer)):
            nodes["lookahead"] = {key: getattr(layer, key) for key in ("k", "alpha", "slow_init")}
        if limits := getattr(layer, "clip_grad_kwargs", None):  # mmengine's wrapper
            nodes["grad_clip"] = {
                ours: float(limits[key]) for key, ours in _CLIPPING.items() if key in limits
            }
    return nodes


def as_data(value: Any) -> Any:
    """The value in YAML's types, if YAML has one for it."""
    if isinstance(value, tuple | list):
        return [as_data(item) for item in value]
    return value.tolist() if hasattr(value, "dtype") else value  # torch's and numpy's
