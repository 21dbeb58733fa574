"""The groups and the state of a container's parts, as those of one optimizer."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim import old_pickles
from hydra_optim.optimizers.groups import Group, StateDict, parameters
from hydra_optim.optimizers.stages.weight_copies import WeightCopies

old_pickles.serve_old_names(__name__)

Parts = dict[str, Optimizer]
Place = tuple[str, int]
"""A group's part, and its index there."""


def places(parts: Parts, order: list[str]) -> list[Place]:
    """Where each group lives. A new group comes last, as schedulers need, whatever its part.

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
        for name, index in places(parts, order)
    )


def split(state_dict: StateDict, parts: Parts, order: list[str]) -> dict[str, StateDict]:
    if len(parts) == 1:
        return dict.fromkeys(parts, state_dict)
    pairs = list(zip(places(parts, order), state_dict["param_groups"], strict=True))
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


class JointGroups(list[Group]):
    """The parts' groups as one list. An edit of the list reaches the parts."""

    def __init__(self, groups: Iterable[Group], store: Callable[[list[Group]], None]) -> None:
        super().__init__(groups)
        self._store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _then_stored(name: str) -> Callable[..., Any]:
    def edit(groups: JointGroups, *args: Any, **kwargs: Any) -> Any:
        result = getattr(list, name)(groups, *args, **kwargs)
        groups._store(list(groups))
        return result

    return edit


for _name in ("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"):
    setattr(JointGroups, _name, _then_stored(_name))
for _name in ("__delitem__", "__iadd__", "__setitem__"):
    setattr(JointGroups, _name, _then_stored(_name))


class JointState(MutableMapping[Tensor, Any]):
    """The parts' `state` dicts as one, with the weights' copies. Writes reach their owners.

    The copies belong to their weight's entry, and go where it goes. A flattened distributed load
    reads only the keys that it finds here.
    """

    def __init__(self, parts: list[Optimizer], copies: list[WeightCopies]) -> None:
        self._states = {part: part.state for part in parts}
        self._copies = {each.key: each.tensors for each in copies}

    def _state_with(self, parameter: Tensor) -> Any:
        for state in self._states.values():
            if parameter in state:
                return state
        for part, state in self._states.items():
            if len(self._states) == 1 or any(parameter is own for own in parameters(part)):
                return state
        raise KeyError(parameter)

    @functools.cached_property
    def _stateless(self) -> dict[Tensor, None]:
        """Weights whose part keeps no state, as SGD without momentum. Their copies show alone."""
        parts = (part for part, state in self._states.items() if _is_empty(state))
        weights = (weight for part in parts for weight in parameters(part))
        return {w: None for w in weights if any(w in each for each in self._copies.values())}

    def _shown_copies(self, parameter: Tensor) -> dict[str, dict[Tensor, Tensor]]:
        owners = {key: each for key, each in self._copies.items() if parameter in each}
        has_entry = any(state.get(parameter) for state in self._states.values())
        return owners if owners and (has_entry or parameter in self._stateless) else {}

    def __getitem__(self, parameter: Tensor) -> Any:
        entry, owners = self._state_with(parameter)[parameter], self._shown_copies(parameter)
        return _Entry(parameter, entry, owners) if owners else entry

    def __setitem__(self, parameter: Tensor, entry: Any) -> None:
        state, given = self._state_with(parameter), {}
        if isinstance(entry, Mapping) and not self._copies.keys().isdisjoint(entry):
            # Surgery that pads each tensor of an entry with zeros must not reach the copies.
            is_anothers = isinstance(entry, _Entry) and entry.parameter is not parameter
            entry = dict(entry)
            given = {key: entry.pop(key) for key in self._copies if key in entry}
            given = {} if is_anothers else given
        elif isinstance(entry, _Entry):
            entry = dict(entry)
        if isinstance(entry, Mapping) and not entry:
            for copies in self._shown_copies(parameter).values():
                del copies[parameter]
        for key, copy in given.items():
            self._copies[key][parameter] = copy
        if given and not entry:
            self._stateless[parameter] = None
        state[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        if parameter not in self:
            raise KeyError(parameter)
        self._state_with(parameter).pop(parameter, None)
        self._stateless.pop(parameter, None)
        for copies in self._copies.values():
            copies.pop(parameter, None)

    def clear(self) -> None:
        for each in (self._stateless, *self._states.values(), *self._copies.values()):
            each.clear()

    def copy(self) -> dict[Tensor, Any]:
        return dict(self)

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in each for each in self._states.values()) or (
            parameter in self._stateless
        )

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        return iter(dict.fromkeys(itertools.chain(*self._states.values(), self._stateless)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_empty(state: Mapping[Any, Any]) -> bool:
    return not any(entry for entry in state.values() if isinstance(entry, Mapping))


class _Entry(MutableMapping[str, Any]):
    """A part's entry with the weight's copies, which it keeps if it is taken out of the state."""

    def __init__(
        self, parameter: Tensor, own: dict[str, Any], owners: dict[str, dict[Tensor, Tensor]]
    ) -> None:
        self.parameter, self._own, self._owners = parameter, own, owners
        self._held = {key: copies[parameter] for key, copies in owners.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only` loads

    def __getitem__(self, key: str) -> Any:
        if key in self._held:
            return self._owners[key].get(self.parameter, self._held[key])
        return self._own[key]

    def __setitem__(self, key: str, value: Any) -> None:
        (self._held if key in self._owners else self._own)[key] = value
        if self.parameter in self._owners.get(key, ()):
            self._owners[key][self.parameter] = value

    def __delitem__(self, key: str) -> None:
        del (self._held if key in self._owners else self._own)[key]
        self._owners.get(key, {}).pop(self.parameter, None)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._own, *self._held])

    def __len__(self) -> int:
        return len(self._own) + len(self._held)
