"""The calls of `use_optim`, and which of them are in force."""

from dataclasses import dataclass

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from hydra_optim.config.errors import some, warn
from hydra_optim.selection.examples import Example
from hydra_optim.selection.model.models import Model, as_module


@dataclass(eq=False)
class Request:
    """The arguments of one call."""

    cfg: object
    model: Model | None
    monitor: str
    log_updates: bool
    total_steps: int | None = None
    example: Example | None = None
    was_in_module: bool = False
    """Whether the module had the model's parameters at the call."""
    was_built: bool = False

    def model_in(self, module: LightningModule) -> Model:
        return module if self.model is None else self.model

    def parameters(self, module: LightningModule) -> set[Tensor]:
        return set(as_module(self.model_in(module)).parameters())

    def is_in(self, module: LightningModule) -> bool:
        return not self.parameters(module).isdisjoint(module.parameters())

    def name_in(self, module: LightningModule) -> str | None:
        if self.model is not None and not isinstance(self.model, nn.Module):
            return "+".join(self.model)
        return next((name for name, each in module.named_modules() if each is self.model), None)


def with_request(requests: list[Request], new: Request, module: LightningModule) -> list[Request]:
    """`new` takes the place of a call for the same parameters, or for layers that are gone."""
    new.was_in_module = new.is_in(module)
    same = [old for old in requests if _same_parameters(old, new, module)]
    replaced = same or [old for old in requests if _is_gone(old, module)]
    if not replaced:
        return [*requests, new]
    return [new if old is replaced[0] else old for old in requests]


def in_force(requests: list[Request], last: Request, module: LightningModule) -> list[Request]:
    """Automatic optimization steps one optimizer, which is that of the last call."""
    kept = [each for each in requests if each is last or not _is_gone(each, module)]
    return [last] if module.automatic_optimization else kept


def warn_of_unused(requests: list[Request], last: Request, module: LightningModule) -> None:
    """A call is quietly replaced if it has trained, or shares parameters with the last call."""
    trained = last.parameters(module)
    unused = [
        each.name_in(module) or "another model"
        for each in requests
        if each is not last
        and not (each.was_built or _is_gone(each, module))
        and trained.isdisjoint(each.parameters(module))
    ]
    if unused and module.automatic_optimization:
        warn(
            f"Automatic optimization steps one optimizer, so the use_optim for {some(unused)} is "
            "not used. Set automatic_optimization = False, or make one call for all models, as "
            "in use_optim(cfg, {'encoder': encoder, 'head': head})."
        )


def names_of(requests: list[Request], module: LightningModule) -> list[str]:
    """What tells the optimizers apart in logs and messages. A lone one needs no name."""
    names = [each.name_in(module) for each in requests]
    unique = [
        name if name and names.count(name) == 1 else f"model{index}"
        for index, name in enumerate(names)
    ]
    return unique if len(requests) > 1 else [""]


def _same_parameters(first: Request, second: Request, module: LightningModule) -> bool:
    if first.model_in(module) is second.model_in(module):
        return True
    sets = [each.parameters(module) for each in (first, second)]
    trainable = [{weight for weight in each if weight.requires_grad} for each in sets]
    return any(bool(one) and one == other for one, other in (sets, trainable))


def _is_gone(request: Request, module: LightningModule) -> bool:
    return request.was_in_module and not request.is_in(module)
