"""Three small real tasks with three lrs each, on which to compare searches.

Each config has `optimizer.lr` and two rules with an `lr_mult`, and starts where a user might.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import hydra_optim
from hydra_optim.training.data.digits import NAMES, Digits
from hydra_optim.training.data.torchvision_sets import Torchvision

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
ADAMW = {"_target_": "torch.optim.AdamW", "lr": 1e-3, "weight_decay": 0.05}
SGD = {"_target_": "torch.optim.SGD", "lr": 1e-2, "momentum": 0.9}

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Examples, Examples]]
    optimizer: dict
    parts: dict[str, float]
    """The modules that have a rule, and the `lr_mult` that each starts with."""
    steps: int
    lowest_lr: float
    """Methods that need a range get the three decades from here up, for each part."""

    def config(self) -> dict:
        rules = {name: {"select": {"name": name}, "lr_mult": m} for name, m in self.parts.items()}
        schedule = {"kind": "cosine", "warmup": 0.1}
        return {"optimizer": dict(self.optimizer), "group": rules, "schedule": schedule}

    def run(self, cfg: dict, seed: int) -> float:
        """The validation loss after training. The seed draws new weights and the batches."""
        (inputs, labels), (val_inputs, val_labels) = self.data()
        torch.manual_seed(seed)
        model = self.model()
        optimizer = hydra_optim.build_optimizer(model, cfg)
        scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps=self.steps)
        for batch in torch.randint(len(labels), (self.steps, 32)):
            loss = cross_entropy(model(inputs[batch]), labels[batch])
            if not loss.isfinite():
                return math.nan
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            return cross_entropy(model.eval()(val_inputs), val_labels).item()


def tensors(split, count: int | None = None) -> Examples:
    pixels = torch.tensor(split.pixels[:count]).float() / 255
    return (pixels[:, None] - 0.3) / 0.35, torch.tensor(split.labels[:count]).long()


@functools.cache
def digits() -> tuple[Examples, Examples]:
    splits = Digits(val_share=0.5).load()
    return tensors(splits.train), tensors(splits.val)


@functools.cache
def fashion(train: int, val: int) -> tuple[Examples, Examples]:
    splits = Torchvision(name="FashionMNIST", root=FASHION_MNIST).load()
    return tensors(splits.train, train), tensors(splits.val, val)


class TwoTowers(nn.Module):
    """Matches a digit's image with its name, spelled out."""

    def __init__(self) -> None:
        super().__init__()
        self.vision = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.GELU(), nn.Flatten(), nn.Linear(576, 64), nn.GELU()
        )
        self.text = nn.Sequential(
            nn.Embedding(128, 16), nn.Flatten(), nn.Linear(80, 64), nn.GELU(), nn.Linear(64, 32)
        )
        self.connector = nn.Linear(64, 32)
        self.names = torch.tensor([list(name.ljust(5).encode()) for name in NAMES])

    def forward(self, images: Tensor) -> Tensor:
        return (
            10 * normalize(self.connector(self.vision(images))) @ normalize(self.text(self.names)).T
        )


def perceptron() -> nn.Module:
    first = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU())
    middle = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    return nn.Sequential(OrderedDict(first=first, middle=middle, head=nn.Linear(64, 10)))


@functools.cache
def resnet() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


@functools.cache
def resnet_features() -> tuple[Examples, ...]:
    """What the frozen layers, up to the second stage, make of each image."""
    net = resnet()
    frozen = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2)
    with torch.no_grad():
        return tuple((frozen(x.expand(-1, 3, -1, -1)), y) for x, y in fashion(1000, 600))


def resnet_top() -> nn.Module:
    """The third stage's two pretrained blocks, under a new head."""
    lower, upper = deepcopy(resnet().layer3).train()
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    return nn.Sequential(OrderedDict(lower=lower, upper=upper, head=head))


TASKS = {
    "two towers": Task(TwoTowers, digits, ADAMW, {"vision": 0.1, "text": 0.1}, 100, 1e-4),
    "overfitting": Task(
        perceptron, lambda: fashion(200, 2000), SGD, {"first": 1, "middle": 1}, 300, 1e-3
    ),
    "pretrained": Task(resnet_top, resnet_features, ADAMW, {"lower": 0.1, "upper": 0.1}, 24, 1e-4),
}
