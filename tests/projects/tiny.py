"""The model and the data on which the projects' numbers were recorded. Neither may change."""

import torch
from torch import nn


def wave(phase, *shape):
    """Numbers that look random, and need no random generator."""
    count = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return torch.sin(phase + 1.7 * count + 0.3 * count**2).view(shape)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(3)
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        return x + self.fc(self.norm(x)).tanh()


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(1, 3))
        self.patch_embed = nn.Linear(2, 3)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(self.blocks(self.patch_embed(x) + self.pos_embed))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)
        self.last_layer = nn.Linear(2, 1)

    def forward(self, x):
        return self.last_layer(self.fc(x).tanh())


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Backbone()
        self.head = Head()
        self.double()
        for index, parameter in enumerate(self.parameters()):
            parameter.data = wave(index + 1, *parameter.shape) / 2

    def forward(self, x):
        return self.head(self.backbone(x))


def batch(step):
    inputs = wave(0.9 * step, 6, 2)
    return inputs, inputs.prod(1, keepdim=True)


def loss_of(model, step, scale):
    """`scale` is chosen for each project, so that its clipping acts in some of the steps."""
    inputs, targets = (tensor.to(model.head.fc.weight.dtype) for tensor in batch(step))
    return scale * nn.functional.mse_loss(model(inputs), targets)


def numbers_of(module):
    """Its weights and running statistics, in one list."""
    tensors = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    return torch.cat([tensor.flatten() for tensor in tensors]).tolist()
