"""Images on disk and in memory, as datasets of `(image, target)`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hydra_optim.config.errors import ConfigError, first_line, some
from hydra_optim.training.errors import MOST_NAMED

_READ_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class UnreadableImage(ConfigError):
    pass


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
            return _read(path), target
        except _READ_ERRORS as error:
            raise UnreadableImage(_cannot_read([f"{path} ({first_line(error)})"])) from error


@contextmanager
def naming_all_unreadable(*datasets: object) -> Iterator[None]:
    """Once one file fails, read them all. Doing so beforehand would delay every sound run."""
    try:
        yield
    except UnreadableImage as error:
        rows = (row for each in datasets if isinstance(each, ImageFiles) for row in each.rows)
        with ThreadPoolExecutor(4) as pool:
            faults = list(filter(None, pool.map(_fault, dict.fromkeys(path for path, _ in rows))))
        raise ConfigError(_cannot_read(faults) if faults else str(error)) from error


def _read(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return as_rgb(ImageOps.exif_transpose(image))


def _fault(path: Path) -> str | None:
    try:
        _read(path)
    except _READ_ERRORS as error:
        return f"{path} ({first_line(error).removesuffix(f' {str(path)!r}')})"
    return None


def _cannot_read(faults: list[str]) -> str:
    images, them = ("the image", "it") if len(faults) == 1 else (f"{len(faults)} images:", "them")
    return f"data: cannot read {images} {some(faults, MOST_NAMED)}. Replace or remove {them}."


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
