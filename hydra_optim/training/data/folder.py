"""A folder of images with a subfolder for each class."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra_optim.config.errors import ConfigError, some, suggest, warn
from hydra_optim.training.data.images import ImageFiles
from hydra_optim.training.data.source import LabelledSource, Splits, UnsplitSource, user_folder
from hydra_optim.training.errors import MOST_NAMED

SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[pg]m)", re.IGNORECASE)
SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")

Classes = dict[str, list[Path]]


@dataclass(kw_only=True)
class ImageFolder(LabelledSource, UnsplitSource):
    root: str | None = None
    """Holds a folder for each class, or `train` and `val` folders that do."""

    def load(self) -> Splits:
        train_folder, val_folder = self._folders()
        train = _list_classes(train_folder)
        if len(train) < 2:
            raise ConfigError(
                f"data.root={self.root!r}: {train_folder} needs a subfolder of images for each of "
                f"at least two classes, and has {len(train)}."
            )
        if val_folder:
            val = _list_classes(val_folder)
        else:
            train, val = self._split(train, train_folder)
        if not any(val.values()):
            raise ConfigError(
                f"data.root={self.root!r} has no images to validate on. Put some in a subfolder "
                f"for each class, in {val_folder or train_folder}."
            )
        if strays := [name for name in val if name not in train]:
            hint = suggest(strays[0], train)
            are = "class {} is" if len(strays) == 1 else "classes {} are"
            raise ConfigError(
                f"data.root={self.root!r}: the {are.format(some(map(repr, strays), MOST_NAMED))} "
                f"in {val_folder} but not in {train_folder}. {hint if len(hint) < 200 else ''}"
            )
        classes = list(train)
        return Splits(_labelled(train, classes), _labelled(val, classes), classes)

    def load_whole(self) -> Splits:
        folder, val_folder = self._folders()
        if val_folder or not (images := _list_classes(folder)):
            return self.load()
        return Splits(ImageFiles([]), _labelled(images, list(images)), list(images))

    def place(self) -> Path | None:
        return self._folders()[0].resolve()

    def class_count(self) -> int | None:
        return len(_subfolders(self._folders()[0])) if self.root else None

    def _folders(self) -> tuple[Path, Path | None]:
        root = user_folder(self.root, "data.root", "a folder with a subfolder for each class")
        found = {folder.name.lower(): folder for folder in _subfolders(root)}
        train, val = self._find_split(found, TRAIN_NAMES), self._find_split(found, VAL_NAMES)
        # Beside "bus" and "car", a "train" that holds only images is a class.
        if not train or not (val or _subfolders(train)):
            return root, None
        if not val and len(found) > 1:
            if train.name.lower() not in TRAIN_NAMES:
                warn(
                    f"data.root: {train.name!r} is taken as a class. If it is the training split, "
                    "give that folder as data.root."
                )
                return root, None
            raise ConfigError(
                f"data.root={self.root!r}: {train.name!r} could be a class or the training split. "
                f"Rename the class, add a 'val' folder or give data.root={train}."
            )
        return train, val

    def _find_split(self, found: dict[str, Path], names: Sequence[str]) -> Path | None:
        """By its whole name or else, as in `training_set` and `seg_test`, by a word of it."""
        if exact := next((found[name] for name in names if name in found), None):
            return exact
        # `toy_train` and `test_tube` can be classes, but hardly the only ones.
        only_splits = all(_has_word(folder, TRAIN_NAMES + VAL_NAMES) for folder in found.values())
        candidates = [f for f in found.values() if only_splits or _subfolders(f)]
        for name in names:
            named = [folder for folder in candidates if _has_word(folder, [name])]
            if len(named) > 1:
                raise ConfigError(
                    f"data.root={self.root!r}: {some(repr(folder.name) for folder in named)} "
                    f"could each be the split {names[0]!r}. Rename the right one to that."
                )
            if named:
                return named[0]
        return None

    def _split(self, classes: Classes, root: Path) -> tuple[Classes, Classes]:
        """Hold out a share of each class, by name, so that moving the folder changes nothing."""
        train, val = {}, {}
        for name, paths in classes.items():
            keys = {path: path.relative_to(root).with_suffix("").as_posix() for path in paths}
            held = self.hold_out(keys.values())
            train[name] = [path for path in paths if keys[path] not in held]
            val[name] = [path for path in paths if keys[path] in held]
        return train, val


def _has_word(folder: Path, words: Sequence[str]) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()
    return any(re.search(rf"(?<![a-z]){word}(set|data)?(?![a-z])", spaced) for word in words)


def _labelled(images: Classes, classes: list[str]) -> ImageFiles:
    return ImageFiles(
        [(path, label) for label, name in enumerate(classes) for path in images.get(name, [])]
    )


def _list_classes(root: Path) -> Classes:
    classes: Classes = {}
    skipped = [path for path in _entries(root) if _is_image(path) and not path.is_dir()]
    for folder in _subfolders(root):
        files = list(_files_under(folder))
        if images := [path for path in files if _is_image(path)]:
            classes[folder.name] = images
            skipped += [path for path in files if not _is_image(path)]
        else:
            skipped.append(folder)
    if classes and skipped:
        names = some(str(path.relative_to(root)) for path in skipped)
        warn(
            f"data.root: these are not images in a class's folder, and so are left out of {root}: "
            f"{names}."
        )
    return classes


def _is_image(path: Path) -> bool:
    return bool(SUFFIX.fullmatch(path.suffix))


def _entries(folder: Path) -> list[Path]:
    return sorted(
        (
            path
            for path in folder.iterdir()
            if not path.name.startswith(".") and path.name.lower() not in SYSTEM_NAMES
        ),
        key=lambda path: path.name,
    )


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files_under(folder: Path) -> Iterator[Path]:
    for path in _entries(folder):
        yield from _files_under(path) if path.is_dir() else [path]
