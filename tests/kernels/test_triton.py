"""The Triton kernels without a GPU: interpreted, and compiled. And with one: never waited for."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from hydra_optim.kernels import Rounding
from tests.cuda.traffic import bytes_per_element
from tests.helpers import ROOT
from tests.kernels.cases import ALGORITHMS, Case

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_the_interpreter_passes_the_tests_of_every_set():
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels", "-k", "interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


class StandInDriver:
    """All that Triton asks of a driver before it loads a kernel."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"sm_{self.capability}"  # Triton keeps kernels by device, and a GPU has a number.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)


@pytest.fixture
def compiled(monkeypatch, tmp_path, capability):
    """Our launches compile and then stop. This lists their arguments and their code."""
    from hydra_optim.kernels import choice, gpu

    launches, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **named):
        code = run(kernel, *args, grid=grid, warmup=True, **named).asm
        launches.append((dict(zip(kernel.arg_names, args, strict=False)) | named, code))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(choice, "_fast_kernels", lambda device: gpu.TritonKernels)
    with mock.patch.dict(vars(triton.runtime.driver)):  # `reset_active` would look for a GPU.
        triton.runtime.driver.set_active(StandInDriver(capability))
        yield launches


def targets(algorithm):
    """Each dtype once. sm_90 gets all the extras, and sm_80 few."""
    pairs = [("bfloat16", 90), ("float16", 90), ("masters", 90), ("float32", 80)]
    if algorithm == "adam":  # The loads and stores are the same code for all algorithms.
        pairs += [("bfloat16", 80), ("float16", 80), ("masters", 80), ("float32", 90)]
    return [pytest.param(algorithm, w, c, id=f"{algorithm}-{w}-sm_{c}") for w, c in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "weights", "capability"),
    [target for algorithm in [*ALGORITHMS, "finish"] for target in targets(algorithm)],
)
def test_every_pass_compiles_to_vector_loads(compiled, algorithm, weights, capability):
    dtype = getattr(torch, weights, torch.float16 if capability == 80 else torch.bfloat16)
    case = Case(algorithm, capability + dtype.itemsize, dtype, "cpu", [(9,)])
    case.o |= {"use_nvlamb": True, "max_norm": capability == 80}
    if capability == 90:
        case.alpha = case.average_weight = case.divisor = 0.5
        case.rounding = Rounding([0], 1)
    else:
        case.average_weight, case.rounding = 0.5, None
    if weights == "masters":
        case.with_masters()
    case.run(skip=0.0 if capability == 90 else None)

    assert len(compiled) == {"lamb": 3, "novograd": 3}.get(algorithm, 1)  # with `gather_norms`
    for arguments, code in compiled:
        assert code["cubin"]
        if "FORMATS" in arguments:
            # Each thread has 8 elements of every column, and a vector has 16 bytes. This also
            # holds the bytes that tests/cuda counts for a launch to what the compiler made.
            read, written = bytes_per_element(arguments["KIND"], arguments["FORMATS"])
            assert len(re.findall(r"ld\.global\.v4\.b32", code["ptx"])) == read // 2
            assert len(re.findall(r"st\.global\.v4\.b32", code["ptx"])) == written // 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "reference on cuda"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_host_never_waits(use, name, algorithm):
    case = Case(algorithm, 0, torch.bfloat16, use(name))
    case.rounding = Rounding(range(len(case.steps)), 1)
    case.run(skip=0.0)  # Compiles.
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.run(skip=0.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
