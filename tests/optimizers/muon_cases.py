"""Models for Muon, and timm's or torch's class on their pieces as the oracle."""

import contextlib
import functools
import sys

import pytest
import timm.optim.muon
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hydra_optim.optimizers.update import muon
from tests.cuda.models import llama

RATES = {"lr": 0.05, "weight_decay": 0.1}
SPLITS = {
    "qkv": {"select": {"name": "qkv"}, "split": [12, 4, 5]},
    "fused": {"select": {"name": ["c_attn", "up"]}, "split": 3},
    "gate_up": {"select": {"name": "moe.gate_up"}, "split": 2},
}
PIECES = {
    "qkv.weight": lambda tensor: tensor.split([12, 4, 5]),
    "c_attn.weight": lambda tensor: tensor.chunk(3, dim=1),
    "up.weight": lambda tensor: tensor.chunk(3, dim=1),
    "moe.gate_up": lambda tensor: [half for each in tensor for half in each.chunk(2)],
    "moe.down": list,
}


def mixed_model():
    """Sizes that two and four ranks divide unevenly, or leave some ranks nothing of."""
    from transformers.pytorch_utils import Conv1D  # slow, and not every user of this file needs it

    torch.manual_seed(0)
    moe = nn.Module()
    moe.gate_up, moe.down = nn.Parameter(torch.randn(3, 10, 6)), nn.Parameter(torch.randn(4, 6, 5))
    moe.is_transposed = False
    return nn.ModuleDict(
        {
            "wide": nn.Linear(9, 5),
            "tall": nn.Linear(5, 9),
            "square": nn.Linear(8, 8),
            "thin": nn.Linear(8, 1),
            "conv": nn.Conv2d(4, 6, 2).to(memory_format=torch.channels_last),
            "qkv": nn.Linear(12, 21),
            "c_attn": Conv1D(12, 7),
            "up": nn.ConvTranspose1d(5, 12, 2),
            "moe": moe,
        }
    )


def gradient(name, shape, step):
    """Exact in bf16. One parameter has none in the first step, and another none in the second."""
    if (name, step) in (("tall.weight", 0), ("wide.weight", 1)):
        return None
    generator = torch.Generator().manual_seed(1000 * step + sum(name.encode()))
    return torch.randn(shape, generator=generator).bfloat16().float()


def give_gradients(model, step):
    for name, weight in model.named_parameters():
        grad = gradient(name, weight.shape, step)
        weight.grad = None if grad is None else grad.to(weight.dtype)


class ByHand:
    """The class itself, on a tensor for each piece."""

    def __init__(self, model, cls, pieces=PIECES, **options):
        self.weights = {n: w.detach().float().clone() for n, w in model.named_parameters()}
        self.cut = lambda name, tensor: pieces.get(name, lambda whole: [whole])(tensor)
        self.pieces = {name: self.cut(name, weight) for name, weight in self.weights.items()}
        tensors = [piece for pieces in self.pieces.values() for piece in pieces]
        self.optimizer = cls(tensors, **RATES, **options)

    def step(self, step, scale=1.0):
        for name, pieces in self.pieces.items():
            grad = gradient(name, self.weights[name].shape, step)
            grads = [None] * len(pieces) if grad is None else self.cut(name, grad * scale)
            for piece, own in zip(pieces, grads, strict=True):
                piece.grad = own
        self.optimizer.step()

    def check(self, weights, states=None):
        for name, expected in self.weights.items():
            close(weights[name].detach().float(), expected, name)
        for name, entry in (states or {}).items():
            for index, piece in enumerate(self.pieces[name]):
                expected = self.optimizer.state[piece]
                assert entry.keys() == expected.keys(), name
                for key, value in entry.items():
                    found = self.cut(name, value)[index] if getattr(value, "ndim", 0) else value
                    close(found, expected[key], f"{key} of {name}")


def close(found, expected, label):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5, msg=lambda m: f"{label}: {m}")


@contextlib.contextmanager
def iterating_in_fp32():
    """For us and both classes. In bf16, a sum in another order would hide small mistakes."""
    timms = functools.partial(timm.optim.muon.zeropower_via_newtonschulz, dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "PRECISION", torch.float32)
        patch.setattr(timm.optim.muon, "zeropower_via_newtonschulz", timms)
        if module := sys.modules.get("torch.optim._muon"):
            torchs = module._zeropower_via_newtonschulz

            def in_fp32(update, *args):
                update = update.clone()
                update.bfloat16 = lambda: update
                return torchs(update, *args)

            patch.setattr(module, "_zeropower_via_newtonschulz", in_fp32)
        yield


def small_llama(width=32):
    """With the 12 layers of the goals, and Llama's proportions."""
    model = llama(width, width * 11 // 4, layers=12, words=64).to_empty(device="cpu")
    for weight in model.parameters():
        nn.init.normal_(weight)
    return model


class Products(TorchDispatchMode):
    """Counts matrix products, and their multiplications."""

    def __init__(self):
        super().__init__()
        self.calls = self.arithmetic = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            self.calls += 1
            self.arithmetic += args[-2].numel() * args[-1].shape[-1]
        return func(*args, **(kwargs or {}))
