"""Builds the optimizer that a plan describes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers import fused
from hydra_optim.optimizers.attachment import attached
from hydra_optim.optimizers.clipping import Clipped
from hydra_optim.optimizers.combining import Combined
from hydra_optim.optimizers.fused import kernels
from hydra_optim.optimizers.fusing import FusedGuard, kernel_arguments
from hydra_optim.optimizers.lookahead import Lookahead
from hydra_optim.optimizers.naming import Naming
from hydra_optim.optimizers.pausing import TimedFreeze
from hydra_optim.optimizers.placeholders import Placeholders
from hydra_optim.optimizers.watchdog import Watchdog
from hydra_optim.optimizers.wrapper import needs_closure
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.resolve import resolve
from hydra_optim.planning.targets import GROUP_ONLY_OPTIONS, Target

# These take norms or products over a whole tensor; on a shard they fail or are silently off.
_NOT_FOR_SHARDS = ("AdamP", "SGDP", "Adafactor", "Adahessian", "NvNovoGrad", "Muon", "LBFGS")
# These are right on FSDP2's tensors, but not on the flat pieces of FSDP1 and ZeRO-3.
_LAYERWISE = ("lamb", "lars", "novograd")


def build_optimizer(model: nn.Module, cfg: object) -> Optimizer:
    """The optimizer that `cfg` describes for `model`. Also applies the rules' freezing."""
    plan = resolve(model, cfg)
    config = plan._config
    parts = {name: _build_part(name, target, plan, model) for name, target in plan._targets.items()}
    clips = config.grad_clip.norm is not None or config.grad_clip.value is not None
    timed = any(group.freeze_until or group.freeze_from is not None for group in plan.groups)
    for name, part in parts.items():
        target = plan._targets[name]
        if needs_closure(part) and (clips or len(parts) > 1):
            fix = "evaluates the model itself, so it cannot go with grad_clip or other optimizers."
            raise mistake(f"{target.key}._target_", target.path, fix)
        if not attached(part, Naming):
            if clips or timed or len(parts) > 1 or config.lookahead.k is not None:
                fix = (
                    "has neither torch's hooks nor its state format, so it cannot go with "
                    "grad_clip, lookahead, timed freezes or other optimizers."
                )
                raise mistake(f"{target.key}._target_", target.path, fix)
            warn(f"{type(part).__name__} saves state in its own way: by position, not by name.")
            _apply_freezing(plan, model)
            return part

    optimizer = Combined(parts) if len(parts) > 1 else next(iter(parts.values()))
    if (k := config.lookahead.k) is not None:
        optimizer = Lookahead(optimizer, k, config.lookahead.alpha, config.lookahead.slow_init)
    if clips:  # outermost, so that Lookahead does not count a step that clipping skips
        optimizer = Clipped(optimizer, config.grad_clip)
    Watchdog(model, config, len(plan.groups)).attach(optimizer)
    if timed:
        TimedFreeze().attach(optimizer)
    _apply_freezing(plan, model)
    return optimizer


def freeze(model: nn.Module, cfg: object) -> None:
    """Apply only the rules' freezing, for trainers that wrap the model in DDP first."""
    _apply_freezing(resolve(model, cfg), model)


def _apply_freezing(plan: Plan, model: nn.Module) -> None:
    tensors = plan._tensors
    changes = [name for name, entry in plan.items() if entry.frozen == tensors[name].requires_grad]
    if changes and any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ConfigError(
            f"The rules freeze or unfreeze {some(changes)}, but DDP has already chosen what to "
            "synchronise. Call hydra_optim.freeze(model, cfg) before wrapping the model."
        )
    for name in changes:
        tensors[name].requires_grad_(not plan[name].frozen)
        tensors[name].grad = None


def _build_part(name: str, target: Target, plan: Plan, model: nn.Module) -> Optimizer:
    plans = [group for group in plan.groups if group.optimizer == name]
    groups = [_param_group(group, plan._tensors) for group in plans]
    tensors = {tensor for group in groups for tensor in group["params"]}
    _check_shards(target, plan, [name for group in plans for name in group.param_names])
    sparse = any(
        isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for module in model.modules()
        if module._parameters.get("weight") in tensors
    )
    target = dataclasses.replace(target, factory=fused.adapt_target(target.factory))
    optimizer = target.build(groups, **kernel_arguments(target, groups, sparse))
    _check_groups(optimizer, target, plans)
    if sparse and "fused" not in target.arguments:  # a factory may have chosen it
        for group in optimizer.param_groups:
            if group.get("fused"):
                group["fused"] = None

    if not _follows_torch(optimizer):
        return optimizer
    Naming(optimizer, name, model, plan._config)
    Placeholders(optimizer)
    if any(group.get("fused") for group in optimizer.param_groups):
        FusedGuard().attach(optimizer)
    return optimizer


def _follows_torch(optimizer: Optimizer) -> bool:
    """False for third parties' wrappers, which skip `Optimizer.__init__` or nest their state."""
    has_hooks = "_optimizer_state_dict_post_hooks" in vars(optimizer)
    return has_hooks and {"state", "param_groups"} <= optimizer.state_dict().keys()


def _check_shards(target: Target, plan: Plan, names: list[str]) -> None:
    tensors = [plan._tensors[name] for name in names]
    sharded = set(map(kernels.is_sharded, tensors))
    flattened = any(plan._tensors[name].shape != plan[name].shape for name in names)
    if (
        (target.name in _NOT_FOR_SHARDS and (True in sharded or flattened))
        or (flattened and any(word in target.name.lower() for word in _LAYERWISE))
        or (target.name == "Lamb" and len(sharded) > 1)  # timm's takes one norm over them all
    ):
        fix = f"{target.name} cannot work on sharded tensors. Use DDP, or AdamW or SGD."
        raise mistake(f"{target.key}._target_", target.path, fix)


def _param_group(group: GroupPlan, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {"params": [tensors[name] for name in group.param_names], **group.as_param_group()}


def _check_groups(optimizer: Optimizer, target: Target, plans: list[GroupPlan]) -> None:
    if [group.get("name") for group in optimizer.param_groups] != [plan.name for plan in plans]:
        fix = "regroups the parameters that it is given, which would discard the rules."
        raise mistake(f"{target.key}._target_", target.path, fix)
    asked, default = target.setting("lr"), getattr(optimizer, "defaults", {}).get("lr")
    if isinstance(default, float) and asked and not math.isclose(default, asked):
        warn(
            f"{target.name} turns lr={asked:g} into {default:g}, but its groups get the plan's lr."
        )
    readable = {*optimizer.defaults, *GROUP_ONLY_OPTIONS.get(target.name, ())}
    for plan in plans:
        for option, value in plan.options.items():
            if option not in readable and (
                option in target.signature or not target.takes_any_argument
            ):
                raise ConfigError(
                    f"options.{option}={value!r} in {some(f'group.{r}' for r in plan.rules)}: "
                    f"{target.name} cannot vary this by group. Set {target.key}.{option} instead."
                )
