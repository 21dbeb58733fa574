"""Images on disk and in memory, as datasets of `(image, target)`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hydra_optim.config.errors import ConfigError, first_line


@dataclass
class ImageArrays:
    pixels: NDArray[np.uint8]
    labels: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.pixels[index]), int(self.labels[index])


@dataclass
class ImageFiles:
    """Each file is read when it is asked for."""

    rows: Sequence[tuple[Path, int | str]]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int | str]:
        path, target = self.rows[index]
        try:
            with Image.open(path) as image:
                return as_rgb(ImageOps.exif_transpose(image)), target
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ConfigError(
                f"data: cannot read the image {path} ({first_line(error)}). Replace or remove it."
            ) from error


def as_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it. `convert` alone clips 16 bits and ignores transparency."""
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range; save the image with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
