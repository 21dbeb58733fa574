"""`weight_rounding`: how updates that are smaller than a bf16 or fp16 weight's spacing reach it."""

import functools
import importlib
from typing import Any

from torch.optim import Optimizer

from hydra_optim.config.errors import some, warn
from hydra_optim.config.parsing import mistake
from hydra_optim.kernels.rounding import HALF
from hydra_optim.optimizers import one_pass
from hydra_optim.optimizers.groups import parameters
from hydra_optim.optimizers.state.format import ROUNDING_STEP
from hydra_optim.planning.traits import holds, traits_of

# Options under which a class computes something that its kernel does not.
_BEYOND_THE_KERNEL = {
    "adam": ("capturable", "differentiable"),
    "sgd": ("differentiable",),
    "timm_lamb": ("trust_clip", "caution", "decoupled_decay"),
    "timm_novograd": ("amsgrad", "decoupled_decay"),
}
_HOMES = dict.fromkeys(("Adam", "AdamW", "SGD"), "torch.optim") | dict.fromkeys(
    ("Lamb", "NvNovoGrad"), "timm.optim"
)


def half_dtypes(optimizer: Optimizer) -> list[str]:
    found = {weight.dtype for weight in parameters(optimizer)}
    return [str(dtype).removeprefix("torch.") for dtype in HALF if dtype in found]


def set_up_rounding(optimizer: Optimizer, mode: str) -> None:
    """Make `optimizer` round stochastically, if `mode` and its weights call for that."""
    if mode in ("master", "nearest") or not (dtypes := half_dtypes(optimizer)):
        return
    if mode == "auto" and holds(traits_of(optimizer).rounds_for_itself, optimizer):
        return
    if obstacle := _obstacle(optimizer):
        fix = "Set weight_rounding=master, which keeps an fp32 copy"
        if mode == "stochastic":
            raise mistake("weight_rounding", mode, f"there is no kernel for {obstacle}. {fix}.")
        warn(
            f"{obstacle} will lose small updates to {some(dtypes)} weights. {fix}, "
            "or weight_rounding=nearest to accept the loss."
        )
        return
    vars(optimizer)[ROUNDING_STEP] = 0
    base: Any = type(optimizer)
    if base.__name__ in _HOMES:  # our own classes step with the kernels anyway
        optimizer.__class__ = _on_our_kernels(base)
        optimizer._patch_step_function()


def warn_if_cast(optimizer: Optimizer) -> None:
    """For an optimizer that was built on fp32 weights."""
    if dtypes := half_dtypes(optimizer):
        warn(
            f"The weights became {some(dtypes)} after the optimizer was built, so they will lose "
            "small updates. Cast the model first, or set weight_rounding=nearest to accept that."
        )


def _obstacle(optimizer: Optimizer) -> str | None:
    name, kernel = type(optimizer).__name__, traits_of(optimizer).kernel
    if kernel is None:
        return name
    if any(weight.is_complex() for weight in parameters(optimizer)):
        return f"{name} with complex weights"
    options = _BEYOND_THE_KERNEL.get(kernel, ())
    used = [key for key in options if any(group.get(key) for group in optimizer.param_groups)]
    return f"{name} with {used[0]}" if used else None


@functools.cache
def _on_our_kernels(base: Any) -> type:
    return type(base.__name__, (base,), {"step": one_pass.step, "__module__": __name__})


def __getattr__(name: str) -> Any:
    """Lets pickle find the subclasses by name."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _on_our_kernels(getattr(importlib.import_module(_HOMES[name]), name))
