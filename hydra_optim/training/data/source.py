"""What every source of data has in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from hydra.utils import to_absolute_path

from hydra_optim.config.errors import ConfigError

Key = TypeVar("Key", int, str)


class Examples(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class Splits:
    """Examples are `(image, class index)` or, where `classes` is None, `(image, caption)`."""

    train: Examples
    val: Examples
    classes: Sequence[str] | None


@dataclass(kw_only=True)
class DataSource(ABC):
    image_size: int | None = field(default=None, metadata={"min": 1})
    """The side in pixels at which the model sees images. Unset, the model chooses."""

    @abstractmethod
    def load(self) -> Splits: ...

    def load_whole(self) -> Splits:
        """For scoring alone: files that bring no split of their own are all validated on."""
        return self.load()

    def place(self) -> Path | None:
        """Where those files are, by which a run knows the data that it was trained on."""
        return None

    def class_count(self) -> int | None:
        """The number of classes, if it can be told without loading the data."""
        return None

    def has_tiny_images(self) -> bool:
        return False

    def caption(self, class_name: str) -> str:
        return class_name


@dataclass(kw_only=True)
class LabelledSource(DataSource):
    prompt: str = "{}"
    """A class's caption for a two-tower model. `{}` stands for the class's name."""

    def __post_init__(self) -> None:
        if "{}" not in self.prompt:
            raise ConfigError(
                f"data.prompt={self.prompt!r} has no place for the class's name. "
                "Add {}, as in 'a photo of a {}'."
            )

    def caption(self, class_name: str) -> str:
        return self.prompt.replace("{}", class_name.replace("_", " "))


@dataclass(kw_only=True)
class UnsplitSource(DataSource):
    val_share: float = field(default=0.2, metadata={"above": 0, "max": 0.9})
    """The share of images kept for validation, where the data brings no split of its own."""

    def hold_out(self, keys: Iterable[Key]) -> set[Key]:
        """The keys to validate on. The seed, the platform and the keys' order play no part."""
        ranked = sorted(set(keys), key=lambda key: hashlib.sha256(str(key).encode()).digest())
        count = max(1, round(len(ranked) * self.val_share))
        return set(ranked[: min(count, len(ranked) - 1)])


def user_path(value: str | None, key: str, meaning: str) -> Path:
    """A path from the config, relative to where the command was given."""
    if not value:
        raise ConfigError(f"{key} is not set. Give {meaning}: {key}=PATH.")
    return Path(to_absolute_path(str(Path(value).expanduser())))


def user_folder(value: str | None, key: str, meaning: str) -> Path:
    folder = user_path(value, key, meaning)
    if not folder.is_dir():
        raise ConfigError(f"{key}={value!r}: there is no folder {folder}. Give {meaning}.")
    return folder
