"""torchvision's classification datasets, validated on their own test split."""

import gzip
import inspect
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchvision import datasets

from hydra_optim.config.errors import ConfigError, first_line, suggest
from hydra_optim.training.data.custom import describe_splits
from hydra_optim.training.data.images import ImageArrays
from hydra_optim.training.data.source import Examples, LabelledSource, Splits, user_path

IDX_DATASETS = ("MNIST", "FashionMNIST", "KMNIST")
TINY_DATASETS = dict.fromkeys((*IDX_DATASETS, "USPS", "SVHN", "CIFAR10"), 10) | {"CIFAR100": 100}
"""Datasets of at most 32 pixels, and their numbers of classes."""
SPLIT_NAMES = {
    "ImageNet": ("train", "val"),
    "Imagenette": ("train", "val"),
    "OxfordIIITPet": ("trainval", "test"),
    "Places365": ("train-standard", "val"),
}
"""Where the two splits are not called "train" and "test"."""


@dataclass(kw_only=True)
class Torchvision(LabelledSource):
    name: str
    """A class in `torchvision.datasets`."""
    root: str | None = None
    """The folder that holds the dataset's files."""
    download: bool = False
    """Whether torchvision may download missing files into `root`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name not in (known := _datasets_with_splits()):
            raise ConfigError(
                f"data.name={self.name!r} is not a torchvision dataset with a train and a test "
                f"split. {suggest(self.name, known)}"
            )

    def load(self) -> Splits:
        root = user_path(self.root, "data.root", f"the folder of {self.name}")
        dataset = getattr(datasets, self.name)
        if self.name in IDX_DATASETS and not self.args:
            # torchvision reads these files only unpacked and in its own layout.
            for folder in (root, root / self.name / "raw"):
                if any(folder.glob("train-images-idx3-ubyte*")):
                    train, test = _read_idx_pair(folder, "train"), _read_idx_pair(folder, "t10k")
                    return Splits(train, test, dataset.classes)
        parts = self._open(dataset, root, train=True), self._open(dataset, root, train=False)
        return describe_splits(*parts, origin=f"data.name={self.name!r}")

    def class_count(self) -> int | None:
        return TINY_DATASETS.get(self.name)

    def has_tiny_images(self) -> bool:
        return self.name in TINY_DATASETS

    def _open(self, dataset: type[Examples], root: Path, train: bool) -> Examples:
        takes = inspect.signature(dataset).parameters
        args: dict[str, Any] = {"root": str(root)}
        if "train" in takes or "split" in self.args:  # EMNIST's `split` picks the alphabet
            args["train"] = train
        else:
            names = SPLIT_NAMES.get(self.name, ("train", "test"))
            args["split"] = names[0] if train else names[1]
        if self.download:
            args["download"] = True
        try:
            return dataset(**args, **self.args)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"data.name={self.name!r} with data.args={self.args}: {first_line(error)}."
            ) from error
        except (RuntimeError, OSError) as error:
            fix = "Check the folder" + ("" if self.download else ", or add data.download=true")
            raise ConfigError(
                f"data.root={self.root!r}: cannot load {self.name} ({first_line(error)}). {fix}."
            ) from error


def _datasets_with_splits() -> list[str]:
    classes = inspect.getmembers(datasets, inspect.isclass)
    return [
        name for name, cls in classes if {"train", "split"} & {*inspect.signature(cls).parameters}
    ]


def _read_idx_pair(folder: Path, split: str) -> ImageArrays:
    pixels = _read_idx(folder / f"{split}-images-idx3-ubyte", ndim=3)
    labels = _read_idx(folder / f"{split}-labels-idx1-ubyte", ndim=1)
    if len(pixels) != len(labels):
        raise ConfigError(
            f"data.root: {folder} has {len(pixels)} {split} images but {len(labels)} labels. "
            "Download the files again."
        )
    return ImageArrays(pixels, labels)


def _read_idx(path: Path, ndim: int) -> NDArray[np.uint8]:
    """An IDX file of bytes, or its .gz: a magic number, each dimension's size, then the values."""
    header = struct.Struct(f">4x{ndim}I")
    opener = open if path.exists() else gzip.open
    path = path if path.exists() else path.with_suffix(".gz")
    try:
        with opener(path, "rb") as file:
            shape = header.unpack(file.read(header.size))
            return np.frombuffer(file.read(), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise ConfigError(
            f"data.root: cannot read {path} ({first_line(error)}). Download it again."
        ) from error
