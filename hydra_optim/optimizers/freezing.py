"""Carries out the rules' `freeze`, and remembers what it took out of training."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.config.errors import ConfigError, some, warn
from hydra_optim.config.schema import LrTransfer
from hydra_optim.config.validation import read_config
from hydra_optim.planning.plan import Plan
from hydra_optim.planning.resolve import plan_for
from hydra_optim.selection.examples import Example, record
from hydra_optim.selection.model.inventory import (
    FROZEN_BY_RULES,
    Inventory,
    Slot,
    is_frozen_by_rules,
    owner_of,
)
from hydra_optim.selection.model.models import Model, as_module


def freeze(model: Model, cfg: object, *, example: Example | None = None) -> None:
    """Apply only the rules' freezing, for trainers that wrap the model in DDP first.

    Args:
        model: A module, or a mapping of modules and parameters.
        cfg: As for `build_optimizer`.
        example: As for `resolve`.

    Raises:
        ConfigError: For a mistake in `cfg`, or if DDP has wrapped the model already.

    >>> model = nn.Linear(1, 1)
    >>> rule = {"select": {"name": "bias"}, "freeze": True}
    >>> freeze(model, {"optimizer": {"_target_": "torch.optim.SGD"}, "group": {"still": rule}})
    >>> model.bias.requires_grad
    False
    """
    # `lr_transfer` freezes nothing, and a trainer may not know its batch size yet.
    config = dataclasses.replace(read_config(cfg), lr_transfer=LrTransfer())
    apply_freezing(plan_for(model, config, record(model, example)), as_module(model))


def apply_freezing(plan: Plan, model: nn.Module) -> None:
    _warn_of_earlier_freezes(plan, model)
    tensors = plan._tensors
    changes = [name for name, entry in plan.items() if entry.frozen == tensors[name].requires_grad]
    if not changes:
        return
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ConfigError(
            f"The rules freeze or unfreeze {some(changes)}, but DDP has already chosen what to "
            "synchronise. Call hydra_optim.freeze(model, cfg) before wrapping the model."
        )
    slots = {slot.name: slot for slot in Inventory(model).slots}
    for name in changes:
        tensors[name].requires_grad_(not plan[name].frozen)
        tensors[name].grad = None
        attributes = FROZEN_BY_RULES.setdefault(owner_of(slots[name]), set())
        (attributes.add if plan[name].frozen else attributes.discard)(slots[name].attribute)


def came_frozen(plan: Plan) -> list[str]:
    """The frozen parameters about which the rules say nothing."""
    return [
        n for n, entry in plan.items() if entry.frozen and "freeze" not in entry._outcome.winners
    ]


def _warn_of_earlier_freezes(plan: Plan, model: nn.Module) -> None:
    if not (FROZEN_BY_RULES and (unruled := set(came_frozen(plan)))):
        return
    if left := [slot.name for slot in _frozen_by_rules(model) if slot.name in unruled]:
        warn(
            f"An earlier config froze {some(left)}, and this one leaves them frozen. To train "
            "them, use hydra_optim.replan or a rule with freeze: false. To keep them frozen "
            "without this warning, add a rule with freeze: true."
        )


def _frozen_by_rules(model: nn.Module) -> list[Slot]:
    slots = Inventory(model).slots
    return [slot for slot in slots if is_frozen_by_rules(slot)]


@contextlib.contextmanager
def earlier_freezes_lifted(model: nn.Module) -> Iterator[None]:
    """Inside the block, what earlier rules froze is unfrozen, so that a new config can decide."""
    tensors = [slot.parameter.tensor for slot in _frozen_by_rules(model)]
    lifted = [tensor.requires_grad_() for tensor in tensors if not tensor.requires_grad]
    try:
        yield
    finally:
        for tensor in lifted:
            tensor.requires_grad_(False)
