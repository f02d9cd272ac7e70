import os

import pytest
import torch

from .. import cudasim
from . import support

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for results that repeat bit for bit


def pytest_runtest_setup(item):
    if not cudasim.is_active() and any(map(item.get_closest_marker, ("counts", "faults"))):
        pytest.skip("needs the simulator's counters or injected failures")
    if cudasim.is_active() and item.get_closest_marker("kernels"):
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("two_devices") and torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")


def pytest_runtest_logfinish():
    """An error can ruin the context for good. A worker then ends, and the next gets a new one."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture
def busy():
    return lambda: support.busy(100)
