"""A new plan for an optimizer that is in use."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.optimizers.build import build_parts
from hydra_optim.optimizers.freezing import apply_freezing, earlier_freezes_lifted
from hydra_optim.optimizers.groups import own_attributes, parameters
from hydra_optim.optimizers.lookahead import Lookahead
from hydra_optim.optimizers.loop_checks import checks_of
from hydra_optim.optimizers.state.by_name import undone_on_error
from hydra_optim.optimizers.state.format import ROUNDING_STEP, SCHEDULED_STEP
from hydra_optim.optimizers.state.joint import GroupOrder
from hydra_optim.optimizers.state.transfer import take_over
from hydra_optim.optimizers.step import Container
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.resolve import resolve
from hydra_optim.planning.traits import algorithm
from hydra_optim.selection.model.models import Model, as_module


def replan(optimizer: Optimizer, model: Model, cfg: object) -> None:
    """Apply `cfg` to the model as it is now, in the same optimizer object.

    This is the answer to a new layer or adapter, an unfreeze, and a new lr in mid-run. Tensors that
    still train keep their state, and the scheduler goes on from its step. What earlier rules froze
    trains again, unless `cfg` freezes it too.

    Args:
        optimizer: What `build_optimizer` gave, or a trainer's wrapper around it.
        model: A module, or a mapping of modules and parameters.
        cfg: As for `build_optimizer`.

    Raises:
        ConfigError: For a mistake in `cfg`; if a plain optimizer would need another class or a
            container; if DDP would not synchronise what is to train. Nothing has changed then.

    >>> import hydra_optim
    >>> model = nn.Sequential(nn.Linear(2, 2))
    >>> optimizer = hydra_optim.build_optimizer(model, hydra_optim.compose("group=none"))
    >>> replan(optimizer, model.append(nn.Linear(2, 1)), hydra_optim.compose("group=none"))
    >>> optimizer.param_groups[0]["param_names"]
    ['0.weight', '0.bias', '1.weight', '1.bias']
    """
    checks = checks_of(optimizer) if isinstance(optimizer, Optimizer) else None
    if checks is None:
        raise mistake("optimizer", optimizer, "expected the optimizer that build_optimizer gave.")
    containers: list[Any] = [layer for layer in layers(optimizer) if "_parts" in vars(layer)]
    for each in containers:
        each._require_training_weights("replan()")
    # Any others are a Lookahead that the user has put around ours.
    container = next((each for each in containers if each._checks is checks), None)
    old_parts = [layer for layer in layers(optimizer) if "_attachment" in vars(layer)]

    model = as_module(model)
    with earlier_freezes_lifted(model):
        plan = resolve(model, cfg)
    _refuse_unsynchronised(plan, model)
    parts, stages = build_parts(plan, model, checks, contained=container is not None)
    if container is None:
        _refuse_another_kind(old_parts[0], parts, stages)

    started = [part for part in old_parts if not vars(part)["_attachment"].blanks.only_template]
    restarted = [name for part in parts.values() for name in take_over(part, started)]
    for part in parts.values():
        if masters := stages["masters"]:
            masters.widen_state(part)
        elif container is not None and container._masters:
            container._masters.narrow_state(part)
    fresh = {name: vars(part)["_attachment"] for name, part in parts.items()}
    scheduled_by_torch = any(
        "initial_lr" in group and SCHEDULED_STEP not in group for group in optimizer.param_groups
    )
    counts = [(each, copies, copies.steps(each)) for each in containers for copies in each._copies]
    was_trainable = {tensor: tensor.requires_grad for tensor in model.parameters()}
    held = {vars(part)["_attachment"].common.optimizer: part for part in old_parts}
    if container is None:
        held = dict.fromkeys(parts, old_parts[0])
    try:
        with undone_on_error(optimizer):
            apply_freezing(plan, model)
            parts = {name: _moved_into(held.get(name), part) for name, part in parts.items()}
            if container is not None:
                _refill(container, parts, stages)
            checks.replanned(container or old_parts[0], model, plan._config)
    except BaseException:
        for tensor, trainable in was_trainable.items():
            tensor.requires_grad_(trainable)
        raise

    for name, part in parts.items():
        attachment = vars(part)["_attachment"]
        attachment.stacked = fresh[name].stacked
        attachment.common, attachment.blanks.only_template = fresh[name].common, False
        attachment.plans, attachment.roles = fresh[name].plans, fresh[name].roles
    for each, old, steps in counts:
        for copies in (copies for copies in each._copies if copies.key == old.key):
            kept = (weight for weight in parameters(each) if weight in old.tensors)
            copies.tensors = {weight: copies.fitted(old.tensors[weight], weight) for weight in kept}
            copies.set_steps(each, steps)
    if restarted:
        warn(f"Changed optimizer, so state starts again: {some(restarted)}.")
    if scheduled_by_torch:
        warn("A torch scheduler holds the old groups' lrs. Build it again after replan.")


def _refuse_unsynchronised(plan: Plan, model: nn.Module) -> None:
    for wrapper in (m for m in model.modules() if isinstance(m, DistributedDataParallel)):
        late = set(wrapper.parameters()).difference(wrapper._module_parameters)
        late -= {
            p
            for name, p in wrapper.module.named_parameters()
            if name in wrapper.parameters_to_ignore
        }
        if names := [
            name for name in plan if not plan[name].frozen and plan._tensors[name] in late
        ]:
            raise ConfigError(
                f"DDP wrapped the model before it had {some(names)}, and would not synchronise "
                "them. Wrap the model again, and give replan the new wrapper."
            )


def _refuse_another_kind(old: Optimizer, parts: dict[str, Any], stages: dict[str, Any]) -> None:
    [first, *others] = parts.values()
    if others or any(stages.values()) or not _is_same_class(old, first):
        raise ConfigError(
            f"replan keeps the optimizer object, and this one is a plain {type(old).__name__}. It "
            "cannot change its class, or gain a second optimizer, grad_clip, lookahead, "
            "weight_average or master weights. Build a new optimizer, and load this one's state."
        )


def _is_same_class(old: Optimizer, new: Optimizer) -> bool:
    """Or the subclass that rounds stochastically, unless a trainer holds the old class's step."""
    related = algorithm(old) == algorithm(new) and type(old).__name__ == type(new).__name__
    return type(old) is type(new) or (related and "step" not in vars(old))


def _moved_into(old: Optimizer | None, new: Optimizer) -> Optimizer:
    """`old` with the contents of `new`, so that its hooks and all who hold it stay right."""
    if old is None or not _is_same_class(old, new):
        return new
    attributes = own_attributes(new)
    attributes |= {
        k: vars(old)[k] for k in attributes.keys() & vars(old) & {ROUNDING_STEP, "generator"}
    }
    vars(old).pop(ROUNDING_STEP, None)
    vars(old).update(attributes)
    old.__class__ = type(new)
    return old


def _refill(container: Container, parts: dict[str, Optimizer], stages: dict[str, Any]) -> None:
    if (clipping := container._clipping) and stages["clipping"]:
        clipping.config, stages["clipping"] = stages["clipping"].config, clipping  # and its count
    vars(container).update({f"_{name}": stage for name, stage in stages.items()})
    vars(container).pop("optimizer", None)
    container._parts, container._order = parts, GroupOrder()
    container.__class__ = Lookahead if stages["slow"] else Container
    container._mark_groups()
