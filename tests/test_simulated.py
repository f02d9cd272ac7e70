"""Runs tests/gpu on simulated devices, in both orders and on both copy paths."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from . import cudasim
from .support import ROOT

pytestmark = pytest.mark.compiled

TROUBLES = ("failure", "error", "skipped")


@pytest.fixture(autouse=True)
def needs_cuda_13():
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs directly")
    if not (torch.version.cuda or "").startswith("13."):
        reason = "simulated devices need the CUDA 13 build of torch"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


ALIKE = (
    "not counts and not processes"  # those behave alike in each of these settings, and so run once
)


@pytest.mark.parametrize(
    ("eager", "copy", "selection"),
    [
        ("0", "loop", "not processes and not slow"),
        pytest.param("0", "loop", "processes or slow", marks=pytest.mark.slow),
        pytest.param("1", "loop", ALIKE, marks=pytest.mark.slow),
        pytest.param("0", "batch", ALIKE, marks=pytest.mark.slow),
    ],
)
def test_gpu(eager, copy, selection, subtests, tmp_path):
    """Each test that fails there is reported here under its own name."""
    report = tmp_path / "report.xml"
    options = ["-v", "-p", "no:cacheprovider", f"--junitxml={report}", "--slow"]
    options += "-m", f"not kernels and ({selection})"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/gpu", *options],
        cwd=ROOT,
        env=cudasim.environment(CUDASIM_EAGER=eager, FASTMOVE_COPY=copy),
        capture_output=True,
        text=True,
    )
    ending = result.stdout[-2000:] + result.stderr  # after a crash, it names the test
    assert report.exists(), ending
    cases = list(ElementTree.parse(report).iter("testcase"))
    troubles = [(case, part) for case in cases for part in case if part.tag in TROUBLES]
    for case, part in troubles:
        with subtests.test(f"{case.get('classname').replace('.', '/')}.py::{case.get('name')}"):
            pytest.fail(f"{part.tag}: {part.text}", pytrace=False)
    assert troubles or (cases and result.returncode == 0), ending
