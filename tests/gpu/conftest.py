import os

import pytest
import torch

from .. import cudasim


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
    """Makes the current stream lag behind the host. Simulated streams do so by themselves."""
    return (lambda: None) if cudasim.is_active() else (lambda: torch.cuda._sleep(200_000_000))
