"""Calls a class's own `step` so that each of torch's step hooks runs only once.

torch runs the hooks from a wrapper around the class's `step`. Our `step` has that wrapper too, so
we call the class's without it.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from hydra_optim.planning.trial_steps import emptied

_OWN_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_WRAPPER_CODE = Optimizer.profile_hook_step(print).__code__


def call_class(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    step: Any = type(optimizer).step
    if getattr(step, "__code__", None) is _WRAPPER_CODE:
        return step.__wrapped__(optimizer, *args, **kwargs)
    with emptied([getattr(optimizer, name) for name in _OWN_TABLES]):  # the class is patched
        return step(optimizer, *args, **kwargs)


def is_watched(optimizer: Optimizer, our_step: Callable[..., Any]) -> bool:
    """Whether someone's hook or wrapper runs around this optimizer's step."""
    step = optimizer.step
    is_ours = our_step in (getattr(step, "__func__", None), _under_scheduler(step))
    has_hooks = any(getattr(optimizer, name) for name in _OWN_TABLES)
    return has_hooks or not is_ours or is_patched(type(optimizer).step)


def _under_scheduler(step: Any) -> Any:
    """The step inside a torch scheduler's wrapper, which only notes that it was called."""
    is_schedulers = _package_of(step) == "torch" and hasattr(step, "_wrapped_by_lr_sched")
    return step.__wrapped__ if is_schedulers else None


@functools.lru_cache(maxsize=256)
def is_patched(step: Any) -> bool:
    """Whether someone has put code of their own around a class's step."""
    if _package_of(step) not in ("torch", "timm", "hydra_optim"):
        return True
    return hasattr(step, "__wrapped__") and is_patched(step.__wrapped__)


def _package_of(function: Any) -> str:
    """The package that defines it. `__module__` would not do: `functools.wraps` changes that."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]
