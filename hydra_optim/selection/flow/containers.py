"""Reading attributes, lists and dicts, with no call into the model's own code."""

import contextlib
import functools
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from hydra_optim.selection.flow.values import (
    UNKNOWN,
    Bound,
    Data,
    Endless,
    Mutable,
    OneOf,
    Super,
    blend,
    can_run,
    either,
    is_constant,
)
from hydra_optim.selection.model.wrappers import unwrap

MISSING = object()
_LISTS = (nn.Sequential, nn.ModuleList, nn.ParameterList)
_DICTS = (nn.ModuleDict, nn.ParameterDict)
_LONGEST_RANGE = 10_000


class Containers:
    def __init__(self) -> None:
        self.forks = 0  # how many undecided branches are open
        self.parameters: dict[int, int] = {}  # slots, by the tensor's id
        self._attributes: dict[tuple[int, str], Any] = {}  # what the code has set, or may change

    def mutable(self, items: list[Any] | dict[Any, Any]) -> Mutable:
        return Mutable(items, self.forks)

    def admit(self, value: Any) -> Any:
        """One of the model's objects, as a value."""
        if isinstance(value, nn.Module):
            return unwrap(value, {})
        if isinstance(value, Tensor):
            slot = self.parameters.get(id(value))
            return UNKNOWN if slot is None else Data(unused=1 << slot)
        if type(value) is list:
            return self.mutable(list(value))
        if isinstance(value, dict):
            return self.mutable(dict(dict.items(value)))
        if type(value) is types.MethodType:
            return Bound(value.__func__, (value.__self__,))
        if type(value) is functools.partial:
            return Bound(value.func, value.args, value.keywords)
        return value

    def truth(self, value: Any) -> bool | None:
        """Whether the value is true, or None if only a real run could tell."""
        if is_constant(value):
            return bool(value)
        if (items := self.listed(value)) is not None:
            return bool(items)
        return True if isinstance(value, nn.Module) else None

    def attribute(self, owner: Any, name: str) -> Any:
        """As `getattr`, but a property comes back uncalled, and an absent one as MISSING."""
        if (id(owner), name) in self._attributes:
            return self._attributes[id(owner), name]
        if type(owner) is Super:
            bases = type(owner.instance).__mro__
            return self._of_class(bases[bases.index(owner.cls) + 1 :], name, owner.instance)
        if isinstance(owner, type):
            return self._of_class(owner.__mro__, name, None)
        own = vars(owner) if type(owner).__dictoffset__ else {}
        places = [own]
        if isinstance(owner, nn.Module):
            if name == "training":
                return True
            places = [owner._modules, owner._parameters, owner._buffers, own]
        for place in places:
            if name in place:
                if type(value := self.admit(place[name])) is Mutable:
                    self._attributes[id(owner), name] = value
                return value
        return self._of_class(type(owner).__mro__, name, owner)

    def _of_class(self, bases: Iterable[type], name: str, instance: Any) -> Any:
        found = next((vars(base)[name] for base in bases if name in vars(base)), MISSING)
        if isinstance(found, staticmethod):
            return found.__func__
        if isinstance(found, types.FunctionType):
            return found if instance is None else Bound(found, (instance,))
        if hasattr(type(found), "__get__") and not isinstance(found, property):
            return UNKNOWN
        return self.admit(found)

    def set_attribute(self, owner: Any, name: str, value: Any) -> bool:
        if not isinstance(owner, nn.Module):
            return False
        old = self.attribute(owner, name)
        self._attributes[id(owner), name] = either(old, value) if self.forks else value
        return True

    def _contents(self, value: Any) -> Any:
        """A plain sequence or dict of what it holds, if that is known."""
        if type(value) is Mutable:
            return value.items if value.is_exact or can_run(value) else None
        if isinstance(value, _LISTS):
            return list(value._modules.values() or value._parameters.values())
        if isinstance(value, _DICTS):
            return value._modules or value._parameters
        if type(value) is range:
            return value if len(value) <= _LONGEST_RANGE else None
        return value if isinstance(value, tuple | str) else None

    def listed(self, value: Any) -> list[Any] | None:
        """What iterating over it gives, if that is known."""
        if type(value) is OneOf:
            return self.listed(value.options[0])
        contents = self._contents(value)
        return None if contents is None else list(map(self.admit, contents))

    def nth(self, iterable: Any, number: int) -> Any:
        """An item of an iterable of unknown length."""
        if type(iterable) is Endless:
            parts = tuple(self.nth(part, number) for part in iterable.parts)
            return parts if iterable.is_zip else parts[0]
        if type(iterable) is range:
            return iterable.start + number * iterable.step
        return blend([iterable])

    def item(self, container: Any, index: Any) -> Any:
        if type(container) is OneOf:
            return functools.reduce(either, (self.item(c, index) for c in container.options))
        contents = self._contents(container)
        if contents is not None and is_constant(index):
            try:
                return self.admit(contents[index])
            except (LookupError, TypeError, ValueError):
                return blend([container])
        if isinstance(contents, dict) and can_run(members := tuple(contents.values())):
            return OneOf(members)
        if contents is not None and can_run(members := tuple(contents)):
            return members  # called, they run in series, which assumes the least
        return blend((container, index))

    def set_item(self, container: Mutable, index: Any, value: Any) -> None:
        items = container.items
        if is_constant(index) and type(index) is not slice:
            with contextlib.suppress(LookupError, TypeError):
                may_stay = self.forks > container.forks and (type(items) is list or index in items)
                items[index] = either(items[index], value) if may_stay else value
                return
        self._blur(container, value)

    def _blur(self, container: Mutable, *values: Any) -> None:
        container.is_exact = False
        if isinstance(container.items, dict):
            container.items[object()] = blend(values)
        else:
            container.items.append(blend(values))

    def method(self, container: Mutable, name: str, arguments: list[Any]) -> Any:
        """Call a method of a list or a dict."""
        items, is_sure = container.items, container.is_exact and self.forks <= container.forks
        if isinstance(items, dict) and container.is_exact:
            if name in ("keys", "values", "items"):
                return tuple(getattr(items, name)())
            if name in ("get", "pop") and arguments and is_constant(arguments[0]):
                return self.admit(items.get(arguments[0], [*arguments, None][1]))
        if name == "copy":
            return Mutable(items.copy(), self.forks, container.is_exact)
        if isinstance(items, list):
            if name == "extend" and (more := self.listed(arguments[0])) is not None:
                items += more
                container.is_exact = is_sure
                return None
            is_placed = is_sure and is_constant(tuple(arguments[: 1 if name == "insert" else None]))
            if name == "append" or (name in ("insert", "pop", "reverse") and is_placed):
                container.is_exact = is_sure
                with contextlib.suppress(IndexError, TypeError):
                    return self.admit(getattr(items, name)(*arguments))
        if name not in ("index", "count", "get", "keys", "values", "items"):
            self._blur(container, *arguments)
        return blend([container])
