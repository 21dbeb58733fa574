"""Models of libraries that have a registry, drawn by a fixed rule and not by choice."""

import inspect
import random
from functools import cache, partial

import torch
from torch import zeros

from benchmarks.survey.flow import Specimen
from benchmarks.survey.libraries import on_cpu

# Of those drawn, these do not build or run offline with the arguments below.
_LEFT_OUT = (
    "resdropresnet20_cifar10 propainter jasperdr10x5_en ntsnet_cub propainter_ip raft_things "
    "xdensenet40_2_k24_bc_cifar10 pfpcnet SignalJEPA_Contextual AttnSleep EEGDINO EEGSym "
    "MetaNeuromotorHand ZUNA REVE USleep DANCE SensingDynamics"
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
