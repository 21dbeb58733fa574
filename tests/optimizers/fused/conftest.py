import sys
import types

import pytest
import torch

from hydra_optim.kernels import foreach
from hydra_optim.optimizers.fused import availability
from hydra_optim.optimizers.update import backends
from tests.optimizers.fused import apex_stand_in
from tests.optimizers.fused.helpers import APEX, NATIVE, Backend


def choose(name, monkeypatch):
    """Set up one of the places named in `helpers`."""
    if name == "stand_in":
        package, optimizers = types.ModuleType("apex"), types.ModuleType("apex.optimizers")
        vars(optimizers).update({cls.__name__: cls for cls in apex_stand_in.CLASSES})
        package.optimizers = optimizers
        for module in (package, optimizers, types.ModuleType("amp_C")):
            monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(availability, "has_gpu", lambda: True)
        return Backend("apex", "cuda" if torch.cuda.is_available() else "cpu")
    if name == "real_apex":
        if problem := availability.missing_part():
            pytest.skip(problem)
        return Backend("apex", "cuda")
    if name == "gpu_code_on_cpu":
        monkeypatch.setattr(foreach, "_on_host", lambda tensor: False)
        monkeypatch.setattr(backends, "_chains_on", lambda device: True)
    if name == "reference":
        monkeypatch.setenv("HYDRA_OPTIM_KERNELS", "torch")
        monkeypatch.setattr(backends, "_chains_on", lambda device: False)
    return Backend("native", "cuda" if name == "cuda" else "cpu")


@pytest.fixture(params=NATIVE)
def native(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture(params=APEX)
def apex(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture(params=NATIVE + APEX)
def backend(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture
def stand_in(monkeypatch):
    return choose("stand_in", monkeypatch)
