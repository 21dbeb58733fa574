"""Reading chosen columns of a table, as people and spreadsheets save one, or of JSON lines."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.training.errors import MOST_NAMED

DELIMITERS = ",\t;|"
HEADER_LINES = 50
"""How far down the header may be."""
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class WantedColumn:
    key: str
    """The config key that names this column."""
    names: Sequence[str]
    """What it may be called."""

    def positions(self, cells: Sequence[str]) -> list[int]:
        wanted = {_plain(name) for name in self.names}
        return [index for index, cell in enumerate(cells) if _plain(cell) in wanted]


@dataclass
class Faults:
    """What is wrong with a file's rows, gathered so that one message can give it all."""

    _places: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    def add(self, place: object, fault: str, fix: str) -> None:
        self._places.setdefault((fault, fix), []).append(str(place))

    def raise_any(self, origin: str) -> None:
        sentences = [
            f"line{'s' * (len(places) > 1)} {some(places, MOST_NAMED)}: {fault}. {fix}"
            for (fault, fix), places in self._places.items()
        ]
        if sentences:
            raise ConfigError(f"{origin}, {' Also '.join(sentences)}")


Rows = Iterator[tuple[int, list[str]]]


def read_table(text: str, columns: Sequence[WantedColumn], origin: str, faults: Faults) -> Rows:
    """Each sound row's line number and its cells in `columns`. The others go to `faults`."""
    lines = io.StringIO(text, newline=None).readlines()
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    return (_read_json if is_json else _read_delimited)(lines, columns, origin, faults)


def _read_json(
    lines: list[str], columns: Sequence[WantedColumn], origin: str, faults: Faults
) -> Rows:
    """One object on each line. A list of texts in the last column stands for a row each."""
    for line, text in enumerate(lines, start=1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            faults.add(line, "not a JSON object", "Write one whole object on each line.")
            continue
        values = [_json_value(record, column, origin) for column in columns]
        lasts = values[-1] if isinstance(values[-1], list) and values[-1] else values[-1:]
        for cells in ([*values[:-1], last] for last in lasts):
            bad = [c for c, cell in zip(columns, cells, strict=True) if not _is_text(cell)]
            for column in bad:
                fix = f"Fill it in, remove the line, or name your key in {column.key}."
                faults.add(line, f"no text for {column.names[0]!r}", fix)
            if not bad:
                yield line, [cell.strip() for cell in cells]


def _json_value(record: dict[str, Any], column: WantedColumn, origin: str) -> Any:
    keys = list(record)
    return record[keys[_only_position(column, keys, origin)]] if column.positions(keys) else None


def _is_text(value: object) -> bool:
    """JSON can spell half of an emoji, which nothing can encode."""
    return isinstance(value, str) and bool(value.strip()) and not _SURROGATE.search(value)


def _read_delimited(
    lines: list[str], columns: Sequence[WantedColumn], origin: str, faults: Faults
) -> Rows:
    start, delimiter = _find_header(lines, columns, origin)
    rows = _rows(lines, start, delimiter, faults)
    first, header = next(rows, (0, []))
    if first != start + 1:
        faults.raise_any(origin)
    positions = [_only_position(column, header, origin) for column in columns]
    width = 1 + max(index for index, name in enumerate(header) if name)
    for line, cells in rows:
        if not any(cells) or cells == header:  # joined files repeat their header
            continue
        if any(cells[width:]):
            fix = f"Put double quotes around a text that contains {delimiter!r}."
            faults.add(line, "more cells than the header has", fix)
            continue
        cells += [""] * width
        empty = [header[position] for position in positions if not cells[position]]
        for name in empty:
            faults.add(line, f"{name!r} is empty", "Fill it in or remove the row.")
        if not empty:
            yield line, [cells[position] for position in positions]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _find_header(lines: list[str], columns: Sequence[WantedColumn], origin: str) -> tuple[int, str]:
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


def _only_position(column: WantedColumn, header: list[str], origin: str) -> int:
    first, *others = column.positions(header)
    if others:
        raise ConfigError(
            f"{origin} has both {header[first]!r} and {header[others[0]]!r}. "
            f"Choose with {column.key}, or rename one."
        )
    return first


def _rows(lines: list[str], start: int, delimiter: str, faults: Faults) -> Rows:
    while start < len(lines):
        # Strict, or a quote that is never closed would take the rest of the file into one cell.
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = start + 1
        try:
            for cells in reader:
                yield line, [cell.strip() for cell in cells]
                line = start + reader.line_num + 1
            return
        except csv.Error:
            fix = 'Put the whole cell in quotes, and write a quote inside it as "".'
            faults.add(line, "a quote is misplaced or never closed", fix)
            start = line
