"""`.ci/gpu`, as far as it goes without a GPU."""

import importlib
import os
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason=".ci/gpu is a shell script")

SAMPLES = """
import os, pytest
pytestmark = getattr(pytest.mark, "gpu")

def test_fails():
    assert 1 == 2

def test_passes():
    pass

def test_lacks_an_extra():
    raise ModuleNotFoundError("No module named 'peft'")

def test_lacks_a_dependency():
    raise ModuleNotFoundError("No module named 'timm'")
"""


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_report")


def command(tmp_path, *arguments, **variables):
    report = tmp_path / "new/report.md"
    environment = os.environ | {"PYTHON": sys.executable} | variables
    line = [ROOT / ".ci/gpu", "--out", report, *arguments]
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    return done, report.read_text(encoding="utf-8")


def rows(job, ours, peer=None, theirs=1.0):
    of_apex = [0, ours / theirs, 9] if peer == "apex" else None
    found = [{"job": job, "contender": "hydra_optim", "ms": [0, ours, 9], "of_apex": of_apex}]
    return found + [{"job": job, "contender": peer, "ms": [0, theirs, 9]}] * bool(peer)


def test_a_goal_is_met_only_on_every_model(gpu_report):
    fused, report = gpu_report.FUSED_BF16, gpu_report.Report(rehearsal=False)
    for model, lamb in {"small": 1.01, "large": 0.5}.items():
        report.results[model] = [
            *rows("bf16", 2.4, fused, 2.0),
            *rows("fusedlamb", lamb, "apex"),
            *rows("fusednovograd", 0.1),
        ]
    assert [report.verdict(goal) for goal in gpu_report.GOALS] == [
        ("met", "small 1.200, large 1.200"),
        ("missed", "small 1.010, large 0.500"),
        ("not measured", "apex cannot run here"),
        ("not measured", "its benchmark did not run to its end"),
    ]
    assert not report.is_good
    del report.results["small"]
    assert report.is_good
    report.rehearsal = True
    assert {report.verdict(goal)[0] for goal in gpu_report.GOALS} == {"not measured"}


def test_the_goals_name_what_the_benchmark_has(gpu_report):
    source = (ROOT / "benchmarks/contenders.py").read_text(encoding="utf-8")
    for goal in gpu_report.GOALS:
        assert all(f'"{name}"' in source for name in (goal.job, goal.peer, gpu_report.OURS))


@pytest.mark.slow
def test_failures_crashes_and_missing_extras_are_each_reported(gpu_report, tmp_path):
    files = {
        "crash/test_a.py": f"{SAMPLES}\ndef test_crashes():\n    os._exit(9)\n",
        "module/test_b.py": "raise ModuleNotFoundError(\"No module named 'lightning'\")",
        "module/pytest.ini": "[pytest]\naddopts = --import-mode=importlib\npythonpath = .",
        "module/test_borrows.py": "from test_b import helper",
        "module/test_c.py": "def broken(",
        "folder/inner/conftest.py": "raise ModuleNotFoundError(\"No module named 'accelerate'\")",
        "folder/inner/test_d.py": SAMPLES,
        "given/conftest.py": "raise ModuleNotFoundError(\"No module named 'deepspeed'\")",
        "given/test_e.py": SAMPLES,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    report = gpu_report.Report(rehearsal=False)
    paths = [str(tmp_path / name) for name in ("crash", "module", "folder", "given")]
    gpu_report.run_tests(report, gpu_report.Runner(tmp_path), paths, time.monotonic() + 600)
    outcomes = {
        test.rpartition("::")[2].rpartition("/")[2]: end for test, end in report.tests.items()
    }
    assert {test: outcome for test, (outcome, _) in outcomes.items()} == {
        **dict.fromkeys(["test_fails", "test_lacks_a_dependency", "test_c.py"], "failed"),
        **dict.fromkeys(["test_lacks_an_extra", "test_b.py", "inner", "given"], "skipped"),
        "test_borrows.py": "skipped",
        "test_passes": "passed",
        "test_crashes": "unfinished",
    }
    [problem] = report.problems
    assert "crash ended with status 9" in problem
    assert "assert 1 == 2" in report.text() and "2 skipped: needs lightning" in report.text()


def test_a_process_that_hangs_is_ended(gpu_report, tmp_path):
    done = gpu_report.Runner(tmp_path)(
        ["-c", "import signal; signal.pause()"], time.monotonic() + 0.2
    )
    assert done.problem("It") == "It ran out of time."


@pytest.mark.slow
def test_with_no_gpu_it_says_so(tmp_path):
    done, report = command(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "torch finds no GPU" in done.stdout
    assert report.count("not measured") == 4


@pytest.mark.slow
def test_the_rehearsal_goes_on_after_a_failed_test(tmp_path):
    (tmp_path / "test_samples.py").write_text(SAMPLES)
    options = ["--device", "cpu", "--tests", "test_samples.py", "--jobs", "bf16"]
    done, report = command(tmp_path, *options)
    assert done.returncode == 1 and "## Problems" not in report
    assert "2 failed, 1 passed, 1 skipped." in report
    assert "| bf16 | torch fused, losing updates |" in report
    assert all(f"- {fact}: " in report for fact in ("device", "driver", "torch", "Triton", "apex"))
    assert report.count("not measured") == 4
