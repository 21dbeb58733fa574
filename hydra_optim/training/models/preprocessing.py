"""Turning images into what a model takes."""

from typing import Any, Self

import torch
from PIL import Image
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn

TINY = 32
"""The side in pixels at which thumbnails, such as the digits, are trained from scratch."""


class Preprocessing:
    """timm's evaluation transform in two halves, since normalising a whole batch is faster."""

    def __init__(self, input_size: tuple[int, int, int], **settings: Any) -> None:
        config = resolve_data_config({"input_size": input_size, **settings})
        self.input_size = input_size
        self._resize = create_transform(**config, normalize=False)
        self._mean = torch.tensor(config["mean"]).view(-1, 1, 1)
        self._std = torch.tensor(config["std"]).view(-1, 1, 1)

    @classmethod
    def of(cls, model: nn.Module, image_size: int | None, **overrides: Any) -> Self:
        """The preprocessing that a timm model describes, at its own size or at another."""
        config = resolve_data_config(overrides, model=model)
        channels, *sides = config.pop("input_size")
        height, width = (image_size, image_size) if image_size else sides
        return cls((channels, height, width), **config)

    def resize(self, image: Image.Image) -> Tensor:
        """Bytes, as channels × height × width."""
        pixels: Tensor = self._resize(image.convert("L") if self.input_size[0] == 1 else image)
        return pixels

    def normalize(self, batch: Tensor) -> Tensor:
        return batch.float().div_(255).sub_(self._mean).div_(self._std)
