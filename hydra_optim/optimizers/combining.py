"""Several optimizers behind one."""

import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hydra_optim.optimizers.attachment import Closure, attached
from hydra_optim.optimizers.named_state import Aligned
from hydra_optim.optimizers.placeholders import Placeholders
from hydra_optim.optimizers.saved_state import StateDict
from hydra_optim.optimizers.wrapper import Wrapper, evaluate, parameters


class Combined(Wrapper):
    """Steps, saves and loads `optimizers` as one. Groups added later go to the first of them."""

    optimizers: dict[str, Optimizer]
    _order: dict[tuple[str, int], None]

    def __init__(self, optimizers: dict[str, Optimizer]) -> None:
        super().__init__(optimizers=optimizers, _order={})
        self._slots()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [self.optimizers[name].param_groups[index] for name, index in self._slots()]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for (name, index), group in zip(self._slots(), groups, strict=True):
            self.optimizers[name].param_groups[index] = group

    @property
    def state(self) -> Any:
        return _JointState(list(self.optimizers.values()))

    @state.setter
    def state(self, state: Any) -> None:
        entries = dict(state)
        self.state.clear()
        self.state.update(entries)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The keys that all have, so that no scheduler looks for `betas` in an SGD group."""
        first, *others = (part.defaults for part in self.optimizers.values())
        return {key: value for key, value in first.items() if all(key in o for o in others)}

    @property
    def is_second_order(self) -> bool:
        return any(getattr(part, "is_second_order", False) for part in self.optimizers.values())

    def train(self) -> None:
        """For schedule-free optimizers, which trainers switch along with the model."""
        for part in self.optimizers.values():
            getattr(part, "train", lambda: None)()

    def eval(self) -> None:
        for part in self.optimizers.values():
            getattr(part, "eval", lambda: None)()

    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        for part in self.optimizers.values():
            if any(parameter.grad is not None for parameter in parameters(part)):
                part.step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else list(given)
        tensors = {entry[1] if isinstance(entry, tuple) else entry for entry in entries}
        if not tensors.isdisjoint(parameters(self)):
            raise ValueError("some parameters appear in more than one parameter group")
        if not isinstance(given, set):  # torch refuses sets, for their unstable order
            param_group["params"] = entries
        next(iter(self.optimizers.values())).add_param_group(param_group)

    def _save(self) -> StateDict:
        if self.state:  # also for a part that has had no gradient, and so no step
            for placeholders in attached(self, Placeholders):
                placeholders.in_use = True
        saved = {name: part.state_dict() for name, part in self.optimizers.items()}
        return _renumbered(
            (saved[name]["param_groups"][index], saved[name]["state"])
            for name, index in self._slots()
        )

    def _load(self, state_dict: StateDict) -> None:
        slots = list(zip(self._slots(), state_dict["param_groups"], strict=True))
        for name, part in self.optimizers.items():
            own = ((group, state_dict["state"]) for (owner, _), group in slots if owner == name)
            part.load_state_dict(Aligned(_renumbered(own)))

    def _slots(self) -> list[tuple[str, int]]:
        """Each group's optimizer and its index there. Schedulers need new groups to come last."""
        for name, part in self.optimizers.items():
            for index in range(len(part.param_groups)):
                self._order.setdefault((name, index))
        return list(self._order)


def _renumbered(groups: Iterable[tuple[dict[str, Any], dict[int, Any]]]) -> StateDict:
    """A state dict of these saved groups, each given with the state that its ids refer to."""
    state: dict[int, Any] = {}
    packed, ids = [], itertools.count()
    for group, entries in groups:
        new_ids = dict(zip(group["params"], ids, strict=False))
        state |= {new: entries[old] for old, new in new_ids.items() if old in entries}
        packed.append({**group, "params": list(new_ids.values())})
    return {"state": state, "param_groups": packed}


class _JointState(MutableMapping[Tensor, Any]):
    """The optimizers' `state` dicts as one; writes reach the parameter's own optimizer."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def _home(self, parameter: Tensor) -> dict[Tensor, Any]:
        for optimizer in self._optimizers:
            if parameter in optimizer.state:
                return optimizer.state
        for optimizer in self._optimizers:
            if any(parameter is own for own in parameters(optimizer)):
                return optimizer.state
        raise KeyError(parameter)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._home(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, entry: Any) -> None:
        self._home(parameter)[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        del self._home(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in optimizer.state for optimizer in self._optimizers)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(optimizer.state for optimizer in self._optimizers)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)
