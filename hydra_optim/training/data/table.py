"""Reading chosen columns of a delimited table, as people and spreadsheets save one."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hydra_optim.config.errors import ConfigError

DELIMITERS = ",\t;|"
HEADER_LINES = 50
"""How far down the header may be."""


@dataclass
class Column:
    key: str
    """The config key that names this column."""
    names: Sequence[str]
    """What it may be called."""

    def positions(self, cells: Sequence[str]) -> list[int]:
        wanted = {_plain(name) for name in self.names}
        return [index for index, cell in enumerate(cells) if _plain(cell) in wanted]


def read_table(
    text: str, columns: Sequence[Column], origin: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and its cells in `columns`, none of them empty."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter = _find_header(lines, columns, origin)
    rows = _rows(lines, start, delimiter, origin)
    _, header = next(rows)
    positions = [_only_position(column, header, origin) for column in columns]
    width = 1 + max(index for index, name in enumerate(header) if name)
    for line, cells in rows:
        if not any(cells) or cells == header:  # joined files repeat their header
            continue
        if any(cells[width:]):
            raise ConfigError(
                f"{origin}, line {line}: more cells than the header has. "
                f"Put double quotes around a text that contains {delimiter!r}."
            )
        cells += [""] * width
        for position in positions:
            if not cells[position]:
                raise ConfigError(
                    f"{origin}, line {line}: {header[position]!r} is empty. "
                    "Fill it in or remove the row."
                )
        yield line, [cells[position] for position in positions]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _find_header(lines: list[str], columns: Sequence[Column], origin: str) -> tuple[int, str]:
    """The first line that names every column, and the delimiter under which it does."""
    for start in range(min(len(lines), HEADER_LINES)):
        for delimiter in DELIMITERS:
            cells = next(
                csv.reader(lines[start : start + 1], delimiter=delimiter, skipinitialspace=True)
            )
            if all(column.positions(cells) for column in columns):
                return start, delimiter
    first = next((line.strip()[:80] for line in lines if line.strip()), "")
    raise ConfigError(
        f"{origin} starts with {first!r} and has no header with the columns "
        f"{' and '.join(repr(column.names[0]) for column in columns)}. Add one, or name yours in "
        f"{' and '.join(column.key for column in columns)}."
    )


def _only_position(column: Column, header: list[str], origin: str) -> int:
    first, *others = column.positions(header)
    if others:
        raise ConfigError(
            f"{origin} has both {header[first]!r} and {header[others[0]]!r}. "
            f"Choose with {column.key}, or rename one."
        )
    return first


def _rows(
    lines: list[str], start: int, delimiter: str, origin: str
) -> Iterator[tuple[int, list[str]]]:
    # Strict, or a quote that is never closed would take the rest of the file into one cell.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{origin}, line {line}: a quote is misplaced or never closed ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from error
