"""Runs tests/gpu on simulated devices, in both orders and with each kind of driver."""

import os
import subprocess
import sys

import pytest
import torch

from . import cudasim
from .support import ROOT


@pytest.fixture(autouse=True)
def needs_cuda_13():
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs directly")
    if not (torch.version.cuda or "").startswith("13."):
        reason = "simulated devices need the CUDA 13 build of torch"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


@pytest.mark.parametrize(
    ("eager", "driver"), [("0", "13000"), ("1", "12080"), ("0", "12060"), ("1", "12060")]
)
def test_gpu_tests_pass(eager, driver):
    # New processes and counts behave alike in all four, so they run in the first.
    selection = ["-m", "not kernels" + " and not counts and not processes" * (driver != "13000")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu", *selection],
        cwd=ROOT,
        env=cudasim.environment(CUDASIM_EAGER=eager, CUDASIM_DRIVER_VERSION=driver),
        capture_output=True,
        text=True,
    )
    summary = result.stdout.splitlines()[-1]
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed" in summary and "skipped" not in summary
