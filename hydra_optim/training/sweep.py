"""Turn a Hydra multirun into a summary, under any launcher and any sweeper.

Hydra hands no results to `on_multirun_end`, and skips it once a job has raised. So each job leaves
a record in the sweep's folder, from whichever process runs it, and `summarised` reads them back.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write

from hydra_optim import private_api
from hydra_optim.training.console import show
from hydra_optim.training.errors import describe
from hydra_optim.training.reports.caveats import caveats
from hydra_optim.training.reports.subject import title
from hydra_optim.training.reports.summary import JobResult, Summary
from hydra_optim.training.runs.results import read_result
from hydra_optim.tuning.files import replacing
from hydra_optim.tuning.leftovers import Leftovers, drop_frames

_RECORDS = ".jobs"


class _Sweep(NamedTuple):
    folder: Path
    is_search: bool
    """By `lr_ratios`, which reports its own answer, and launches no job twice."""


_started_sweep: ContextVar[_Sweep | None] = ContextVar("started_sweep", default=None)


@contextmanager
def summarised() -> Iterator[None]:
    """Wrap a Hydra app: if it ran a sweep, summarise that, even when it was cut short."""
    token = _started_sweep.set(None)
    try:
        yield
    finally:
        sweep = _started_sweep.get()
        _started_sweep.reset(token)
        jobs = _read_jobs(sweep.folder) if sweep else []
        if sweep and jobs and not sweep.is_search:
            _report(Summary(jobs), sweep.folder)
    # A search that ended early has no answer yet, or was another's.
    if sweep and jobs and sweep.is_search:
        _report_search(jobs, sweep.folder)
    if any(job.status in ("failed", "interrupted") for job in jobs):
        raise SystemExit(1)


class RecordJobs(Callback):
    """Records and frees each job of a sweep, and keeps one's failure from ending the others."""

    def __init__(self) -> None:
        private_api.check("job_errors")
        # Launchers pickle this object after `on_multirun_start`, so their workers know the folder.
        self._folder: Path | None = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _aim_search(config.hydra)
        if config.get("dry_run") or config.get("explain"):
            return
        self._folder = Path(config.hydra.sweep.dir).absolute()
        sweep = _Sweep(self._folder, config.hydra.sweeper._target_.endswith(".LrRatios"))
        if not sweep.is_search:  # an earlier sweep in this folder may have had other jobs
            shutil.rmtree(self._folder / _RECORDS, ignore_errors=True)
        _started_sweep.set(sweep)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._leftovers = Leftovers()
        self._record(config, {"status": "interrupted"})  # stands if the job never comes back

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if self._folder is None:
            return
        outcome = job_return._return_value  # the public property raises what the job raised
        if isinstance(outcome, SystemExit | KeyboardInterrupt):  # only Hydra 1.4 reports these
            return
        if job_return.status is JobStatus.FAILED:
            # Not from result.json: a job that was refused its folder leaves another job's there.
            result = {"status": "failed", "error": describe(outcome)}
            show(f"job {config.hydra.job.num} failed: {result['error']}")
            drop_frames(outcome)
        else:
            result = read_result(Path(config.hydra.runtime.output_dir)) or {"status": "no result"}
        self._record(config, result)
        if result["status"] != "finished":
            job_return.status = JobStatus.COMPLETED
            job_return.return_value = _NoMetric(result["status"])
        self._leftovers.collect()

    def _record(self, config: DictConfig, result: dict[str, Any]) -> None:
        if self._folder is None:
            return
        hydra = config.hydra
        job = JobResult(
            hydra.job.num, hydra.runtime.output_dir, _by_key(hydra.overrides.task), result
        )
        (self._folder / _RECORDS).mkdir(parents=True, exist_ok=True)
        with replacing(self._folder / _RECORDS / f"{job.number}.json") as file:
            file.write(json.dumps(asdict(job)).encode())


@dataclass(frozen=True)
class _NoMetric:
    """What an unfinished job returns. A grid ignores it; a search counts the trial as failed."""

    status: str

    def __float__(self) -> float:
        raise RuntimeError(f"the job has no metric ({self.status})")


def _aim_search(hydra: DictConfig) -> None:
    """Left alone, Optuna would look for the lowest accuracy and give up at the first failure.

    No config file can say this for one sweeper only: the others refuse keys that they don't know.
    """
    given = _by_key(hydra.overrides.hydra)
    for key, value in {"direction": "maximize", "max_failure_rate": 1.0}.items():
        if key in hydra.sweeper and f"hydra.sweeper.{key}" not in given:
            # Hydra 1.4 has locked it by now, and wants each job to compose the same sweeper.
            with read_write(hydra):
                hydra.sweeper[key] = value
                hydra.overrides.hydra.append(f"hydra.sweeper.{key}={value}")


def _by_key(overrides: ListConfig) -> dict[str, str]:
    """Overrides as key and value, without Hydra's `+` and quotes."""
    texts = OmegaConf.to_container(overrides, resolve=False)
    assert isinstance(texts, list)
    values = {}
    for override in OverridesParser.create().parse_overrides(texts):
        value = override.value()
        if override.is_delete():
            value = "(removed)"
        elif not isinstance(value, str):
            value = override.get_value_element_as_str()
        values[override.get_key_element().lstrip("+~")] = value
    return values


def _read_jobs(folder: Path) -> list[JobResult]:
    jobs = (
        JobResult(**json.loads(path.read_bytes())) for path in (folder / _RECORDS).glob("*.json")
    )
    return sorted(jobs, key=lambda job: job.number)


def _report(summary: Summary, folder: Path) -> None:
    from hydra_optim.training.reports.summary_plot import plot_summary  # matplotlib is slow to load

    show("\n" + "\n\n".join(filter(None, [summary.table(), "\n".join(caveats(summary))])) + "\n")
    _write_jobs(summary, folder)
    plot_summary(summary, folder / "summary.png")
    show(f"Wrote summary.csv, summary.png and curves.png in {folder}")


def _report_search(jobs: list[JobResult], folder: Path) -> None:
    """The sweeper has given its answer. Only the trainer knows what the plot is of."""
    from hydra_optim.tuning.findings import PLOT
    from hydra_optim.tuning.folder import SearchFolder
    from hydra_optim.tuning.sensitivity_plot import plot_sensitivity

    summary = Summary(jobs)
    subject = title(summary.subjects())
    plot_sensitivity(SearchFolder(folder).load(), folder / PLOT, subject, "validation accuracy")
    _write_jobs(summary, folder)


def _write_jobs(summary: Summary, folder: Path) -> None:
    from hydra_optim.training.reports.sweep_curves import plot_sweep_curves

    with replacing(folder / "summary.csv") as file:
        file.write(summary.csv())
    plot_sweep_curves(summary, folder / "curves.png")
