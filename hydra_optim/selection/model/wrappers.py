"""Seeing through what DDP, FSDP, `torch.compile` and activation checkpointing do to a model."""

import contextlib
import re
import weakref
from typing import Any, cast

from torch import distributed, nn

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.selection.model.patterns import lineage, per_class

# A wrapper's package and class, and what it calls the module inside.
_WRAPPED_CHILD = {
    ("torch", "DataParallel"): "module",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("torch", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("deepspeed", "DeepSpeedEngine"): "module",
}
_FEATURE_OF_CHILD = {
    "_orig_mod": "unwrap_compiled",
    "_checkpoint_wrapped_module": "unwrap_checkpointed",
    "_fsdp_wrapped_module": "unwrap_fsdp1",
}
_PRIVATE_SEGMENTS = re.compile(
    "|".join(rf"\b{child}\." for child in _WRAPPED_CHILD.values() if child.startswith("_"))
)
# These wrappers leave themselves out of a state dict's keys. `torch.compile` does not.
_UNSAVED_SEGMENTS = re.compile(r"\b_(fsdp|checkpoint)_wrapped_module\.")


def check_wrappers_are_known() -> None:
    """A wrapper that we failed to recognise would change names and shapes, with no error."""
    private_api.check("find_compiled")
    private_api.check("find_checkpointed")
    if distributed.is_available() and distributed.is_initialized():
        private_api.check("find_flattened")
        private_api.check("zero3_shapes")


@per_class
def _wrapped_child(cls: type) -> str | None:
    return next((_WRAPPED_CHILD[base] for base in lineage(cls) if base in _WRAPPED_CHILD), None)


def unwrap(module: nn.Module, shapes: dict[int, tuple[int, ...]]) -> nn.Module:
    """The module inside any wrappers. What FSDP1 flattened goes into `shapes`, by tensor id."""
    while child := _wrapped_child(type(module)):
        if child in _FEATURE_OF_CHILD:
            private_api.check(_FEATURE_OF_CHILD[child], module)
        if child == "_fsdp_wrapped_module" and (flat := module._flat_param) is not None:
            shapes.update(_original_shapes(flat))
        module = getattr(module, child)
    return module


def _original_shapes(flat: Any) -> dict[int, tuple[int, ...]]:
    private_api.check("fsdp1_shapes", flat)
    tensors = flat._params
    if tensors is None:
        raise flattened_error()
    pairs = zip(tensors, flat._shapes, strict=True)
    return {id(tensor): tuple(shape) for tensor, shape in pairs}


def flattened_error() -> ConfigError:
    return ConfigError(
        "FSDP has merged this model's parameters into flat tensors, so rules cannot tell them "
        "apart. Wrap it with use_orig_params=True and pass the wrapper, or use fully_shard."
    )


def without_wrappers(name: str) -> str:
    """A name that a model reported about itself, less the segments that only wrappers use."""
    return _PRIVATE_SEGMENTS.sub("", name)


def saved_name(name: str) -> str:
    """A name from a wrapped model's `named_parameters`, as its state dict has it."""
    return _UNSAVED_SEGMENTS.sub("", name)


def bare_name(name: str) -> str:
    """A name from a wrapped model's `named_parameters`, where there is no model to look at."""
    return without_wrappers(name).removeprefix("module.")


def reshard(model: nn.Module | None) -> None:
    """Drop the whole weights that FSDP may keep after a forward pass, which would go stale."""
    for module in model.modules() if model is not None else ():
        if is_fsdp2(type(module)):
            cast(Any, module).reshard()
    for wrapper in fsdp1_wrappers(model):
        # `_is_root` is None until the first forward pass, before which nothing is whole.
        if wrapper._is_root is not None and (handle := wrapper._handle) is not None:
            handle.reshard(handle.uses_sharded_strategy and not handle.needs_unshard())


def abandon_forward(model: nn.Module) -> None:
    """After a pass that raised, FSDP2 would go on to skip its hooks. Older versions cannot help."""
    for module in model.modules():
        if is_fsdp2(type(module)) and hasattr(module, "reset_iter_state"):
            with contextlib.suppress(RuntimeError):  # only a root takes it
                cast(Any, module).reset_iter_state()


_AROUND: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def note_fsdp1(outermost: nn.Module) -> None:
    """Let the modules inside find this wrapper, which knows their shapes and their ranks."""
    _AROUND.update(dict.fromkeys(outermost.modules(), weakref.ref(outermost)))


def fsdp1_wrappers(model: nn.Module | None) -> list[Any]:
    """The FSDP1 wrappers in the model, or in the outer wrapper that `note_fsdp1` was given."""
    modules = list(model.modules()) if model is not None else []
    around = next((_AROUND[module]() for module in modules if module in _AROUND), None)
    return list(filter(_is_fsdp1, modules if around is None else around.modules()))


def shapes_under_fsdp1(model: nn.Module) -> dict[int, tuple[int, ...]]:
    """What a noted wrapper around the model has flattened, by tensor id."""
    shapes: dict[int, tuple[int, ...]] = {}
    for wrapper in fsdp1_wrappers(model) if _AROUND else ():
        unwrap(wrapper, shapes)
    return shapes


def is_fsdp2(cls: type) -> bool:
    return ("torch", "FSDPModule") in lineage(cls)


def _is_fsdp1(module: nn.Module) -> bool:
    return ("torch", "FullyShardedDataParallel") in lineage(type(module))
