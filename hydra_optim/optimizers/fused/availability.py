"""Whether apex can run here, and on these tensors. Nothing imports apex before this module asks."""

import importlib
from collections.abc import Iterable

import torch
from torch import Tensor

from hydra_optim.kernels.tensors import is_sharded

_SOURCE = "Build it from https://github.com/NVIDIA/apex with APEX_CPP_EXT=1 APEX_CUDA_EXT=1."
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def missing_part() -> str | None:
    """Which of the package, its CUDA extension and a GPU is the first to be missing."""
    try:
        importlib.import_module("apex.optimizers")
    except Exception as error:  # Another project's `apex`, or a stale build, can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "apex":
            problem = "is not installed"
        else:
            problem = f"cannot be imported ({type(error).__name__}: {error})"
        return f"NVIDIA's apex package {problem}. {_SOURCE} The `apex` on PyPI is unrelated."
    try:
        importlib.import_module("amp_C")
    except ImportError as error:
        return f"apex is installed, but its CUDA extension is missing ({error}). {_SOURCE}"
    return None if has_gpu() else "apex needs a CUDA GPU, and torch finds none."


def has_gpu() -> bool:
    return torch.cuda.is_available()


def explain_missing_apex() -> str:
    """Why `apex.optimizers.*` cannot be used, and what to do about it."""
    problem = missing_part() or "apex is installed, but has no optimizer of that name."
    return f"{problem} The fused* presets need no apex with optimizer.backend=native."


def unsuitable(name: str, params: Iterable[Tensor]) -> str | None:
    """Why apex's class of this name would mishandle these parameters, if it would."""
    dtypes = (torch.float32, torch.float16, *([torch.bfloat16] if name == "FusedAdam" else []))
    params = list(params)
    for param in params:
        if is_sharded(param):
            return f"apex's {name} cannot take sharded tensors."
        if param.dtype not in dtypes:
            return f"apex's {name} cannot take {param.dtype} parameters."
        if not any(param.is_contiguous(memory_format=layout) for layout in _LAYOUTS):
            return f"apex's {name} takes only contiguous and channels_last parameters."
        if not param.numel():  # If it comes last, the tensors before it are never launched.
            return f"apex's {name} cannot take a parameter with no elements."
    devices = {param.device for param in params}
    if len(devices) > 1 or (torch.cuda.is_available() and any(not p.is_cuda for p in params)):
        found = ", ".join(sorted(map(str, devices)))
        return f"apex's {name} needs all parameters on one GPU, and they are on {found}."
    return None
