"""Models of libraries that have a registry, drawn by a fixed rule and not by choice."""

import inspect
import pkgutil
import random
from functools import cache, partial
from importlib import import_module

import torch
from torch import nn, zeros

from benchmarks.survey.flow import Specimen
from benchmarks.survey.libraries import on_cpu

# Of those drawn, these do not build or run offline with the arguments below.
_LEFT_OUT = (
    "resdropresnet20_cifar10 propainter jasperdr10x5_en ntsnet_cub propainter_ip raft_things "
    "xdensenet40_2_k24_bc_cifar10 pfpcnet SignalJEPA_Contextual AttnSleep EEGDINO EEGSym "
    "MetaNeuromotorHand ZUNA REVE USleep DANCE SensingDynamics"
)
# These need other arguments or another input.
_SPANDREL_LEFT_OUT = (
    "AuraSR DAT DRUNet DnCNN GFPGAN HAT IPT LaMa MMRealSR SAFMN SAFMNBCIE SPAN Swin2SR SwinIR "
    "Uformer"
)


def drawn(names, count):
    sample = random.Random(0).sample(sorted(names), count)
    return [name for name in sample if name not in _LEFT_OUT.split()]


@cache
def pytorchcv_models():
    """The first model from each of 50 of its source files."""
    from pytorchcv import model_provider

    families = {}
    for name, build in model_provider._models.items():
        families.setdefault(inspect.getmodule(build).__name__, name)

    def specimen(name):
        build = partial(model_provider.get_model, name)
        with torch.device("meta"):
            model = build()
        parts = dict(model.named_children())
        is_classifier = {"features", "output"} <= parts.keys()
        vision = "backbone" if "backbone" in parts else "" if is_classifier else None
        return Specimen(build, lambda: (zeros(2, 3, *model.in_size),), vision)

    return {name: partial(specimen, name) for name in drawn(families.values(), 50)}


@cache
def braindecode_models():
    """40 of its models, for four seconds of 22 channels."""
    from braindecode.models.util import models_dict

    def specimen(name):
        build = partial(models_dict[name], n_chans=22, n_outputs=4, n_times=1000, sfreq=250)
        return Specimen(on_cpu(build), lambda: (torch.randn(2, 22, 1000),), device="cpu")

    return {name: partial(specimen, name) for name in drawn(models_dict, 40)}


@cache
def spandrel_models():
    """The first class of each architecture that builds with its defaults, on a small image."""
    from spandrel import architectures

    found = {}
    for package in pkgutil.iter_modules(architectures.__path__):
        module = import_module(f"{architectures.__name__}.{package.name}")
        exported = (getattr(module, name) for name in getattr(module, "__all__", ()))
        cls = next((c for c in exported if inspect.isclass(c) and issubclass(c, nn.Module)), None)
        if cls and package.name not in _SPANDREL_LEFT_OUT.split():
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
