"""Behaviour added to one optimizer instance, whose class stays the one that the user named."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

Closure = Callable[[], Any]
A = TypeVar("A", bound="Attachment")


class Attachment:
    """Works through torch's hooks, and unlike them survives `deepcopy` and `pickle`."""

    def attach(self, optimizer: Optimizer) -> None:
        # Weak, or a discarded optimizer's state would stay in memory until a garbage collection.
        self._optimizer = weakref.ref(optimizer)
        vars(optimizer).setdefault("_attachments", []).append(self)
        vars(optimizer)["__reduce_ex__"] = self._reduce
        optimizer.register_step_pre_hook(self._step_pre_hook)
        optimizer.register_step_post_hook(lambda *_: self.after_step())

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def before_update(self) -> None:
        """Runs inside `step`, when the gradients are ready: after the closure, if there is one."""

    def after_step(self) -> None:
        """Runs when `step` has returned."""

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not isinstance(v, weakref.ref)}

    def _step_pre_hook(self, _: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self.before_update()
            return None

        def closure_then_hook() -> Any:
            loss = closure()
            with torch.no_grad():
                self.before_update()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_hook, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_hook}

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        optimizer = self.optimizer
        if type(optimizer).__reduce__ is object.__reduce__:
            state = own_attributes(optimizer) | optimizer.__getstate__()
            recipe: Any = _blank, (type(optimizer),), state
        else:
            recipe = optimizer.__reduce__()
        return _rebuild, (*recipe, vars(optimizer)["_attachments"])


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What a copy needs: torch keeps three attributes, which leaves many classes unable to step.

    Hooks, caches and patched methods belong to the original, and stay behind.
    """
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not (name.endswith("_hooks") or name == "_attachments")
        and not hasattr(getattr(type(optimizer), name, None), "__get__")
    }


def _blank(cls: type[Optimizer]) -> Optimizer:
    return cls.__new__(cls)


def _rebuild(
    make: Callable[..., Optimizer], args: Any, state: dict[str, Any], attachments: list[Attachment]
) -> Optimizer:
    optimizer = make(*args)
    vars(optimizer).update(state)
    optimizer.__setstate__(state)
    for attachment in attachments:
        twin = type(attachment).__new__(type(attachment))
        vars(twin).update(attachment.__getstate__())
        twin.attach(optimizer)
    return optimizer


def layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """`optimizer` and all that it wraps, outermost first; trainers' wrappers are followed too."""
    yield optimizer
    attributes = vars(optimizer)
    if isinstance(inner := attributes.get("optimizer"), Optimizer):
        yield from layers(inner)
    elif isinstance(parts := attributes.get("optimizers"), dict):
        for part in parts.values():
            yield from layers(part)


def attached(optimizer: Optimizer, kind: type[A]) -> list[A]:
    found = (a for layer in layers(optimizer) for a in vars(layer).get("_attachments", ()))
    return [attachment for attachment in found if isinstance(attachment, kind)]
