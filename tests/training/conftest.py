import pytest


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing curves.png takes longer than a toy run does."""
    monkeypatch.setattr("hydra_optim.training.job.plot_curves", lambda folder: None)
