"""The UCI handwritten digits, which ship with the package (see digits-licence.md)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hydra_optim.training.data.images import ImageArrays
from hydra_optim.training.data.source import LabelledSource, Splits, UnsplitSource

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FULL_INK = 16


@dataclass(kw_only=True)
class Digits(LabelledSource, UnsplitSource):
    def load(self) -> Splits:
        rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.uint8, delimiter=",")
        pixels = (rows[:, :-1] * (255 / FULL_INK)).round().astype(np.uint8).reshape(-1, 8, 8)
        labels = rows[:, -1]
        held = np.isin(np.arange(len(rows)), list(self.hold_out(range(len(rows)))))
        return Splits(
            ImageArrays(pixels[~held], labels[~held]),
            ImageArrays(pixels[held], labels[held]),
            NAMES,
        )

    def class_count(self) -> int:
        return len(NAMES)

    def has_tiny_images(self) -> bool:
        return True
