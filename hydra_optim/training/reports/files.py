"""Files that are whole or absent, and CSV that a spreadsheet shows as it was written."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?)", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, so that a kill or a full disk leaves either the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_number(text: str) -> float | None:
    """The number that `text` spells, if any. Words such as `nan` and `inf` stay words."""
    return float(text) if _NUMBER.fullmatch(text) else None


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    is_text = isinstance(value, str) and as_number(value) is None
    return f"'{value}" if is_text and str(value).lstrip().startswith(_FORMULA_STARTS) else value
