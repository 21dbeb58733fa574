"""The names and shapes of a group's tensors, which users and trainers may replace or resize."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hydra_optim.optimizers.groups import COUNTER_OF, Entry, Group, tensors_in
from hydra_optim.optimizers.sharding import Sharding
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.model.models import WeakModel
from hydra_optim.selection.model.wrappers import bare_name

Shape = tuple[int, ...]


def members_now(
    group: Group, known: Mapping[int, str], state: Mapping[Tensor, Any], sharding: Sharding
) -> Group:
    """The group's `param_names` and `param_shapes`, for the tensors that it holds now.

    `known` has the last names by tensor id. A resized tensor keeps its old shape for as long as its
    state does.
    """
    names = _names_now(group, known, sharding.model)
    recorded = recorded_shapes(group)
    shapes = []
    for name, weight in zip(names, group["params"], strict=True):
        shape, old = tuple(weight.shape), recorded.get(name)
        if old is not None and old != shape:
            is_resized = sharding.keeps_shapes and not is_of_shape(state.get(weight), old, shape)
            shape = shape if is_resized else old
        shapes.append(shape)
    return {"param_names": names, "param_shapes": shapes}


def with_present_names(groups: list[Group], sharding: Sharding) -> list[Group]:
    """The groups with the model's present names, which a checkpoint must share with the model.

    Inserting a layer, pruning and adapters rename tensors that the optimizer goes on holding.
    """
    model = sharding.model()
    if model is None or not sharding.keeps_shapes or not all("param_names" in g for g in groups):
        return groups
    named = {bare_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    pairs = (pair for g in groups for pair in zip(g["param_names"], g["params"], strict=False))
    if all(named.get(name) is tensor for name, tensor in pairs):  # which spares the inventory
        return groups
    in_model = names_in_model(sharding.model)
    taken = {in_model[tensor] for tensor in tensors_in(groups) if tensor in in_model}

    def present(name: str, tensor: Tensor) -> str:
        return in_model.get(tensor) or (f"{name} (replaced)" if name in taken else name)

    return [g | {"param_names": list(map(present, g["param_names"], g["params"]))} for g in groups]


def recorded_shapes(group: Group) -> dict[str, Shape]:
    pairs = zip(group.get("param_names", ()), group.get("param_shapes", ()), strict=False)
    return {name: tuple(shape) for name, shape in pairs}


def is_of_shape(entry: Entry | None, old: Shape, new: Shape) -> bool:
    """Whether this state was made for a tensor's `old` shape, and not for its `new` one.

    Factored or flattened state has neither shape. It is the new one's if it has a size that only
    that explains.
    """
    shapes = [
        tuple(value.shape)
        for key, value in (entry or {}).items()
        if isinstance(value, Tensor) and key != "step" and key not in COUNTER_OF
    ]
    if old == new or old in shapes or new in shapes or not any(shapes):
        return old != new and old in shapes
    sizes = {size for shape in shapes for size in shape}
    return sizes.isdisjoint({*new, math.prod(new)} - {*old, math.prod(old)})


def resized_error(name: str, what: str, then: Shape, now: Shape) -> RuntimeError:
    return RuntimeError(
        f"{name} now has shape {list(now)}, but its {what} is for shape {list(then)}. After you "
        "resize a parameter, clear its gradient and call hydra_optim.replan(optimizer, model, "
        "cfg). Its state then starts again."
    )


def names_in_model(model: WeakModel) -> dict[Tensor, str]:
    module = model()
    return {} if module is None else {p.tensor: p.name for p in Inventory(module).parameters}


def _names_now(group: Group, known: Mapping[int, str], model: WeakModel) -> list[str]:
    tensors, recorded = group["params"], list(group.get("param_names", ()))
    if [known.get(id(tensor)) for tensor in tensors] == recorded:
        return recorded
    in_model = names_in_model(model)
    names = [in_model.get(tensor) or known.get(id(tensor)) for tensor in tensors]
    taken = set(names)

    def by_position(index: int) -> str:
        if len(recorded) == len(tensors) and recorded[index] not in taken:
            return str(recorded[index])
        name = f"{group.get('name', 'added')}.{index}"
        while name in taken:
            name += "+"
        return name

    return [name or by_position(index) for index, name in enumerate(names)]
