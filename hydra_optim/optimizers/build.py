"""Builds the optimizer that a plan describes."""

import dataclasses
import math
from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.kernels.tensors import is_sharded
from hydra_optim.optimizers import fused
from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.clipping import Clipping
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.kernel_choice import torch_flags
from hydra_optim.optimizers.lookahead import Lookahead
from hydra_optim.optimizers.loop_checks import LoopChecks
from hydra_optim.optimizers.state.format import run_settings
from hydra_optim.optimizers.step import Container
from hydra_optim.optimizers.weight_copies import SlowWeights
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.resolve import resolve
from hydra_optim.planning.targets import Target
from hydra_optim.planning.traits import Traits, traits_of
from hydra_optim.selection.models import Model, as_module


def build_optimizer(model: Model, cfg: object) -> Optimizer:
    """The optimizer that `cfg` describes for `model`. Also applies the rules' freezing."""
    model = as_module(model)
    plan = resolve(model, cfg)
    config = plan._config
    parts = {name: _build_part(name, target, plan, model) for name, target in plan._targets.items()}
    clip = config.grad_clip
    clipping = None if clip.norm is None and clip.value is None else Clipping(clip)
    slow = None if config.lookahead.k is None else SlowWeights(config.lookahead)
    contained = bool(clipping or slow or len(parts) > 1)
    timed = any(group.freeze_until or group.freeze_from is not None for group in plan.groups)
    checks = LoopChecks(model, config, len(plan.groups))

    for name, part in parts.items():
        target = plan._targets[name]
        if traits_of(part).needs_closure and (clipping or len(parts) > 1):
            fix = "evaluates the model itself, so it cannot go with grad_clip or other optimizers."
            raise mistake(f"{target.key}._target_", target.path, fix)
        if _follows_torch(part):
            Attachment(part, Planned(name, run=run_settings(config)), checks, contained)
        elif contained or timed:
            fix = (
                "has neither torch's hooks nor its state format, so it cannot go with "
                "grad_clip, lookahead, timed freezes or other optimizers."
            )
            raise mistake(f"{target.key}._target_", target.path, fix)
        else:
            warn(f"{type(part).__name__} saves state in its own way: by position, not by name.")

    _apply_freezing(plan, model)
    if not contained:
        [optimizer] = parts.values()
        vars(optimizer).setdefault("skipped_steps", 0)
        return optimizer
    container = Container.__new__(Lookahead if slow else Container)
    Container.__init__(container, parts, checks=checks, clipping=clipping, slow=slow)
    return container


def freeze(model: Model, cfg: object) -> None:
    """Apply only the rules' freezing, for trainers that wrap the model in DDP first."""
    model = as_module(model)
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
    names = [name for group in plans for name in group.param_names]
    tensors = [plan._tensors[name] for name in names]
    _check_shards(target, target.traits, plan, names)
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = not {m._parameters.get("weight") for m in embeddings if m.sparse}.isdisjoint(tensors)
    target = dataclasses.replace(target, factory=fused.adapt_target(target.factory))
    flags = torch_flags(target.factory, target.arguments, groups, tensors, sparse)
    optimizer = target.build(groups, **flags)
    _check_shards(target, traits_of(optimizer), plan, names)  # a factory shows its class only now
    _check_groups(optimizer, target, plans)
    if sparse and "fused" not in target.arguments:  # a factory may have chosen it
        for group in optimizer.param_groups:
            if group.get("fused"):
                group["fused"] = None
    return optimizer


def _follows_torch(optimizer: Optimizer) -> bool:
    """False for third parties' wrappers, which skip `Optimizer.__init__` or nest their state."""
    has_hooks = "_optimizer_state_dict_post_hooks" in vars(optimizer)
    return has_hooks and {"state", "param_groups"} <= optimizer.state_dict().keys()


def _check_shards(target: Target, traits: Traits, plan: Plan, names: list[str]) -> None:
    tensors = [plan._tensors[name] for name in names]
    sharded = set(map(is_sharded, tensors))
    flattened = any(plan._tensors[name].shape != plan[name].shape for name in names)
    if (
        (traits.needs_whole_tensors and (True in sharded or flattened))
        or (traits.needs_tensor_norms and flattened)
        or (traits.needs_one_tensor_kind and len(sharded) > 1)
    ):
        fix = f"{target.name} cannot work on sharded tensors. Use DDP, or AdamW or SGD."
        raise mistake(f"{target.key}._target_", target.path, fix)


def _param_group(group: GroupPlan, tensors: Mapping[str, Tensor]) -> Group:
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
    readable = {*optimizer.defaults, *target.traits.group_options}
    for plan in plans:
        for option, value in plan.options.items():
            if option not in readable and (
                option in target.signature or not target.takes_any_argument
            ):
                raise ConfigError(
                    f"options.{option}={value!r} in {some(f'group.{r}' for r in plan.rules)}: "
                    f"{target.name} cannot vary this by group. Set {target.key}.{option} instead."
                )
