"""Parameters that a trainer trains and that are not in its model, such as those of a loss."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.errors import some
from hydra_optim.optimizers.groups import parameters
from hydra_optim.selection.model.wrappers import unwrap


class OutsideParameters:
    """Each is named after the trainer's attribute that holds it, as in `loss.classifier.weight`.

    The Trainer looks after its model alone, so clearing, averaging and saving these is left to us.
    """

    def __init__(self) -> None:
        self.module = nn.Module()
        self._can_train = True
        self._cleared_at: int | None = None
        self._holders: set[str] = set()  # kept, since a rule may have frozen all that one holds
        private_api.check("module_tree", self.module)

    def find(
        self, trainer: Any, model: nn.Module, trained: Collection[Tensor], can_train: bool
    ) -> None:
        """FSDP and DeepSpeed cannot train them, since they step only what they have sharded."""
        self._can_train = can_train
        inside = set(model.parameters())
        missing = [p for p in trained if p not in inside and p.requires_grad]
        self.module = nn.Module()
        for name, value in vars(trainer).items() if missing or self._holders else ():
            if (part := _without(value, inside)) is None:
                continue
            held = {part} if isinstance(part, Tensor) else set(part.parameters())
            if name in self._holders or not held.isdisjoint(missing):
                self._holders.add(name)
                _add(self.module, f"trainer_{name}" if hasattr(model, name) else name, part)
                missing = [p for p in missing if p not in held]
        for index, weight in enumerate(missing):
            _add(self.module, f"outside_{index}", weight)

    def beside(self, model: nn.Module) -> nn.Module:
        """The model with these as more children. Its own names and methods stay as they are."""
        if not self:
            return model
        both = _shallow_copy(unwrap(model, {}))
        both._modules.update(self.module._modules)
        both._parameters.update(self.module._parameters)
        return both

    def __bool__(self) -> bool:
        return self._can_train and bool(self.module._modules or self.module._parameters)

    def begin(self) -> None:
        self._cleared_at = None
        for weight in self._shared():
            distributed.broadcast(weight.detach(), 0)

    def before(self, step: int, optimizer: Optimizer) -> list[str]:
        """Call before each forward pass. Gives a warning if `replan` has dropped some."""
        if step == self._cleared_at:
            return []
        self._cleared_at = step
        self.module.zero_grad()
        held, named = set(parameters(optimizer)), self.module.named_parameters()
        if not (lost := [name for name, p in named if p.requires_grad and p not in held]):
            return []
        return [
            f"Nothing trains {some(lost)} any more. Give replan a mapping that has them too, as "
            "in {'model': model, 'loss': trainer.loss}."
        ]

    def average_gradients(self) -> None:
        """Without this, the ranks would clip by different norms, and their models drift apart."""
        if not (weights := self._shared()):
            return
        used = torch.tensor([p.grad is not None for p in weights], device=weights[0].device).int()
        distributed.all_reduce(used)
        for weight, users in zip(weights, used.tolist(), strict=True):
            if users:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                distributed.all_reduce(weight.grad.div_(distributed.get_world_size()))

    def _shared(self) -> list[Tensor]:
        if not (self and distributed.is_available() and distributed.is_initialized()):
            return []
        return [weight for weight in self.module.parameters() if weight.requires_grad]


def _without(value: object, inside: set[Any]) -> nn.Module | Tensor | None:
    """What `value` holds but for the model, which a loss often holds too."""
    members: dict[str, object]
    if isinstance(value, Tensor):
        is_weight = isinstance(value, nn.Parameter) or (value.is_leaf and value.requires_grad)
        return value if is_weight and value not in inside else None
    if isinstance(value, nn.Module):
        weights = set(value.parameters())
        if weights <= inside:
            return None
        if weights.isdisjoint(inside):
            return value
        rest, members = _shallow_copy(value), {**value._parameters, **value._modules}
        rest._parameters, rest._modules = {}, {}
    elif isinstance(value, Mapping | list | tuple):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        # Not deeper, nor into a data set.
        few = pairs if len(value) <= 1000 else ()
        members = {str(key): each for key, each in few if isinstance(each, nn.Module | Tensor)}
        rest = nn.Module()
    else:
        return None
    for name, member in members.items():
        if (part := _without(member, inside)) is not None:
            _add(rest, name, part)
    return rest if rest._modules or rest._parameters else None


def _add(module: nn.Module, name: str, part: Any) -> None:
    (module._parameters if isinstance(part, Tensor) else module._modules)[name] = part


def _shallow_copy(module: nn.Module) -> nn.Module:
    copied = object.__new__(type(module))
    vars(copied).update(vars(module))
    vars(copied).update(_modules=dict(module._modules), _parameters=dict(module._parameters))
    return copied
