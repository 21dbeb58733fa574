"""Methods that are set on one optimizer, so that its class stays the one that the user named."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class InstanceMethod:
    """Acts as a bound method, but lets a discarded optimizer be freed at once.

    A real one, kept on its own optimizer, would hold all state until a garbage collection. This
    holds the optimizer's attributes instead, and takes itself out of them when the optimizer goes.
    Whoever still has it then, as in `build_optimizer(...).step()`, gets an optimizer made of those.
    """

    # With a `__dict__`, `functools.wraps` would make someone's wrapper look like this method.
    __slots__ = ("__func__", "__name__", "_attributes", "_class", "_optimizer")

    def __init__(self, optimizer: Optimizer, name: str, function: Callable[..., Any]) -> None:
        attributes = vars(optimizer)
        self.__func__, self.__name__ = function, name
        self._class, self._attributes = type(optimizer), attributes
        self._optimizer = weakref.ref(optimizer, lambda _: attributes.pop(name, None))
        attributes[name] = self

    @property
    def __self__(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            optimizer = self._class.__new__(self._class)
            optimizer.__dict__ = self._attributes
        return optimizer

    @property
    def __signature__(self) -> inspect.Signature:
        optimizer = self.__self__
        return inspect.signature(getattr(type(optimizer), self.__name__).__get__(optimizer))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)
