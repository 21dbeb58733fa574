"""Builds the optimizer that a plan describes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import OptimConfig, Schedule
from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers import fused
from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.clipping import Clipping
from hydra_optim.optimizers.engines import check_for_fsdp1, obstacle
from hydra_optim.optimizers.freezing import apply_freezing
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.kernel_choice import torch_flags
from hydra_optim.optimizers.lookahead import Lookahead
from hydra_optim.optimizers.loop_checks import LoopChecks
from hydra_optim.optimizers.master_weights import MasterWeights
from hydra_optim.optimizers.matrices import stacked_names
from hydra_optim.optimizers.rounding import half_dtypes, set_up_rounding
from hydra_optim.optimizers.state.format import run_settings
from hydra_optim.optimizers.step import Container
from hydra_optim.optimizers.weight_copies import Average, SlowWeights
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.planned import Planned
from hydra_optim.planning.resolve import resolve
from hydra_optim.planning.targets import Target
from hydra_optim.planning.traits import Traits, holds, traits_of
from hydra_optim.selection.model.models import Model, as_module


def build_optimizer(model: Model, cfg: object) -> Optimizer:
    """The optimizer that `cfg` describes for `model`. Also applies the rules' freezing.

    Args:
        model: A module, or a mapping of modules and parameters, whose keys start their names.
        cfg: An app's whole config, as a `DictConfig`, a dict or an `OptimConfig`.

    Raises:
        ConfigError: For a mistake in `cfg`, or a class that cannot work on this model.

    >>> import hydra_optim
    >>> optimizer = build_optimizer(nn.Linear(2, 2), hydra_optim.compose("optimizer=sgd"))
    >>> [(group["name"], group["weight_decay"]) for group in optimizer.param_groups]
    [('default', 0.0001), ('no_decay', 0.0)]
    """
    plan, model = resolve(model, cfg), as_module(model)
    checks = LoopChecks(model, plan._config, len(plan.groups))
    parts, stages = build_parts(plan, model, checks)
    apply_freezing(plan, model)
    if len(parts) == 1 and not any(stages.values()):
        [optimizer] = parts.values()
        vars(optimizer).setdefault("skipped_steps", 0)
        return optimizer
    container = Container.__new__(Lookahead if stages["slow"] else Container)
    Container.__init__(container, parts, checks=checks, **stages)
    return container


def build_parts(
    plan: Plan, model: nn.Module, checks: LoopChecks, contained: bool = False
) -> tuple[dict[str, Optimizer], dict[str, Any]]:
    """The user's optimizers, and the stages that a container would run around them."""
    config = plan._config
    parts = {name: _build_part(name, plan, model) for name in plan._targets}
    stages = _stages(config, parts)
    contained = contained or any(stages.values()) or len(parts) > 1
    for name, part in parts.items():
        _check_company(part, name, plan, contained)
        check_for_fsdp1(part, config)
        set_up_rounding(part, config.weight_rounding)
        if _follows_torch(part):
            attached = Attachment(part, Planned(name, run=run_settings(config)), checks, contained)
            attached.plans = {key: entry for key, entry in plan.items() if entry.optimizer == name}
            attached.roles = config.roles
            attached.counts_on_fp32 = config.weight_rounding != "nearest" and not half_dtypes(part)
            if traits_of(part).steps_each_matrix:
                attached.stacked = stacked_names(model)
            for group in part.param_groups:  # under FSDP1, a tensor's own shape is its piece's
                group["param_shapes"] = [plan[member].shape for member in group["param_names"]]
        else:
            warn(f"{type(part).__name__} saves state in its own way: by position, not by name.")
    return parts, stages


def _stages(config: OptimConfig, parts: dict[str, Optimizer]) -> dict[str, Any]:
    clip, rounding, average = config.grad_clip, config.weight_rounding, config.weight_average
    masters = None
    if rounding == "master" and any(map(half_dtypes, parts.values())):
        masters = MasterWeights()
        for part in parts.values():
            masters.widen_state(part)
    return {
        "clipping": None if clip.norm is None and clip.value is None else Clipping(clip),
        "slow": None if config.lookahead.k is None else SlowWeights(config.lookahead, rounding),
        "average": None if average.decay is None else Average(average),
        "masters": masters,
    }


def _check_company(part: Optimizer, name: str, plan: Plan, contained: bool) -> None:
    """Refuse a class that cannot work with what else the config asks for."""
    config, target, fix = plan._config, plan._targets[name], None
    clips = config.grad_clip.norm or config.grad_clip.value
    timed = any(group.freeze_until or group.freeze_from is not None for group in plan.groups)
    masters = config.weight_rounding == "master" and half_dtypes(part)
    if traits_of(part).needs_closure and (clips or len(plan._targets) > 1):
        fix = "evaluates the model itself, so it cannot go with grad_clip or other optimizers."
    elif masters and getattr(part, "is_second_order", False):
        fix = "differentiates through the weights themselves, not masters. Keep the model in fp32."
    elif (contained or timed) and not _follows_torch(part):
        fix = (
            "has neither torch's hooks nor its state format, so it cannot go with grad_clip, "
            "lookahead, weight_average, master weights, timed freezes or other optimizers."
        )
    if fix:
        raise mistake(f"{target.key}._target_", target.path, fix)


def _build_part(name: str, plan: Plan, model: nn.Module) -> Optimizer:
    target = plan._targets[name]
    plans = [group for group in plan.groups if group.optimizer == name]
    groups = [_param_group(group, plan._tensors) for group in plans]
    names = [name for group in plans for name in group.param_names]
    tensors = [plan._tensors[name] for name in names]
    _check_shards(target, target.traits, plan, names)
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = not {m._parameters.get("weight") for m in embeddings if m.sparse}.isdisjoint(tensors)
    target = dataclasses.replace(target, factory=fused.adapt_target(target.factory))
    flags = torch_flags(target.factory, target.arguments, groups, tensors, sparse)
    stochastic = plan._config.weight_rounding in ("auto", "stochastic")
    if target.path.startswith("hydra_optim.") and target.arguments.get("backend", "auto") == "auto":
        # apex only rounds to the nearest.
        flags |= (
            {"backend": "native"} if stochastic and any(t.dtype in HALF for t in tensors) else {}
        )
    optimizer = target.build(groups, **flags)
    _check_shards(target, traits_of(optimizer), plan, names)  # a factory shows its class only now
    _check_groups(optimizer, target, plans)
    _check_lrs_reach(optimizer, plans, plan._config)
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
    if fix := obstacle(target.name, traits, tensors, zero=False):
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


def _check_lrs_reach(optimizer: Optimizer, plans: list[GroupPlan], config: OptimConfig) -> None:
    name, traits, first = type(optimizer).__name__, traits_of(optimizer), plans[0]
    ignores_lr = holds(traits.ignores_lr, optimizer)
    switches = [s for s in (traits.ignores_lr, traits.sets_own_step_size) if isinstance(s, str)]
    fix = (
        f"Turn off its {switches[0]}." if switches else "For that, use an optimizer such as AdamW."
    )
    other = next((p for p in plans if (p.lr, p.schedule) != (first.lr, first.schedule)), None)
    if other and (ignores_lr or holds(traits.sets_own_step_size, optimizer)):
        warn(
            f"{name} sets its own step size, so the groups {first.name!r} and {other.name!r} will "
            f"not train at the ratio of their lrs. {fix}"
        )
    elif ignores_lr and (first.schedule or config.schedule) not in (None, Schedule("constant")):
        warn(f"{name} sets its own step size, and will not follow the schedule. {fix}")
