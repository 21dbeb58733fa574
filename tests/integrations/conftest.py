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
