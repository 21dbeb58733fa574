"""One model of each timm family, bare and nested, against timm's own parameter groups."""

import warnings
from functools import partial

import timm
import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import nn

from benchmarks.survey.checks import (
    DECAY,
    settings,
    wrong_decay,
    wrong_lrs,
    wrong_muon,
    wrong_tower,
)
from benchmarks.survey.flow import Specimen, judge_of

CLASSES = 997  # no hidden layer has this width


class Captioner(nn.Module):
    """A timm model two levels down, beside a text model, under names that give nothing away."""

    def __init__(self, net):
        super().__init__()
        self.left = nn.ModuleDict({"net": net})
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.right = nn.Sequential(nn.Embedding(100, 8), nn.TransformerEncoder(layer, 2))
        self.classifier = nn.Linear(8, 4)


def names():
    """The first model of each family that has published weights, or else its first."""
    families = [
        timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
        for family in timm.list_modules()
    ]
    return [models[0].partition(".")[0] for models in families if models]


def checks(name):
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        net = timm.create_model(name, num_classes=CLASSES)
        nested = Captioner(net)
        variant = dict(
            timm.create_model(name, num_classes=CLASSES + 1, in_chans=1).named_parameters()
        )
    everything = set(net.parameters())
    # The layers at the two ends are those that change with the channels and the classes.
    ends = {p for n, p in net.named_parameters() if n not in variant or variant[n].shape != p.shape}
    classifier = {p for p in ends if len(p) == CLASSES} | _classifier_by_accessor(net)
    size = net.pretrained_cfg["input_size"]
    traced = judge_of(name, net, Specimen(lambda: net, lambda: (torch.zeros(2, *size),), ""))
    ends |= {net.get_parameter(layer) for layer in traced.first}
    for place, model in (("bare", net), ("nested", nested)):
        yield f"no_decay, {place}", partial(_no_decay, model, net)
        if hasattr(net, "group_matcher"):
            yield f"layer_decay, {place}", partial(_layer_decay, model, net)
    yield "muon, bare", partial(_muon, net, ends | classifier)
    yield "vision_lowlr, bare", partial(wrong_tower, net, "vision_lowlr", everything - classifier)
    yield "vision_lowlr, nested", partial(wrong_tower, nested, "vision_lowlr", everything)
    yield from ((f"{label}, traced", check) for label, check in traced.checks())


def _classifier_by_accessor(net):
    """Some classifiers hold a norm or a hidden layer too."""
    layers = net.get_classifier()
    return set(nn.ModuleList(layers if isinstance(layers, tuple) else [layers]).parameters())


def _exempt(net):
    listed = net.no_weight_decay() if hasattr(net, "no_weight_decay") else ()
    groups = param_groups_weight_decay(net, 0.1, no_weight_decay_list=listed)
    return {tensor for group in groups if not group["weight_decay"] for tensor in group["params"]}


def _no_decay(model, net):
    exempt = _exempt(net)
    return wrong_decay(model, exempt=exempt, decayed=_layer_weights(net) - exempt)


def _layer_decay(model, net):
    groups = param_groups_layer_decay(net, layer_decay=DECAY)
    expected = {tensor: group["lr_scale"] for group in groups for tensor in group["params"]}
    return wrong_lrs(settings(model, "layer_decay"), expected)


def _muon(net, ends):
    hidden = {weight for weight in _layer_weights(net) if min(weight.shape[:2]) > 1}
    return wrong_muon(net, hidden=hidden - ends - _exempt(net), others=ends)


def _layer_weights(net):
    return {layer.weight for layer in net.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
