"""The Triton kernels without a GPU: interpreted, and compiled. And with one: never waited for."""

import os
import re
import subprocess
import sys

import pytest
import torch

from hydra_optim.kernels import Rounding
from tests.helpers import ROOT
from tests.kernels.cases import ALGORITHMS, Case

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_the_interpreter_passes_the_tests_of_every_set():
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels", "-k", "interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def compiled(kernel, arguments, capability):
    from triton.backends.compiler import GPUTarget

    from hydra_optim.kernels.gpu import WARPS

    def type_of(value):
        if isinstance(value, tuple):
            return value._make(map(type_of, value))
        if isinstance(value, torch.Tensor):
            return {torch.int64: "*i64", torch.int32: "*i32", torch.float32: "*fp32"}[value.dtype]
        return {float: "fp32", int: "i32"}[type(value)]

    fixed = {name: value for name, value in arguments.items() if name.isupper() or value is None}
    types = {name: "constexpr" if name in fixed else type_of(v) for name, v in arguments.items()}
    source = triton.compiler.ASTSource(kernel, types, fixed)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target=target, options={"num_warps": WARPS}).asm


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "float16", "masters"])
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_every_pass_compiles_to_vector_loads(monkeypatch, tmp_path, algorithm, weights, capability):
    from hydra_optim.kernels import choice, gpu, triton_passes

    passes = []
    dtype = getattr(torch, weights, torch.float16 if capability == 80 else torch.bfloat16)

    class Compiler(gpu.TritonKernels):
        def run(self, kind, factors=None):
            arguments = self.arguments(kind, factors)
            code = compiled(triton_passes.run_chunk, arguments, capability)
            passes.append(kind)
            assert code["cubin"]
            unread = {"LAMB_WEIGHTS": ["GRAD"], "LAMB_MOMENTS": ["SLOW", "AVERAGE"]}
            read = [c for c in self.work.columns if c.name not in unread.get(kind.name, [])]
            # Each thread has 8 elements of every column, and a vector has 16 bytes.
            vectors = sum(self.work.columns[column][0].itemsize // 2 for column in read)
            assert len(re.findall(r"ld\.global\.v4\.b32", code["ptx"])) == vectors
            if kind.norm_count:
                partials = arguments["partials"]
                sums = {"rows": self.rows, "partials": partials, "norms": partials}
                sums |= {"chunk_count": 1, "KIND": kind.function, "CHUNK": gpu.CHUNK}
                assert compiled(triton_passes.gather_norms, sums, capability)["cubin"]
            else:
                assert "st.global.v4.b32" in code["ptx"]
            return torch.ones(kind.norm_count, len(self.rows))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(choice, "_fast_kernels", lambda device: Compiler)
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
    assert passes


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
