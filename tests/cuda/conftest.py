import pytest
import torch

import hydra_optim
from hydra_optim.kernels import choice, probation, self_check
from tests.cuda.harness import fake_gpus
from tests.helpers import composed


@pytest.fixture
def gpus():
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a torch that was built for CUDA")
    if torch.cuda.is_available():
        pytest.skip("with a driver, fake tensors ask it for their devices")
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip("this torch needs a driver to index a fake CUDA tensor")
    pytest.importorskip("triton", minversion="3.4")
    with fake_gpus() as gpus:
        yield gpus


@pytest.fixture
def build(gpus, monkeypatch):
    """Builds a preset with some keys replaced, for the default kernels."""
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    # Fake tensors have no values to compare, so a stand-in passes Triton's check.
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    monkeypatch.setattr(probation, "_verdicts", {})
    monkeypatch.setattr(probation, "_warned", set())

    def build(model, *overrides, **keys):
        return hydra_optim.build_optimizer(model, composed(*overrides) | keys)

    return build
