"""A pytest plugin for `gpu_report.py`: a line for each outcome, written as soon as it is known.

So a crash or a kill loses none. A test that needs an optional package that is missing is skipped.
"""

import json
import os
import re
import sys
import traceback
from collections.abc import Generator
from pathlib import Path

import pytest

OPTIONAL = {
    *("accelerate", "amp_C", "apex", "deepspeed", "joblib", "lightning", "optuna", "peft"),
    *("pytorch_optimizer", "schedulefree", "submitit", "tensorboard", "transformers", "triton"),
}

Report = pytest.CollectReport | pytest.TestReport


def _missing_extra(error: str) -> str | None:
    found = re.findall(r"ModuleNotFoundError: No module named '(\w+)'", error)
    return found[-1] if found and found[-1] in OPTIONAL else None


def _skip_if_optional(report: Report) -> Report:
    if report.failed and (extra := _missing_extra(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {extra}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(args: list[str]) -> Generator[None, object, object]:
    """The conftest of the path that pytest is given is imported before anything is collected."""
    try:
        return (yield)
    except Exception as error:
        if not (extra := _missing_extra("".join(traceback.format_exception(error)))):
            raise
        _write(args[-1], "skipped", f"needs {extra}")
        raise SystemExit(pytest.ExitCode.NO_TESTS_COLLECTED) from None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Report, Report]:
    report = yield
    if report.failed:  # pytest keeps the half-run module, which would hide the cause from others
        for name, module in list(sys.modules.items()):
            is_namesake = name.rpartition(".")[2] == collector.path.stem
            if is_namesake and getattr(module, "__file__", None) == str(collector.path):
                del sys.modules[name]
    return _skip_if_optional(report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Report, Report]:
    return _skip_if_optional((yield))


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _write_report(report)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "unfinished", "")  # stands if the test never comes back


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _write_report(report)


def _write_report(report: Report) -> None:
    is_reason = isinstance(report.longrepr, tuple)
    detail = report.longrepr[2].removeprefix("Skipped: ") if is_reason else report.longreprtext
    _write(report.nodeid, report.outcome, detail)


def _write(test: str, outcome: str, detail: str) -> None:
    with Path(os.environ["OUTCOME_LOG"]).open("a", encoding="utf-8") as file:
        print(json.dumps([test, outcome, detail]), file=file)
