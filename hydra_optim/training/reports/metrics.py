"""metrics.csv, with a row for each logged step, and the same numbers for TensorBoard."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.reports.spreadsheet_csv import csv_bytes
from hydra_optim.tuning.files import replacing

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Row = dict[str, float]
_OF_A_RULE = "/rule:"
_DEPTH = re.compile(r"\^(\d+)(?=$|[+#])")
"""Under layer decay, the series `NAME^3` is the layer of NAME that has three layers above it."""


def read_metrics(folder: Path) -> list[Row]:
    """The rows of metrics.csv without their empty cells. Each has a `step`."""
    path = folder / "metrics.csv"
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            # A kill during a write can leave the last line cut anywhere, even inside a number.
            lines = (line for line in file if line.endswith("\n"))
            rows = [
                {key: float(cell) for key, cell in row.items() if cell}
                for row in csv.DictReader(lines)
            ]
        return [row | {"step": int(row["step"])} for row in rows if row]
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{path} is not as the trainer wrote it ({error}). Move it away to start a new one."
        ) from None


def by_rule(rows: list[Row]) -> list[Row]:
    """Each rule's series in place of the groups', where the run logged them.

    Groups merge and split with the values of a sweep. A rule keeps its members.
    """
    if not any(_OF_A_RULE in key for row in rows for key in row):
        return rows
    return [
        {k.replace(_OF_A_RULE, "/"): v for k, v in row.items() if _OF_A_RULE in k or "/" not in k}
        for row in rows
    ]


def by_depth(names: Iterable[str]) -> dict[str, dict[int, str]]:
    """For each name that comes in layers, the full name of each layer, from the top down."""
    layers: dict[str, dict[int, str]] = {}
    found = [(match, name) for name in names if (match := _DEPTH.search(name))]
    for match, name in sorted(found, key=lambda pair: int(pair[0][1])):
        layers.setdefault(_DEPTH.sub("", name, count=1), {})[int(match[1])] = name
    return layers


def without_depth(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _DEPTH.search(name)]


class MetricsLog:
    """Writes each row as it comes, so the file can be watched and survives a kill.

    Rows after `resume_step` are dropped, since the resumed run is about to take those steps again.
    """

    def __init__(self, folder: Path, resume_step: int = 0, tensorboard: bool = False) -> None:
        earlier = read_metrics(folder) if resume_step else []
        self._board: SummaryWriter | None = None
        if tensorboard:
            writer = require_tensorboard()
            self._board = writer(str(folder / "tensorboard"), purge_step=resume_step + 1)
        self._path = folder / "metrics.csv"
        self._rewrite([row for row in earlier if row["step"] <= resume_step])

    def write(self, step: int, values: dict[str, float]) -> None:
        row = {"step": step} | {key: float(value) for key, value in values.items()}
        if row.keys() <= set(self._columns):
            with self._path.open("ab") as file:
                file.write(csv_bytes([map(row.get, self._columns)]))
        else:
            self._rewrite([*read_metrics(self._path.parent), row])
        if self._board:
            for key, value in values.items():
                self._board.add_scalar(key, value, step)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _rewrite(self, rows: list[Row]) -> None:
        keys = dict.fromkeys(["step", *(key for row in rows for key in row)])
        self._columns = sorted(keys, key=lambda key: "/" in key)  # the groups' columns go last
        with replacing(self._path) as file:
            file.write(csv_bytes([self._columns, *(map(row.get, self._columns) for row in rows)]))


def require_tensorboard() -> "type[SummaryWriter]":
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError(
            "trainer.tensorboard=true needs TensorBoard. Install it with: pip install tensorboard"
        ) from None
    return SummaryWriter
