"""A sweep's jobs, averaged over seeds and ranked: the table and summary.csv."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from hydra_optim.training.console import escape_controls
from hydra_optim.training.reports.spreadsheet_csv import as_number, csv_bytes
from hydra_optim.training.reports.subject import Subject


@dataclass(frozen=True)
class JobResult:
    number: int
    folder: str
    overrides: dict[str, str]
    result: dict[str, Any]

    @property
    def status(self) -> str:
        return str(self.result["status"])

    def metric(self, name: str) -> float | None:
        """Only a finished job's numbers can be compared with others."""
        return self.result.get(name) if self.status == "finished" else None


@dataclass(frozen=True)
class Setting:
    """The jobs that differ in nothing but the seed."""

    values: dict[str, str]
    jobs: list[JobResult]

    def scores(self, name: str = "val_accuracy") -> list[float]:
        return [score for job in self.jobs if (score := job.metric(name)) is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(scores) if (scores := self.scores()) else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over seeds."""
        return statistics.stdev(scores) if len(scores := self.scores()) > 1 else None

    @property
    def val_examples(self) -> int | None:
        sizes = (size for job in self.jobs if (size := job.result.get("val_examples")))
        return min(sizes, default=None)

    @property
    def sampling_error(self) -> float | None:
        """The standard error of an accuracy that was measured on so many examples."""
        if self.mean is None or not self.val_examples:
            return None
        return math.sqrt(self.mean * (1 - self.mean) / self.val_examples)

    @property
    def complete(self) -> bool:
        return len(self.scores()) == len(self.jobs)


class Summary:
    def __init__(self, jobs: list[JobResult]) -> None:
        self.jobs = jobs
        self._keys = list(dict.fromkeys(key for job in jobs for key in job.overrides))
        self._varied = [
            key for key in self._keys if len({job.overrides.get(key) for job in jobs}) > 1
        ]
        self.swept = [key for key in self._varied if key != "seed"]
        groups: dict[tuple[str, ...], list[JobResult]] = {}
        for job in jobs:
            groups.setdefault(tuple(job.overrides.get(k, "") for k in self.swept), []).append(job)
        self.settings = [
            Setting(dict(zip(self.swept, values, strict=True)), members)
            for values, members in groups.items()
        ]
        self.ranked = sorted(self.settings, key=_standing)

    def subjects(self) -> list[Subject]:
        return [Subject.of_run(Path(j.folder), j.result.get("val_examples")) for j in self.jobs]

    def csv(self) -> bytes:
        """A row for each job, in the order of the jobs."""
        rows = sorted((row for group in self._rows() for row in group), key=lambda row: row["job"])
        first = ["job", *self._keys, "status", "steps", "val_loss", "val_accuracy"]
        last = ["val_accuracy_mean", "val_accuracy_std", "seeds", "rank", "error", "folder"]
        others = [key for row in rows for key in row if key not in last]
        columns = list(dict.fromkeys(first + others + last))
        return csv_bytes([columns, *([row.get(column) for column in columns] for row in rows)])

    def table(self) -> str:
        """A row for each job, the best setting first, then the errors in full."""
        averaged = len(self.settings) < len(self.jobs)
        seed = ["seed"] if "seed" in self._varied else []
        mean = ["mean ± std"] if averaged else []
        results = [job.result for job in self.jobs]
        steps = ["best_step"] * any("best_step" in result for result in results)
        steps += ["steps"] * any(result.get("stopped_early") for result in results)
        header = ["rank", *self.swept, *mean, *seed, "val_accuracy", "val_loss", *steps]
        lines = [[*header, "status", "job"]]
        for setting, rows in zip(self.ranked, self._rows(), strict=True):
            shared = [str(rows[0]["rank"] or "-"), *map(shorten, setting.values.values())]
            shared += [_mean_and_spread(setting)] * averaged
            for job in setting.jobs:
                seeds = [job.overrides.get(key, "") for key in seed]
                scores = [_score(job.metric(name)) for name in ("val_accuracy", "val_loss")]
                scores += [str(job.result.get(key, "-")) for key in steps]
                lines.append([*shared, *seeds, *scores, job.status, str(job.number)])
                shared = [""] * len(shared)
        return "\n".join(_aligned(lines) + self._errors())

    def _errors(self) -> list[str]:
        numbers: dict[str, list[str]] = {}
        for job in self.jobs:
            if error := job.result.get("error"):
                numbers.setdefault(error, []).append(str(job.number))
        return [f"\njob {', '.join(jobs)}: {error}" for error, jobs in numbers.items()]

    def _rows(self) -> list[list[dict[str, Any]]]:
        """For each setting in rank order, everything that is known of each of its jobs."""
        return [
            [
                {k: v for k, v in job.result.items() if _is_cell(v) and k != "format"}
                | job.overrides
                | {
                    "job": job.number,
                    "val_accuracy_mean": setting.mean,
                    "val_accuracy_std": setting.spread,
                    "seeds": len(setting.scores()),
                    "rank": None if setting.mean is None else rank,
                    "folder": job.folder,
                }
                for job in setting.jobs
            ]
            for rank, setting in enumerate(self.ranked, start=1)
        ]


def shorten(value: str) -> str:
    """A sampled number to four digits. What a person could have typed stays as it is."""
    number = as_number(value)
    return f"{number:.4g}" if number is not None and "." in value and len(value) > 12 else value


def _standing(setting: Setting) -> tuple[bool, float, float]:
    """A mean over the seeds that survived flatters a setting, so complete ones come first."""
    losses = setting.scores("val_loss")
    return (
        not setting.complete,
        math.inf if setting.mean is None else -round(setting.mean, 12),
        statistics.fmean(losses) if losses else math.inf,
    )


def _is_cell(value: object) -> bool:
    return not isinstance(value, dict | list)


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _mean_and_spread(setting: Setting) -> str:
    text = _score(setting.mean)
    if setting.spread is not None:
        text += f" ± {setting.spread:.4f}"
    if setting.mean is not None and not setting.complete:
        text += f" ({len(setting.scores())} of {len(setting.jobs)})"
    return text


def _aligned(lines: list[list[str]]) -> list[str]:
    cells = [[" ".join(escape_controls(cell).split()) for cell in line] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in cells
    ]
