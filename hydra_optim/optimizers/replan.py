"""A new plan for an optimizer that is in use."""

from collections.abc import Mapping

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.validation import read_config
from hydra_optim.optimizers.attachment import Attachment, attachment_of, require_built
from hydra_optim.optimizers.build import build_parts
from hydra_optim.optimizers.container import Container, contain
from hydra_optim.optimizers.freezing import apply_freezing, earlier_freezes_lifted
from hydra_optim.optimizers.groups import SCHEDULED_STEP, names_of, own_attributes
from hydra_optim.optimizers.stages.stages import Stages, containers_in
from hydra_optim.optimizers.state.loading import undone_on_error
from hydra_optim.optimizers.state.takeover import take_over
from hydra_optim.planning.optimizer_wrappers import ATTACHMENT
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.resolve import plan_for
from hydra_optim.selection.examples import Example, record
from hydra_optim.selection.model.models import Model, as_module


def replan(
    optimizer: Optimizer, model: Model, cfg: object, *, example: Example | None = None
) -> None:
    """Apply `cfg` to the model as it is now, in the same optimizer object.

    Call it after you add a layer or an adapter, resize, cast or unfreeze parameters, or want a new
    lr in mid-run. Tensors that still train keep their state unless they were resized, and the
    scheduler goes on from its step. What earlier rules froze trains again, unless `cfg` freezes it
    too.

    Args:
        optimizer: What `build_optimizer` gave, or a trainer's wrapper around it.
        model: A module, or a mapping of modules and parameters.
        cfg: As for `build_optimizer`.
        example: As for `resolve`. Without one, what the last example showed still holds, unless
            the model has gained or lost parameters.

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
    old_parts = require_built(optimizer)
    first, attachment = next(iter(old_parts.items()))
    containers = containers_in(optimizer)
    for stages in containers.values():
        stages.require_training_weights("replan()")
    # Ours is the innermost. Any other is a Lookahead that the user has put around it.
    container, old_stages = containers.popitem() if attachment.contained else (None, Stages())
    assert container is None or isinstance(container, Container)

    model, loop = as_module(model), attachment.loop
    with earlier_freezes_lifted(model):
        plan = plan_for(model, read_config(cfg), record(model, example) or attachment.recording)
    _refuse_unsynchronised(plan, model)
    parts = build_parts(plan, model, loop, attachment.contained)
    stages = Stages.of(plan._config, model)
    if container is None:
        _refuse_another_kind(first, parts, stages)
    stages.continue_from(old_stages, container or first)
    fresh = contain(parts, stages, loop) if container else next(iter(parts.values()))
    restarted = take_over(fresh, container or first)

    scheduled_by_torch = any(
        "initial_lr" in group and SCHEDULED_STEP not in group for group in optimizer.param_groups
    )
    around = [(layer, c, c.steps(layer)) for layer, each in containers.items() for c in each.copies]
    added = _added_by_hand(old_parts, model)
    was_trainable = {tensor: tensor.requires_grad for tensor in model.parameters()}
    held = {each.common.optimizer: part for part, each in old_parts.items()}
    try:
        with undone_on_error(optimizer):
            apply_freezing(plan, model)
            parts = {
                name: _moved_into(held.get(name) if container else first, part)
                for name, part in parts.items()
            }
            if container is not None:
                contain(parts, stages, loop, container)
            loop.take_up(model, plan._config, len(plan.groups))
    except BaseException:
        for tensor, trainable in was_trainable.items():
            tensor.requires_grad_(trainable)
        raise

    for layer, copies, steps in around:
        copies.set_steps(layer, steps)
    if restarted:
        warn(f"The optimizer of {some(restarted)} has changed, so their state starts again.")
    if added:
        warn(
            f"replan has dropped {some(added)}, which the model does not have. To go on training "
            "such a tensor, give replan a mapping, as in {'net': model, 'scale': parameter}."
        )
    if scheduled_by_torch:
        warn("A torch scheduler still has the lrs of the old groups. Build it again after replan.")


def _added_by_hand(parts: Mapping[Optimizer, Attachment], model: nn.Module) -> list[str]:
    """The names of tensors that are neither of the old plan nor of the model."""
    in_model = set(model.parameters())
    return [
        name
        for part, attachment in parts.items()
        for weight, name in names_of(part).items()
        if name not in attachment.plans and weight not in in_model
    ]


def _refuse_unsynchronised(plan: Plan, model: nn.Module) -> None:
    for wrapper in (m for m in model.modules() if isinstance(m, DistributedDataParallel)):
        private_api.check("ddp_parameters", wrapper)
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


def _refuse_another_kind(old: Optimizer, parts: Mapping[str, Optimizer], stages: Stages) -> None:
    [first, *others] = parts.values()
    if others or stages or type(old) is not type(first):
        raise ConfigError(
            f"replan keeps the optimizer object, and this one is a plain {type(old).__name__}. It "
            "cannot change its class, or gain a second optimizer, grad_clip, lookahead or "
            "weight_average. Build a new optimizer, and load this one's state."
        )


def _moved_into(old: Optimizer | None, new: Optimizer) -> Optimizer:
    """Move the contents of `new` into `old`, so that its hooks and references to it still work."""
    if old is None or type(old) is not type(new):
        return new
    vars(old).update(own_attributes(new) | {ATTACHMENT: attachment_of(new)})
    return old
