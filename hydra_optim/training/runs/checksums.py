"""A checksum over the whole of a file of `torch.save`, which is a zip archive.

It stands in the archive's comment, so it is copied with the file, and `torch.load` skips it.
"""

import hashlib
import os
import pickle
import zipfile
from pathlib import Path
from typing import BinaryIO

import torch

_LABEL = b"sha256:"
_DIGITS = 64
_END_RECORD, _END_RECORD_SIZE = b"PK\x05\x06", 22  # it closes with the comment's length
_FOLDER_BIT = 0x10


def append_checksum(file: BinaryIO) -> None:
    file.seek(-2, os.SEEK_END)
    file.write((len(_LABEL) + _DIGITS).to_bytes(2, "little") + _LABEL)
    file.write(_digest(file, file.tell()))


def is_intact(path: Path) -> bool:
    size = path.stat().st_size
    if size < _DIGITS:
        return False
    with path.open("rb") as file:
        file.seek(size - _DIGITS)
        tail = file.read()
        if tail[-_END_RECORD_SIZE:].startswith(_END_RECORD):
            return _entries_are_intact(path)
        return tail == _digest(file, size - _DIGITS)


def _digest(file: BinaryIO, length: int) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(min(length - file.tell(), 1 << 20)):
        digest.update(chunk)
    return digest.hexdigest().encode()


def _entries_are_intact(path: Path) -> bool:
    """For a file with no comment. torch writes a CRC for each entry, but never looks at them."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch takes an entry that is marked as a folder from uninitialised memory.
            if archive.testzip() or any(e.external_attr & _FOLDER_BIT for e in archive.infolist()):
                return False
        with path.open("rb") as file:  # given a path, torch would go by its suffix
            torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return True  # whole, and refused for what it holds by whoever loads it
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged directory makes the two readers raise all kinds
        return False
    return True
