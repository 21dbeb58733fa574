"""Turning images into what a model takes."""

import statistics
from collections.abc import Callable
from typing import Any, Self

import torch
from PIL import Image
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn

from hydra_optim.config.errors import first_line
from hydra_optim.config.parsing import mistake
from hydra_optim.training.data.images import as_rgb
from hydra_optim.training.settings import AugmentSettings

TINY = 32
"""The side in pixels at which thumbnails, such as the digits, are trained from scratch."""


class Preprocessing:
    """timm's evaluation transform in two halves, since normalising a whole batch is faster."""

    def __init__(self, input_size: tuple[int, int, int], **settings: Any) -> None:
        config = resolve_data_config({"input_size": input_size, **settings})
        self.input_size = input_size
        self.config: dict[str, Any] = {
            k: list(v) if isinstance(v, tuple) else v for k, v in config.items()
        }
        """Under timm's names, as plain data."""
        self._resize = create_transform(**config, normalize=False)
        self._mean = torch.tensor(config["mean"]).view(-1, 1, 1)
        self._std = torch.tensor(config["std"]).view(-1, 1, 1)

    @classmethod
    def of(cls, model: nn.Module, image_size: int | None, **overrides: Any) -> Self:
        """The preprocessing that a timm model describes, at its own size or at another."""
        config = resolve_data_config(overrides, model=model)
        channels, *sides = config.pop("input_size")
        if getattr(model, "in_chans", channels) == 1:  # its description stays that of colour
            channels = 1
            config |= {key: (statistics.fmean(config[key]),) for key in ("mean", "std")}
        height, width = (image_size, image_size) if image_size else sides
        return cls((channels, height, width), **config)

    def __call__(self, image: Image.Image) -> Tensor:
        return self.normalize(self.resize(as_rgb(image)))

    def resize(
        self, image: Image.Image, transform: Callable[[Image.Image], Tensor] | None = None
    ) -> Tensor:
        """Bytes, as channels × height × width."""
        image = image.convert("L") if self.input_size[0] == 1 else image
        pixels: Tensor = (transform or self._resize)(image)
        return pixels

    def augmenting(self, augment: AugmentSettings) -> Callable[[Image.Image], Tensor]:
        """timm's training transform, for `resize`."""
        height, width = self.input_size[1:]
        try:
            transform: Callable[[Image.Image], Tensor] = create_transform(
                **self.config,
                is_training=True,
                normalize=False,
                scale=(augment.crop_scale, 1.0),
                ratio=None if augment.crop_scale < 1 else (width / height,) * 2,
                hflip=augment.hflip,
                color_jitter=augment.color_jitter,
                auto_augment=augment.auto_augment,
            )
        except (AssertionError, ValueError) as error:
            fix = f"timm refuses it ({first_line(error)}). Try rand-m9-mstd0.5-inc1."
            raise mistake("augment.auto_augment", augment.auto_augment, fix) from error
        return transform

    def normalize(self, batch: Tensor) -> Tensor:
        return batch.float().div_(255).sub_(self._mean).div_(self._std)
