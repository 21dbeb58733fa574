import importlib.util
import os
import shutil

import pytest
import torch

from hydra_optim.kernels import buckets, choice, cpu

# Triton must know as it is imported, so test_triton.py starts a process for the interpreter.
if os.environ.get("TRITON_INTERPRET") == "1":
    SETS = ["interpreted"]
else:
    SETS = ["reference", "c"]
    SETS += [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "reference on cuda")]


@pytest.fixture
def use(monkeypatch):
    """Switch to a set of kernels, and give the device that it runs on."""
    # Small, so that small tensors span several.
    monkeypatch.setattr(buckets, "CPU_BUCKET", 1500)
    monkeypatch.setattr(buckets, "GPU_BUCKET", 1500)
    monkeypatch.setattr(cpu, "CHUNK", 1024)

    def switch(name):
        setting = {"c": "auto", "interpreted": "triton", "triton": "triton"}.get(name, "torch")
        monkeypatch.setenv(choice.VARIABLE, setting)
        if setting == "triton" and importlib.util.find_spec("triton") is None:
            pytest.skip("needs Triton")
        if name == "c" and not cpu.LIBRARY.exists() and not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        device = torch.device("cuda" if name in ("triton", "reference on cuda") else "cpu")
        assert choice.has_fast_kernels(device) == (setting != "torch")
        expected = {"auto": "c", "torch": "reference", "triton": "triton"}[setting]
        assert choice.backend_on(device) == expected
        return device

    return switch


@pytest.fixture(params=SETS)
def device(request, use):
    """Runs the test with each set of kernels."""
    return use(request.param)
