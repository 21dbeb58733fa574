from itertools import pairwise

from torch import nn

from hydra_optim import Selector
from hydra_optim.config.parsing import parse
from hydra_optim.selection.examples import record
from hydra_optim.selection.model.inventory import Inventory
from hydra_optim.selection.selectors import Matcher


def selector(**keys):
    return parse(Selector, keys, "select")


def matcher(model, example=None, **roles):
    recording, roles = record(model, example), {n: selector(**keys) for n, keys in roles.items()}
    return Matcher(Inventory(model), roles, recording)


def match(model, roles=None, example=None, **keys):
    return matcher(model, example, **roles or {}).match(selector(**keys), "select")


def selected(model, roles=None, example=None, **keys):
    parameters = Inventory(model).parameters
    return {parameters[index].name for index in match(model, roles, example, **keys).indices}


def under(model, *paths):
    """The names that torch gives for these modules or parameters."""
    names = {name for name, _ in model.named_parameters()}
    found = [{name for name in names if f"{name}.".startswith(f"{path}.")} for path in paths]
    assert all(found), f"not all of {paths} exist"
    return set().union(*found)


def depths(model, example=None):
    parameters = Inventory(model).parameters
    above = matcher(model, example).layers_above(range(len(parameters)), "group.r").above
    return {parameter.name: above[parameter.index] for parameter in parameters}


def by_path(model, layers):
    """From {path: depth} to {name: depth}."""
    return {name: depth for path, depth in layers.items() for name in under(model, path)}


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Block(Parts):
    def __init__(self, width=8):
        super().__init__(
            norm=nn.LayerNorm(width), fc1=nn.Linear(width, width), fc2=nn.Linear(width, width)
        )


def mlp(*widths):
    """Linear layers at 0, 2, 4..."""
    pairs = ((nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths))
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def blocks(count, width=8):
    return nn.ModuleList(Block(width) for _ in range(count))


def language_model(count=2, tied=False):
    model = Parts(
        embed=nn.Embedding(20, 8),
        blocks=blocks(count),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 20, bias=False),
    )
    if tied:
        model.head.weight = model.embed.weight
    return model


def image_trunk(count=2):
    return Parts(stem=nn.Conv2d(3, 8, 3), blocks=blocks(count))


def text_trunk(count=2):
    return Parts(table=nn.Embedding(20, 8), blocks=blocks(count))
