"""Files that a killed process cannot leave half written, and locks for one process at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

LOCK_WAIT = 7  # seconds: the data workers of a killed run hold on to its lock for up to five


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, if_taken: Exception) -> Iterator[None]:
    """Hold the lock file at `path`. Raises `if_taken` if another process does not let go of it."""
    try:
        held = FileLock(path).acquire(timeout=LOCK_WAIT)
    except Timeout:
        raise if_taken from None
    with held:
        yield
