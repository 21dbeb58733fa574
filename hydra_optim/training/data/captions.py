"""A table of image paths and their captions."""

import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.data.images import ImageFiles
from hydra_optim.training.data.source import Splits, UnsplitSource, user_folder, user_path
from hydra_optim.training.data.table import Faults, WantedColumn, read_table

IMAGE_COLUMNS = ("image", "image_path", "image_name", "path", "file", "file_path", "file_name")
TEXT_COLUMNS = ("caption", "text", "title", "description")
_TABLE = "a table of image paths and captions"


@dataclass(kw_only=True)
class Captions(UnsplitSource):
    path: str | None = None
    """The table, delimited or JSON lines. An image may have several rows."""
    val_path: str | None = None
    """A second table to validate on, instead of a share of the first."""
    root: str | None = None
    """The folder that image paths start from. Unset, it is the table's."""
    image_column: str | None = None
    """The header of the image paths, if it is none of the usual ones."""
    text_column: str | None = None
    """The header of the captions, if it is none of the usual ones."""
    encoding: str = "utf-8"
    """The tables' text encoding."""

    def load(self) -> Splits:
        folder, train = self._read(self.path, "data.path")
        if self.val_path:
            val_folder, val = self._read(self.val_path, "data.val_path")
        else:
            # By image: with its other captions in training, an image would not be unseen.
            held = self.hold_out(image for image, _ in train)
            val_folder, val = folder, [row for row in train if row[0] in held]
            train = [row for row in train if row[0] not in held]
        self._require_two_images(train, "train")
        self._require_two_images(val, "validate")
        return Splits(_files(folder, train), _files(val_folder, val), classes=None)

    def place(self) -> Path | None:
        return user_path(self.path, "data.path", _TABLE).resolve()

    def load_whole(self) -> Splits:
        if self.val_path:
            return self.load()
        folder, rows = self._read(self.path, "data.path")
        self._require_two_images(rows, "validate")
        return Splits(ImageFiles([]), _files(folder, rows), classes=None)

    def _require_two_images(self, rows: list[tuple[str, str]], part: str) -> None:
        if (count := len({image for image, _ in rows})) < 2:
            raise ConfigError(
                f"data.path={self.path!r} leaves {count} images to {part} on, and retrieval "
                "needs two or more. Add rows, or change data.val_share."
            )

    def _read(self, value: str | None, key: str) -> tuple[Path, list[tuple[str, str]]]:
        """The images' folder, and each row's image and caption."""
        table = user_path(value, key, _TABLE)
        origin = f"{key}={value!r}"
        folder = (
            user_folder(self.root, "data.root", "the images' folder") if self.root else table.parent
        )
        columns = [
            WantedColumn(
                "data.image_column", [self.image_column] if self.image_column else IMAGE_COLUMNS
            ),
            WantedColumn(
                "data.text_column", [self.text_column] if self.text_column else TEXT_COLUMNS
            ),
        ]
        rows, missing, faults = [], [], Faults()
        for line, (image, text) in read_table(self._text(table, origin), columns, origin, faults):
            image = Path(image.replace("\\", "/")).as_posix()
            rows.append((image, unicodedata.normalize("NFC", " ".join(text.split()))))
            if not os.path.isfile(folder / image):  # noqa: PTH113 (Path.is_file raises on long names)
                missing.append(f"{line} ({image[:200]!r})")
        fault = f"names images that are not in {folder}"
        if len(missing) == len(rows) > 3:  # one cause, which a few examples show
            missing, fault = missing[:3], f"like every other row, {fault}"
        for place in missing:
            fix = "Correct the paths, or set data.root to the folder that they start from."
            faults.add(place, fault, fix)
        faults.raise_any(origin)
        return folder, rows

    def _text(self, table: Path, origin: str) -> str:
        try:
            return table.read_text(self.encoding).removeprefix("\ufeff")
        except OSError as error:
            raise ConfigError(f"{origin}: cannot read {table} ({error.strerror}).") from error
        except UnicodeError as error:
            raise ConfigError(
                f"{origin} is not {self.encoding} text. Save it as CSV in UTF-8, or set "
                "data.encoding, such as cp1252 or utf-16."
            ) from error
        except LookupError as error:
            raise ConfigError(f"data.encoding={self.encoding!r} is unknown. Try utf-8.") from error


def _files(folder: Path, rows: list[tuple[str, str]]) -> ImageFiles:
    return ImageFiles([(folder / image, text) for image, text in rows])
