"""Two-tower models, which embed images and texts in one space (Radford et al. 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hydra_optim.training.models.blueprint import Blueprint, Needs
from hydra_optim.training.models.image import Timm
from hydra_optim.training.models.preprocessing import Preprocessing
from hydra_optim.training.models.text import (
    ByteTransformer,
    HubEncoder,
    HubText,
    SmallText,
    TextTower,
    Tokens,
)

FIRST_SCALE, MAX_SCALE = 1 / 0.07, 100.0  # CLIP's


class TwoTower(nn.Module):
    def __init__(self, vision: Any, text: TextTower) -> None:
        super().__init__()
        self.vision = vision
        self.text = text
        self.connector = nn.Linear(vision.head_hidden_size, text.width)
        # One dimension, since FSDP cannot shard a scalar.
        self.logit_scale = nn.Parameter(torch.full((1,), math.log(FIRST_SCALE)))

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        return self.text.tokenize(texts)

    def forward(self, images: Tensor, **tokens: Tensor) -> tuple[Tensor, Tensor]:
        """A vector for each image and for each text. Their dot products are the logits."""
        image_vectors = normalize(self.connector(self.vision(images)), dim=-1)
        text_vectors = normalize(self.text(**tokens), dim=-1)
        return image_vectors * self.logit_scale.exp().clamp(max=MAX_SCALE), text_vectors


@dataclass
class SmallTowers(Blueprint):
    vision: Timm
    text: SmallText = field(default_factory=SmallText)

    def build(self, needs: Needs) -> tuple[nn.Module, Preprocessing]:
        vision, preprocessing = self.vision.create(needs, num_classes=0, key="model.vision")
        return TwoTower(vision, ByteTransformer(self.text)), preprocessing


@dataclass
class PretrainedTowers(Blueprint):
    vision: Timm
    text: HubText

    def build(self, needs: Needs) -> tuple[nn.Module, Preprocessing]:
        vision, preprocessing = self.vision.create(needs, num_classes=0, key="model.vision")
        return TwoTower(vision, HubEncoder(self.text, needs.load_weights)), preprocessing
