import os

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def fresh_trainers(tmp_path, monkeypatch):
    """These trainers write to the working folder, and keep their settings in globals."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


@pytest.fixture
def offline(monkeypatch):
    """TRL reports each trainer that is made, and model cards look things up on the Hub."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
