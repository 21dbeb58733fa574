"""A two-tower model that costs nothing to build, for tests of configs."""

import torch
from torch import nn


class SmallModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
        self.text = nn.Module()
        self.text.embed = nn.Embedding(3, 2)
        self.text.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2)) for _ in range(3)
        )
        self.connector = nn.Linear(2, 2)
        self.head = nn.Linear(2, 3)
        self.logit_scale = nn.Parameter(torch.ones(()))


def snapshot(model):
    """Everything about a model that building an optimizer could change."""
    return [(name, p.tolist(), p.requires_grad, p.grad) for name, p in model.named_parameters()]
