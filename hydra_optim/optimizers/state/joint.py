"""The groups and the state of a container's parts, as those of one optimizer."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.groups import Group, parameters
from hydra_optim.optimizers.state.format import StateDict
from hydra_optim.optimizers.weight_copies import WeightCopies
from hydra_optim.planning.optimizer_wrappers import layers

Parts = dict[str, Optimizer]


class GroupOrder:
    """Schedulers need new groups to come last, whichever part they join."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], None] = {}

    def slots(self, parts: Parts) -> list[tuple[str, int]]:
        """Each group's part, and its index there."""
        now = [(name, i) for name, part in parts.items() for i in range(len(part.param_groups))]
        if len(now) != len(self._seen):
            self._seen = {slot: None for slot in (*self._seen, *now) if slot in now}
        return list(self._seen)

    def groups(self, parts: Parts) -> list[Group]:
        return [parts[name].param_groups[index] for name, index in self.slots(parts)]


def join(parts: Parts, order: GroupOrder) -> StateDict:
    if any(part.state for part in parts.values()):  # then also from a part that has had no step
        for layer in itertools.chain.from_iterable(map(layers, parts.values())):
            if attachment := vars(layer).get("_attachment"):
                attachment.blanks.wanted = True
    saved = {name: part.state_dict() for name, part in parts.items()}
    if len(saved) == 1:  # it may keep entries of its own beside the parameters'
        [whole] = saved.values()
        return whole | {"state": dict(whole["state"])}
    slots = order.slots(parts)
    return _renumbered((saved[name]["param_groups"][i], saved[name]["state"]) for name, i in slots)


def split(state_dict: StateDict, parts: Parts, order: GroupOrder) -> dict[str, StateDict]:
    if len(parts) == 1:
        return dict.fromkeys(parts, state_dict)
    slots = list(zip(order.slots(parts), state_dict["param_groups"], strict=True))
    return {
        name: _renumbered((group, state_dict["state"]) for (own, _), group in slots if own == name)
        for name in parts
    }


def _renumbered(groups: Iterable[tuple[Group, dict[int, Any]]]) -> StateDict:
    """A state dict of these saved groups, each given with the state that its ids refer to."""
    state: dict[int, Any] = {}
    packed, ids = [], itertools.count()
    for group, entries in groups:
        new_ids = dict(zip(group["params"], ids, strict=False))
        state |= {new: entries[old] for old, new in new_ids.items() if old in entries}
        packed.append({**group, "params": list(new_ids.values())})
    return {"state": state, "param_groups": packed}


class JointState(MutableMapping[Tensor, Any]):
    """The parts' `state` dicts as one, with the weights' copies. Writes reach their owners.

    A flattened distributed load reads only the keys that it finds here.
    """

    def __init__(self, parts: list[Optimizer], copies: list[WeightCopies]) -> None:
        self._parts, self._copies = parts, copies

    def _home(self, parameter: Tensor) -> Any:
        for part in self._parts:
            if parameter in part.state:
                return part.state
        for part in self._parts:
            if len(self._parts) == 1 or any(parameter is own for own in parameters(part)):
                return part.state
        raise KeyError(parameter)

    def _templates(self) -> list[dict[Tensor, Tensor]]:
        """Copies that show even beside no other state, as under SGD without momentum."""
        return [copies.tensors for copies in self._copies if copies.in_template]

    def __getitem__(self, parameter: Tensor) -> Any:
        entry = self._home(parameter)[parameter]
        owners = {c.key: c.tensors for c in self._copies if parameter in c.tensors}
        shown = owners and (entry or self._templates())
        return _Entry(parameter, entry, owners) if shown else entry

    def __setitem__(self, parameter: Tensor, entry: Any) -> None:
        for copies in self._copies:
            if isinstance(entry, MutableMapping) and copies.key in entry:
                copies.tensors[parameter] = (entry := dict(entry)).pop(copies.key)
        self._home(parameter)[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        del self._home(parameter)[parameter]

    def clear(self) -> None:
        for part in self._parts:
            part.state.clear()

    def __contains__(self, parameter: object) -> bool:
        in_a_part = any(parameter in part.state for part in self._parts)
        return in_a_part or any(parameter in tensors for tensors in self._templates())

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        keys = itertools.chain(*(part.state for part in self._parts), *self._templates())
        return iter(dict.fromkeys(keys))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Entry(MutableMapping[str, Any]):
    def __init__(
        self, parameter: Tensor, own: dict[str, Any], copies: dict[str, dict[Tensor, Tensor]]
    ) -> None:
        self._parameter, self._own, self._copies = parameter, own, copies

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only` loads

    def _place(self, key: str) -> tuple[Any, Any]:
        return (self._copies[key], self._parameter) if key in self._copies else (self._own, key)

    def __getitem__(self, key: str) -> Any:
        home, name = self._place(key)
        return home[name]

    def __setitem__(self, key: str, value: Any) -> None:
        home, name = self._place(key)
        home[name] = value

    def __delitem__(self, key: str) -> None:
        home, name = self._place(key)
        del home[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._own, *(k for k, c in self._copies.items() if self._parameter in c)])

    def __len__(self) -> int:
        return sum(1 for _ in self)
