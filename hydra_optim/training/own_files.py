"""Where a user's own presets, experiment files and modules are found."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.conf import HydraConf
from hydra.utils import to_absolute_path

_FOLDER_OPTIONS = {"command-line": "--config-dir", "main": "--config-path"}


def experiment_folder() -> Path | None:
    """The folder here that holds `experiment/`."""
    return next((path for path in (Path("conf"), Path()) if (path / "experiment").is_dir()), None)


def preset_options(context: HydraConf) -> list[str]:
    """The options with which Hydra would find this job's presets again, from anywhere."""
    options = [
        f"{_FOLDER_OPTIONS[source.provider]}={source.path}"
        for source in context.runtime.config_sources
        if source.schema == "file" and source.provider in _FOLDER_OPTIONS
    ]
    name = context.job.config_name
    return options if name == "config" else [*options, f"--config-name={name}"]


def search_folders(options: Iterable[str]) -> list[Path]:
    """Where the command was given, and in and around each folder of presets."""
    pairs = (option.split("=", 1) for option in options)
    presets = [Path(value) for name, value in pairs if name in _FOLDER_OPTIONS.values()]
    around = [path for each in presets for path in (each, each / "experiment")]
    around += [each.parent for each in presets if each.name == "conf"]
    return [Path(to_absolute_path(os.curdir)), *around]


@contextmanager
def importable(folders: Iterable[Path]) -> Iterator[None]:
    """Last on the path, so that a user's `datasets.py` hides no package that we import."""
    added = [text for text in dict.fromkeys(map(str, folders)) if text not in sys.path]
    sys.path.extend(added)
    try:
        yield
    finally:
        sys.path[:] = [text for text in sys.path if text not in added]
