import gc
import os

import pytest
import torch


def pytest_configure():
    # The models are tiny, and subprocesses must round as this process does.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    os.environ["COLUMNS"] = "100"  # plans are cut to it


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A sweep collects after each job, and would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
