"""Two libraries that no role was fitted to. Keep it so: their score estimates that on a new one."""

import inspect
import pkgutil
from functools import cache, partial
from importlib import import_module

import torch
from torch import nn, zeros

from benchmarks.survey.flow import Specimen
from benchmarks.survey.libraries import on_cpu

# These need other arguments or another input.
_LEFT_OUT = (
    "AuraSR DAT DRUNet DnCNN GFPGAN HAT IPT LaMa MMRealSR SAFMN SAFMNBCIE SPAN Swin2SR SwinIR "
    "Uformer"
)


@cache
def spandrel_models():
    """The first class of each architecture that builds with its defaults, on a small image."""
    from spandrel import architectures

    found = {}
    for package in pkgutil.iter_modules(architectures.__path__):
        module = import_module(f"{architectures.__name__}.{package.name}")
        exported = (getattr(module, name) for name in getattr(module, "__all__", ()))
        cls = next((c for c in exported if inspect.isclass(c) and issubclass(c, nn.Module)), None)
        if cls and package.name not in _LEFT_OUT.split():
            image = torch.rand(1, 3, 64, 64)
            found[package.name] = Specimen(on_cpu(cls), partial(tuple, [image]), device="cpu")
    return found


@cache
def pytorchvideo_models():
    """One size of each convolutional classifier in its hub."""
    from pytorchvideo.models import hub

    def clip(frames, size=224):
        return zeros(2, 3, frames, size, size)

    inputs = {
        "c2d_r50": lambda: (clip(8),),
        "csn_r101": lambda: (clip(32),),
        "efficient_x3d_xs": lambda: (clip(4, 160),),
        "i3d_r50": lambda: (clip(8),),
        "r2plus1d_r50": lambda: (clip(16),),
        "slow_r50": lambda: (clip(8),),
        "slowfast_r50": lambda: ([clip(8), clip(32)],),
        "x3d_xs": lambda: (clip(4, 160),),
    }
    return {name: Specimen(getattr(hub, name), given, "") for name, given in inputs.items()}
