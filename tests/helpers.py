"""Small models and loops that the library's tests share."""

import contextlib
import functools
import importlib.util
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import hydra_optim

ROOT = Path(__file__).parent.parent
SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}
ADAMW = {"_target_": "torch.optim.AdamW", "lr": 1e-3, "weight_decay": 0.05}


def presets(folder):
    return sorted(path.stem for path in (ROOT / "conf" / folder).glob("*.yaml"))


def optimizer_presets(but=()):
    """For `parametrize`. One that needs an extra is skipped without it."""
    lacks = importlib.util.find_spec("bitsandbytes") is None
    marks = {"adamw8bit": pytest.mark.skipif(lacks, reason="needs bitsandbytes")}
    names = (name for name in presets("optimizer") if name not in but)
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


def model_of(shapes):
    """Nested plain modules whose parameters have these names and shapes, and are all ones."""
    root = nn.Module()
    for name, shape in shapes.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.register_parameter(leaf, nn.Parameter(torch.ones(shape)))
    return root


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Conv2d(2, 4, 2)
        self.norm = nn.LayerNorm(16)
        self.hidden = nn.Linear(16, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.hidden(self.norm(self.stem(images).flatten(1))).tanh())


def loss_at(model, step):
    """The loss on a batch that depends on `step` alone."""
    generator = torch.Generator().manual_seed(step)
    weight = next(model.parameters())
    images = torch.randn(8, 2, 3, 3, generator=generator).to(weight)
    labels = torch.randint(3, (8,), generator=generator).to(weight.device)
    return nn.functional.cross_entropy(model(images).float(), labels)


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        loss = loss_at(model, step)
        if getattr(optimizer, "is_second_order", False):
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            gradients = torch.autograd.grad(loss, weights, create_graph=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
        else:
            loss.backward()
        optimizer.step()
        model.zero_grad()
        if scheduler is not None:
            scheduler.step()


def unit_step(model, optimizer, gradient=1.0):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.grad = torch.full_like(weight, gradient)
    optimizer.step()


@functools.cache
def composed(*overrides):
    return OmegaConf.to_container(hydra_optim.compose(*overrides), resolve=True)


def build(*overrides, model=None):
    model = Net() if model is None else model
    return model, hydra_optim.build_optimizer(model, composed(*overrides))


def through_a_file(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def assert_identical(first, second):
    """Two models, or two nests of tensors, are equal bit for bit."""
    first, second = (weights(x) if isinstance(x, nn.Module) else x for x in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@contextlib.contextmanager
def leaves_unchanged(model, optimizer):
    before = weights(model), through_a_file(optimizer.state_dict())
    yield
    after = optimizer.state_dict()
    assert_identical(model, before[0])
    assert_identical(after["state"], before[1]["state"])
    assert after["param_groups"] == before[1]["param_groups"]


def distributed_round_trip(folder, source, destination, **options):
    def state_of(model, optimizer):
        pair = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        return dict(zip(("model", "optimizer"), pair, strict=True))

    dcp.save(state_of(*source), storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
    state = state_of(*destination)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        *destination,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**options),
    )


if not hasattr(torch.cpu.Stream, "record_event"):  # what torch 2.6 lacks for FSDP2 on the CPU
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
