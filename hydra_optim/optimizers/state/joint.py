"""The groups and the state of a container's parts, as those of one optimizer."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.groups import Group, StateDict, parameters
from hydra_optim.optimizers.stages.weight_copies import WeightCopies

Parts = dict[str, Optimizer]
Slot = tuple[str, int]
"""A group's part, and its index there."""


def slots(parts: Parts, order: list[str]) -> list[Slot]:
    """Schedulers need new groups to come last, whichever part they join.

    `order` names the part of each group that the container has seen.
    """
    left = {name: iter(range(len(part.param_groups))) for name, part in parts.items()}
    seen = [(name, index) for name in order if (index := next(left[name], None)) is not None]
    return seen + [(name, index) for name, indices in left.items() for index in indices]


def join(parts: Parts, order: list[str]) -> StateDict:
    saved = {name: part.state_dict() for name, part in parts.items()}
    if len(saved) == 1:  # it may keep entries of its own beside the parameters'
        [whole] = saved.values()
        return whole | {"state": dict(whole["state"])}
    return _renumbered(
        (saved[name]["param_groups"][index], saved[name]["state"])
        for name, index in slots(parts, order)
    )


def split(state_dict: StateDict, parts: Parts, order: list[str]) -> dict[str, StateDict]:
    if len(parts) == 1:
        return dict.fromkeys(parts, state_dict)
    pairs = list(zip(slots(parts, order), state_dict["param_groups"], strict=True))
    return {
        name: _renumbered((group, state_dict["state"]) for (own, _), group in pairs if own == name)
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

    The copies belong to their weight's entry, and go when it goes. A flattened distributed load
    reads only the keys that it finds here.
    """

    def __init__(self, parts: list[Optimizer], copies: list[WeightCopies]) -> None:
        self._parts, self._copies = parts, copies

    def _state_with(self, parameter: Tensor) -> Any:
        for part in self._parts:
            if parameter in part.state:
                return part.state
        for part in self._parts:
            if len(self._parts) == 1 or any(parameter is own for own in parameters(part)):
                return part.state
        raise KeyError(parameter)

    @functools.cached_property
    def _stateless(self) -> set[Tensor]:
        """Weights whose part keeps no state, as SGD without momentum. Their copies show alone."""
        parts = (part for part in self._parts if not any(map(len, _entries(part))))
        weights = (weight for part in parts for weight in parameters(part))
        return {w for w in weights if any(w in copies.tensors for copies in self._copies)}

    def _shown_copies(self, parameter: Tensor) -> dict[str, dict[Tensor, Tensor]]:
        owners = {c.key: c.tensors for c in self._copies if parameter in c.tensors}
        has_entry = any(part.state.get(parameter) for part in self._parts) if owners else False
        return owners if has_entry or parameter in self._stateless else {}

    def __getitem__(self, parameter: Tensor) -> Any:
        entry, owners = self._state_with(parameter)[parameter], self._shown_copies(parameter)
        return _Entry(parameter, entry, owners) if owners else entry

    def __setitem__(self, parameter: Tensor, entry: Any) -> None:
        state, given = self._state_with(parameter), {}
        if isinstance(entry, MutableMapping) and any(c.key in entry for c in self._copies):
            entry = dict(entry)
            given = {c: entry.pop(c.key) for c in self._copies if c.key in entry}
        elif isinstance(entry, _Entry):
            entry = dict(entry)
        for tensors in self._shown_copies(parameter).values() if not entry else ():
            del tensors[parameter]
        for copies, copy in given.items():
            copies.tensors[parameter] = copy
        state[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        if parameter not in self:
            raise KeyError(parameter)
        self._state_with(parameter).pop(parameter, None)
        for copies in self._copies:
            copies.tensors.pop(parameter, None)
        self._stateless.discard(parameter)

    def clear(self) -> None:
        for part in self._parts:
            part.state.clear()
        for copies in self._copies:
            copies.tensors.clear()
        self._stateless.clear()

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in part.state for part in self._parts) or parameter in self._stateless

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        weights = (weight for part in self._parts for weight in parameters(part))
        alone = filter(self._stateless.__contains__, weights) if self._stateless else ()
        return iter(dict.fromkeys(itertools.chain(*(part.state for part in self._parts), alone)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _entries(part: Optimizer) -> Iterator[Mapping[str, Any]]:
    return (entry for entry in part.state.values() if isinstance(entry, Mapping))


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
