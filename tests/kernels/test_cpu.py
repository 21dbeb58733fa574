"""What is particular to the C kernels."""

import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hydra_optim import kernels
from hydra_optim.kernels import choice, cpu
from tests.helpers import ROOT
from tests.kernels.cases import ALGORITHMS, SHAPES, Case

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(autouse=True)
def c_kernels(use):
    use("c")
    yield
    torch.set_num_threads(1)


def results():
    cases = [
        Case(algorithm, seed, dtype, "cpu", [*SHAPES, (9001,)]).run()
        for algorithm in ALGORITHMS
        for seed, dtype in enumerate(DTYPES)
    ]
    cases += [
        Case(algorithm, seed, dtype, "cpu").with_masters().run()
        for algorithm in ALGORITHMS
        for seed, dtype in enumerate(DTYPES[1:])
    ]
    norms = [kernels.norms(case.tensors["grad"]) for case in cases]
    return torch.cat([case.values() for case in cases] + norms)


def test_the_number_of_threads_changes_no_bit():
    alone = results()
    torch.set_num_threads(3)
    assert torch.equal(results(), alone)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_adams_special_loops_change_no_bit(dtype):
    """AMSGrad with no history is Adam, and takes the general path."""
    for seed in range(6):
        special, general = (Case("adam", seed, dtype, "cpu") for _ in range(2))
        for case in (special, general):
            case.o |= {"adam_w_mode": True, "amsgrad": case is general}
            case.rounding = kernels.Rounding(range(len(SHAPES)), seed)
            case.tensors["grad"][5][:3] = torch.tensor([torch.nan, -torch.inf, 1e38])
            torch._foreach_zero_(case.tensors["max_exp_avg_sq"])
            del case.run().tensors["max_exp_avg_sq"]
        expected = general.values()
        torch.testing.assert_close(special.values(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_masters_differ_in_no_bit_from_weights_in_fp32(algorithm, dtype):
    for seed in range(6):
        half, full = (Case(algorithm, seed, dtype, "cpu").with_masters() for _ in range(2))
        t = full.tensors
        pairs = zip(t.pop("master"), t["param"], strict=True)
        t["param"] = [master.where(master.to(dtype) == param, param) for master, param in pairs]
        t["grad"] = [grad.float() for grad in t["grad"]]
        for case in (half, full):
            case.o["max_norm"] = True  # NovoGrad's 2-norm is summed in another order in fp32.
            case.run()
        half.tensors["param"] = half.tensors.pop("master")
        assert torch.equal(half.values(), full.values())


def test_the_instructions_change_no_bit(monkeypatch):
    best, levels = results(), ["DEFAULT", "AVX2", "AVX512"]
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in levels[1:]:
        pytest.skip("this CPU runs only one version")
    for level in levels[: levels.index(capability)]:
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda level=level: level)
        assert torch.equal(results(), best)


@on_linux
def test_it_runs_on_torchs_threads():
    ones = torch.ones(1 << 20)
    torch.set_num_threads(3)
    ones.sum()
    threads = set(Path("/proc/self/task").iterdir())
    kernels.norms([ones])
    assert set(Path("/proc/self/task").iterdir()) <= threads


def norm_in_a_worker(ones):
    torch.set_num_threads(1)  # As a DataLoader's worker does, since torch would hang without it.
    sys.exit(kernels.norms([ones]).item() != 256)


@on_linux
def test_it_works_after_a_fork():
    ones = torch.ones(1 << 16)
    torch.set_num_threads(2)
    kernels.norms([ones])
    worker = multiprocessing.get_context("fork").Process(target=norm_in_a_worker, args=[ones])
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0


@pytest.mark.parametrize("fault", ["not built", "built from other source", "file too short"])
def test_a_missing_stale_or_broken_library_is_not_called(monkeypatch, tmp_path, caplog, fault):
    sources = shutil.copytree(cpu.SOURCES, tmp_path / "csrc")
    library = sources / cpu.LIBRARY.name
    if fault == "not built":
        library.unlink()
    elif fault == "file too short":
        library.write_bytes(b"")
    else:
        (sources / "job.h").write_text("/* Changed. */")
    monkeypatch.setattr(cpu, "SOURCES", sources)
    monkeypatch.setattr(cpu, "LIBRARY", library)
    monkeypatch.setattr(cpu, "_library", cpu._library.__wrapped__)
    monkeypatch.setattr(choice, "_decide", choice._decide.__wrapped__)
    with caplog.at_level(logging.INFO, "hydra_optim"):
        assert not kernels.has_fast_kernels(torch.device("cpu"))
    assert fault in caplog.text or sys.platform != "linux"
    assert kernels.norms([torch.tensor([3.0, 4.0])]).tolist() == [5]


@on_linux
@pytest.mark.slow
def test_the_sanitizers_find_nothing(tmp_path):
    found = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(found).is_absolute():
        pytest.skip("needs GCC's address sanitizer")
    for name in ("hydra_optim", "conf", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | {"CFLAGS": flags}, check=True)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(tmp_path)}
    environment["LD_PRELOAD"] = f"{found} libstdc++.so.6"  # Or torch cannot throw.
    tests = [sys.executable, "-m", "pytest", "-qs", "tests/kernels", "-k", "[c] or [c- or no_bit"]
    done = subprocess.run(tests, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
