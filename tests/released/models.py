"""The model and data of the recorded runs. Stored files name them, so never edit or move them."""

import torch
from torch import nn


def pattern(shape, seed):
    """Irregular values between -1 and 1, whose bits are the same on every processor."""
    index = torch.arange(torch.Size(shape).numel()) + 1
    whole = (index * index * 37 + index * (seed + 3) * 101 + seed * seed * 53) % 251
    return ((whole - 125.5) / 128).view(shape)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 5, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 5, 5) / 5)

    def forward(self, inputs):
        return inputs + (self.mix(inputs).tanh() @ self.experts).mean(0)


class Net(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.stem = nn.Linear(4, 5)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(5, num_classes)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, inputs):
        return self.head(self.blocks(self.stem(inputs).tanh()))


def backward(model, step):
    """Give gradients that depend only on the step.

    A forward pass in bf16 differs between processors by more than a lost rounding step does.
    """
    used = [weight for name, weight in model.named_parameters() if name != "unused"]
    gradients = [pattern(w.shape, 10 * step + i).to(w.dtype) for i, w in enumerate(used)]
    torch.autograd.backward(used, gradients)


class Points(torch.utils.data.Dataset):
    classes = ("a", "b", "c")

    def __init__(self, count, sign=1):
        self.inputs, self.sign = pattern((count, 4), count), sign

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], int((self.sign * self.inputs[index, :3]).argmax())


def points(contrary=False):
    """With `contrary`, training makes the validation scores worse."""
    return Points(24), Points(24, sign=-1) if contrary else Points(12)
