"""Builds the optimizer that a plan describes."""

import dataclasses
import math
from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import OptimConfig, Schedule
from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers import fused
from hydra_optim.optimizers.attachment import Attachment
from hydra_optim.optimizers.container import contain
from hydra_optim.optimizers.freezing import apply_freezing
from hydra_optim.optimizers.groups import Group, tensors_in
from hydra_optim.optimizers.part import attach, follow_tensors
from hydra_optim.optimizers.sharding import sharding_of
from hydra_optim.optimizers.stages import master_weights
from hydra_optim.optimizers.stages.stages import Stages
from hydra_optim.optimizers.state.format import describe
from hydra_optim.optimizers.training_loop import TrainingLoop
from hydra_optim.optimizers.update.class_step import torch_flags
from hydra_optim.optimizers.update.matrices import stacked_names
from hydra_optim.optimizers.update.rounding import check_rounding
from hydra_optim.planning.groups import GroupPlan
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.planned import Planned, run_settings
from hydra_optim.planning.resolve import resolve
from hydra_optim.planning.targets import Target
from hydra_optim.planning.traits import Traits, holds, traits_of
from hydra_optim.selection.examples import Example
from hydra_optim.selection.model.models import Model, WeakModel, as_module


def build_optimizer(model: Model, cfg: object, *, example: Example | None = None) -> Optimizer:
    """The optimizer that `cfg` describes for `model`. Also applies the rules' freezing.

    Args:
        model: A module, or a mapping of modules and parameters, whose keys start their names.
        cfg: An app's whole config, as a `DictConfig`, a dict or an `OptimConfig`.
        example: As for `resolve`.

    Raises:
        ConfigError: For a mistake in `cfg`, or a class that cannot work on this model.

    >>> import hydra_optim
    >>> optimizer = build_optimizer(nn.Linear(2, 2), hydra_optim.compose("optimizer=sgd"))
    >>> [(group["name"], group["weight_decay"]) for group in optimizer.param_groups]
    [('default', 0.0001), ('no_decay', 0.0)]
    """
    plan, model = resolve(model, cfg, example=example), as_module(model)
    loop, stages = TrainingLoop(), Stages.of(plan._config, model)
    loop.take_up(model, plan._config, len(plan.groups))
    contained = bool(stages) or len(plan._targets) > 1 or _has_masters(plan)
    parts = build_parts(plan, model, loop, contained)
    apply_freezing(plan, model)
    return contain(parts, stages, loop) if contained else next(iter(parts.values()))


def build_parts(
    plan: Plan, model: nn.Module, loop: TrainingLoop, contained: bool
) -> dict[str, Optimizer]:
    """The user's optimizers, set up to be ours. `replan` gets its own from here too."""
    parts = {name: _build_part(name, plan, model) for name in plan._targets}
    for name, part in parts.items():
        _check_company(part, name, plan, contained)
        attachment = _attachment_for(part, name, plan, model, loop, contained)
        if not contained:
            vars(part).setdefault("skipped_steps", 0)
        if not _follows_torch(part):
            if half := {str(w.dtype).removeprefix("torch.") for w in _half_weights(plan)}:
                check_rounding(part, attachment, sorted(half))
            warn(
                f"{type(part).__name__} saves state in its own way, so its checkpoints load by "
                "position and not by parameter name. Resume with the same model and the same rules."
            )
            continue
        for group in part.param_groups:
            describe(group, part, attachment.common)
            # From the plan, since an engine may have given a tensor the shape of its piece.
            group["param_shapes"] = [plan[member].shape for member in group["param_names"]]
        attach(part, attachment)
        if _has_masters(plan):
            master_weights.count_steps(part, more=0)
        # Do not keep the facts for the next step: at `replan`, the loop has the old model.
        attachment.facts_of_state, attachment.facts = follow_tensors(part), None
    return parts


def _attachment_for(
    part: Optimizer, name: str, plan: Plan, model: nn.Module, loop: TrainingLoop, contained: bool
) -> Attachment:
    entries = (entry for entry in part.state.values() if isinstance(entry, dict))
    initial_keys = frozenset(key for entry in entries for key in entry)
    return Attachment(
        loop,
        Planned(name, run=run_settings(plan._config)),
        contained,
        plans={key: entry for key, entry in plan.items() if entry.optimizer == name},
        roles=plan._config.roles,
        recording=plan._findings.recording if plan._findings else None,
        stacked=stacked_names(model) if traits_of(part).steps_each_matrix else frozenset(),
        rounding=plan._config.weight_rounding,
        initial_keys=initial_keys,
        has_begun=bool(initial_keys),
    )


def _half_weights(plan: Plan) -> list[Tensor]:
    weights = (plan._tensors[name] for group in plan.groups for name in group.param_names)
    return [weight for weight in weights if weight.dtype in HALF]


def _has_masters(plan: Plan) -> bool:
    return plan._config.weight_rounding == "master" and bool(_half_weights(plan))


def _check_company(part: Optimizer, name: str, plan: Plan, contained: bool) -> None:
    """Refuse a class that cannot work together with the rest of the config."""
    config, target, fix = plan._config, plan._targets[name], None
    clips = config.clips or config.grad_clip.is_on
    timed = any(group.freeze_until or group.freeze_from is not None for group in plan.groups)
    if traits_of(part).needs_closure and (clips or len(plan._targets) > 1):
        fix = (
            "this class evaluates the model itself, so it cannot be used with grad_clip or with "
            "other optimizers. Remove those, or choose another class."
        )
    elif (contained or timed) and not _follows_torch(part):
        fix = (
            "this class has neither torch's hooks nor its state format, so it cannot be used with "
            "grad_clip, lookahead, weight_average, master weights, timed freezes or other "
            "optimizers. Remove those, or choose another class."
        )
    if fix:
        raise mistake(f"{target.key}._target_", target.path, fix)


def _build_part(name: str, plan: Plan, model: nn.Module) -> Optimizer:
    target = plan._targets[name]
    plans = [group for group in plan.groups if group.optimizer == name]
    groups = [_param_group(group, plan._tensors) for group in plans]
    tensors, sharding = tensors_in(groups), sharding_of(groups, WeakModel(model))
    sharding.check_config(plan._config, tensors)

    def check_shards(traits: Traits) -> None:
        if fix := sharding.obstacle(target.name, traits, tensors):
            raise mistake(f"{target.key}._target_", target.path, fix)

    check_shards(target.traits)
    target = dataclasses.replace(target, factory=fused.adapt_target(target.factory))
    flags = torch_flags(target.factory, target.arguments, groups, tensors)
    stochastic = plan._config.weight_rounding in ("auto", "stochastic")
    if target.path.startswith("hydra_optim.") and target.arguments.get("backend", "auto") == "auto":
        # apex only rounds to the nearest.
        flags |= (
            {"backend": "native"} if stochastic and any(t.dtype in HALF for t in tensors) else {}
        )
    optimizer = target.build(groups, **flags)
    check_shards(traits_of(optimizer))  # a factory shows its class only now
    _check_groups(optimizer, target, plans)
    _check_lrs_reach(optimizer, plans, plan._config)
    return optimizer


def _follows_torch(optimizer: Optimizer) -> bool:
    """False for third parties' wrappers, which skip `Optimizer.__init__` or nest their state."""
    has_hooks = any(name.endswith("_hooks") and "state_dict" in name for name in vars(optimizer))
    return has_hooks and {"state", "param_groups"} <= optimizer.state_dict().keys()


def _param_group(group: GroupPlan, tensors: Mapping[str, Tensor]) -> Group:
    return {"params": [tensors[name] for name in group.param_names], **group.as_param_group()}


def _check_groups(optimizer: Optimizer, target: Target, plans: list[GroupPlan]) -> None:
    if [group.get("name") for group in optimizer.param_groups] != [plan.name for plan in plans]:
        fix = (
            "this class regroups the parameters that it is given, which would discard the rules. "
            "Choose a class that keeps its param groups."
        )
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
