"""CSV in which a spreadsheet shows text as text and numbers as numbers."""

import csv
import io
import re
from collections.abc import Iterable

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_number(text: str) -> float | None:
    """The number that `text` spells, if any. Words such as `nan` and `inf` stay words."""
    return float(text) if _NUMBER.fullmatch(text) else None


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")  # a file's name need not be text


def _cell(value: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    is_text = isinstance(value, str) and as_number(value) is None
    return f"'{value}" if is_text and str(value).lstrip().startswith(_FORMULA_STARTS) else value
