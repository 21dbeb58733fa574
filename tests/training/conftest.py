import pytest

from tests.training.helpers import skip_slow_parts


@pytest.fixture
def no_curves(monkeypatch):
    """For runs whose plots no one looks at."""
    skip_slow_parts(monkeypatch)
