"""What may be given as `model`: a module, or a mapping of modules and loose parameters."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError

Model = nn.Module | Mapping[str, Any]


class Collection(nn.Module):
    """A mapping's values, as the children and parameters of one module."""


def as_module(model: object, key: str = "model") -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, Mapping):
        raise ConfigError(
            f"{key}: expected a torch.nn.Module, got {type(model).__name__}. "
            "Pass the model itself, or several as {'student': net, 'scale': parameter}: "
            "rules need names and structure."
        )
    collection = Collection()
    private_api.check("module_tree", collection)
    for name, value in model.items():
        if not (isinstance(name, str) and name):
            raise ConfigError(
                f"{key}: the key {name!r} starts parameter names, so it must be text."
            )
        if not isinstance(value, Tensor):
            collection._modules[name] = as_module(value, f"{key}[{name!r}]")
        elif isinstance(value, nn.Parameter) or (value.is_leaf and value.requires_grad):
            vars(collection)["_parameters"][name] = value
        else:
            raise ConfigError(
                f"{key}[{name!r}] is a tensor but no parameter, so training would not change it. "
                "Give the nn.Parameter itself, or the module in place of its state_dict()."
            )
    return collection


class WeakModel:
    """Finds a model again, without keeping it alive. A copy finds nothing."""

    def __init__(self, model: nn.Module | Tensor | None = None) -> None:
        self._whole: weakref.ref[Any] | None = None
        self._members: dict[str, WeakModel] = {}
        if isinstance(model, Collection):
            members = (*model._parameters.items(), *model._modules.items())
            self._members = {name: WeakModel(member) for name, member in members}
        elif model is not None:
            self._whole = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakModel, ()

    def __call__(self) -> nn.Module | None:
        if self._whole is not None:
            return self._whole()
        members = {name: member() for name, member in self._members.items()}
        alive = members and all(member is not None for member in members.values())
        return as_module(members) if alive else None
