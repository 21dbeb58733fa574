import pytest


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("hydra_optim.tuning.sensitivity_plot.plot_sensitivity", lambda *_: None)
