"""Run the GPU tests and then the step benchmark, within a time limit, and write one report.

Exits with 0 if nothing failed and no goal was missed, with 2 if there is no GPU, and else with 1.
It imports only the standard library, and does all work in other processes, so that no crash or
hang can cost the report.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
OURS, APEX, FUSED_BF16 = "hydra_optim", "apex", "torch fused, losing updates"  # of contenders.py
TESTS_SHARE = 0.55
"""Of the time. The benchmark gets all that the tests leave."""
GRACE = 3
"""Seconds between asking a process to end and killing it."""

Results = dict[str, list[dict[str, Any]]]
"""The rows of step_time.py, by model."""


class Goal(NamedTuple):
    name: str
    job: str
    peer: str
    limit: float


GOALS = [
    Goal("bf16 AdamW with stochastic rounding, beside torch's fused bf16", "bf16", FUSED_BF16, 1.2),
    Goal("LAMB, beside apex", "fusedlamb", APEX, 1.0),
    Goal("NovoGrad, beside apex", "fusednovograd", APEX, 1.0),
    Goal("clipped AdamW, beside apex", "clip", APEX, 1.0),
]


class Done(NamedTuple):
    status: int | None
    """None if its time ran out."""
    output: str

    def problem(self, what: str) -> str:
        how = "ran out of time" if self.status is None else f"ended with status {self.status}"
        return f"{what} {how}.\n\n{_quoted(self.output)}".rstrip()


@dataclass
class Report:
    rehearsal: bool
    facts: dict[str, str] = field(default_factory=dict)
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)
    results: Results = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def verdict(self, goal: Goal) -> tuple[str, str]:
        """Met, missed or not measured, and the grounds. It must be met on every model."""
        if self.rehearsal:
            return "not measured", "this is a rehearsal on the CPU"
        ratios = {}
        for model, rows in self.results.items():
            job = {row["contender"]: row for row in rows if row["job"] == goal.job}
            if OURS not in job:
                continue
            if goal.peer not in job:
                return "not measured", f"{goal.peer} cannot run here"
            if goal.peer == APEX:
                ratios[model] = job[OURS]["of_apex"][1]
            else:
                ratios[model] = job[OURS]["ms"][1] / job[goal.peer]["ms"][1]
        if not ratios:
            return "not measured", "its benchmark did not run to its end"
        grounds = ", ".join(f"{model} {ratio:.3f}" for model, ratio in ratios.items())
        return "met" if max(ratios.values()) <= goal.limit else "missed", grounds

    @property
    def failures(self) -> dict[str, tuple[str, str]]:
        return {
            test: end for test, end in self.tests.items() if end[0] not in ("passed", "skipped")
        }

    @property
    def is_good(self) -> bool:
        missed = any(self.verdict(goal)[0] == "missed" for goal in GOALS)
        return not (missed or self.failures or self.problems)

    def summary(self) -> str:
        title = "# A rehearsal of the GPU report, on the CPU" if self.rehearsal else "# GPU report"
        facts = "\n".join(f"- {name}: {value}" for name, value in self.facts.items())
        rows = [("goal", "ratio at most", "verdict", "grounds"), ("---",) * 4]
        rows += [(goal.name, f"{goal.limit:g}", *self.verdict(goal)) for goal in GOALS]
        goals = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        counts = Counter(outcome for outcome, _ in self.tests.values())
        tests = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        reasons = Counter(why for outcome, why in self.tests.values() if outcome == "skipped")
        skips = "\n".join(f"- {count} skipped: {why}" for why, count in reasons.most_common())
        parts = [title, facts, "## Goals", goals, "## Tests", f"{tests or 'None ran'}.", skips]
        parts += ["## Problems", *self.problems] if self.problems else []
        return "\n\n".join(filter(None, parts))

    def text(self) -> str:
        parts = [self.summary(), *["## Failed tests"] * bool(self.failures)]
        for test, (outcome, detail) in self.failures.items():
            parts.append(f"`{test}`: {outcome}\n\n{_quoted(detail)}")
        return "\n\n".join([*parts, *self.tables]) + "\n"


def _quoted(output: str) -> str:
    return "\n".join(f"    {line}" for line in output.strip().splitlines()[-30:])


class Runner:
    """Runs this Python on this checkout, whether or not that is what is installed."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.stopped = scratch, Event()

    def __call__(self, arguments: list[str], until: float, **variables: str) -> Done:
        if time.monotonic() >= until or self.stopped.is_set():
            return Done(None, "It was not started.")
        paths = filter(None, [str(ROOT), str(HERE), os.environ.get("PYTHONPATH")])
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
        # A file, since a pipe stays open for as long as any grandchild lives.
        with tempfile.TemporaryFile(dir=self.scratch) as log:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env=environment | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                while (status := process.poll()) is None and time.monotonic() < until:
                    if self.stopped.wait(0.05):
                        break
            finally:
                _end(process)
            log.seek(0)
            return Done(status, log.read().decode(errors="replace"))


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its children. SIGTERM comes first, so that torchrun ends its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)


def describe_machine(report: Report, run: Runner, device: str, until: float) -> None:
    done = run([str(HERE / "gpu_machine.py"), device], until)
    lines = [line for line in done.output.splitlines() if line.startswith('{"device"')]
    if lines:
        report.facts = json.loads(lines[-1])
    else:
        report.problems.append(done.problem(f"Asking torch for a device, in {sys.executable},"))


def folders_with_gpu_tests() -> list[str]:
    files = (path for path in (ROOT / "tests").rglob("*.py") if b"mark.gpu" in path.read_bytes())
    return sorted({str(Path(*path.relative_to(ROOT).parts[:2])) for path in files})


def run_tests(report: Report, run: Runner, paths: list[str], until: float) -> None:
    """A process for each path: after one illegal access, CUDA fails all that follows."""

    def one(number: int, path: str) -> None:
        log = run.scratch / f"outcomes-{number}"
        log.touch()
        options = ["-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
        options += ["-p", "outcome_log", "-p", "no:cacheprovider"]
        options += [f"--basetemp={run.scratch / f'tests-{number}'}"]
        done = run(["-m", "pytest", *options, path], until, OUTCOME_LOG=str(log))
        lines = log.read_text(encoding="utf-8").split("\n")[:-1]  # a kill may cut the last
        outcomes = {test: (outcome, detail) for test, outcome, detail in map(json.loads, lines)}
        report.tests.update(outcomes)
        # 1 is for failed tests, which are listed, and 5 for none.
        if done.status not in (0, 5) and not (done.status == 1 and outcomes):
            report.problems.append(done.problem(f"pytest on {path}"))

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        try:
            list(pool.map(one, range(len(paths)), paths))
        except BaseException:
            run.stopped.set()
            raise
    if not report.rehearsal and all(outcome != "passed" for outcome, _ in report.tests.values()):
        report.problems.append("No GPU test passed.")


def run_benchmarks(
    report: Report, run: Runner, jobs: list[str], options: list[str], until: float
) -> None:
    """A process for each job, one at a time. None may use up the time of the others."""
    for index, job in enumerate(jobs):
        now, folder = time.monotonic(), run.scratch / job
        arguments = [str(HERE / "step_time.py"), *options, "--jobs", job, "--out", str(folder)]
        # More than an even share, since the first also compiles the kernels.
        done = run(arguments, now + (until - now) * min(1, 1.5 / (len(jobs) - index)))
        if done.status != 0:
            report.problems.append(done.problem(f"The benchmark of {job}"))
            continue
        [data] = folder.glob("*.json")
        for model, rows in json.loads(data.read_bytes())["results"].items():
            report.results.setdefault(model, []).extend(rows)
        tables = data.with_suffix(".md").read_text(encoding="utf-8").replace("\n## ", "\n### ")
        report.tables.append(f"## Step time: {job}\n\n{tables.strip()}")


def fill(report: Report, run: Runner, args: argparse.Namespace) -> int:
    """Returns the exit status."""
    start = time.monotonic()
    end = start + args.seconds - 2 * GRACE
    describe_machine(report, run, args.device, min(end, start + 90))
    if report.facts.get("device", "none") == "none":
        if report.facts:
            report.problems.append("torch finds no GPU. To rehearse without one, add --device cpu.")
        return 2
    print(f"Running the tests on {report.facts['device']}.", flush=True)
    paths = [str(path.absolute()) for path in args.tests] or folders_with_gpu_tests()
    run_tests(report, run, paths, min(end, start + TESTS_SHARE * args.seconds))
    print("Timing the step.", flush=True)
    options = ["--device", args.device]
    options += ["--models", "test_resnet", "--rounds", "2"] if report.rehearsal else []
    run_benchmarks(report, run, args.jobs, options, end)
    return 0 if report.is_good else 1


def main() -> int:
    jobs = [goal.job for goal in GOALS]
    parser = argparse.ArgumentParser(prog=".ci/gpu", description=__doc__.split("\nIt imports")[0])
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for a rehearsal")
    add("--out", type=Path, default=ROOT / "outputs/gpu_report.md", help="the report's file")
    add("--seconds", type=float, default=525, help="the limit for all of it (default: 525)")
    add("--tests", type=Path, nargs="+", default=[], help="only the GPU tests in these paths")
    add("--jobs", nargs="+", choices=jobs, default=jobs, help="only these benchmarks")
    args = parser.parse_args()
    report, start, status = Report(rehearsal=args.device == "cpu"), time.monotonic(), 1
    try:  # now, rather than after nine minutes
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text("This report was not finished.\n", encoding="utf-8")
    except OSError as error:
        parser.error(f"--out: {error}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            status = fill(report, Runner(Path(scratch)), args)
    except KeyboardInterrupt:
        report.problems.append("The run was interrupted.")
    except Exception as error:
        report.problems.append(f"The run stopped at {error!r}.")
        raise
    finally:
        report.facts["seconds taken"] = f"{time.monotonic() - start:.0f}"
        args.out.write_text(report.text(), encoding="utf-8")
        print(f"{report.summary()}\n\nThe whole report is in {args.out}")
    return status


if __name__ == "__main__":
    sys.exit(main())
