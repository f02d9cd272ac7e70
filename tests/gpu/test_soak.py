"""Many new processes, each with its first dumps and loads of 10,000 small tensors on 16 threads.

A fault of the driver's has shown at a process's first such call, and not in a hundred later ones.
FASTMOVE_SOAK_SECONDS says how long to go on starting processes, for both copy paths together.
"""

import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import fastmove
from fastmove.transfer import settings
from fastmove.transfer.engine import CopyCounts

from .. import cudasim

PATHS = "loop", "batch"
SECONDS = float(os.environ.get("FASTMOVE_SOAK_SECONDS", 0 if cudasim.is_active() else 30))


def first_calls(copy, seed, is_load_first):
    """Runs in a new process. Returns the engine's counts."""
    warnings.simplefilter("error")
    settings.current = settings.from_environment({"FASTMOVE_COPY": copy, "FASTMOVE_THREADS": "16"})
    values = torch.randn(10_000, 1024, generator=torch.Generator().manual_seed(seed))
    if is_load_first:
        data = fastmove.pickle.dumps([row.clone() for row in values])
        tensors = fastmove.pickle.loads(data, map_location="cuda")
    else:
        tensors = [row.cuda() for row in values]
    tensors = fastmove.pickle.loads(fastmove.pickle.dumps(tensors))
    with fastmove.snapshot(tensors) as snapshot:
        restored = snapshot.restore()
    for result in (tensors, restored):
        assert all(tensor.is_cuda for tensor in result)
        assert torch.equal(torch.stack([tensor.cpu() for tensor in result]), values)
    return CopyCounts.since()


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("copy", PATHS)
def test_the_first_calls_of_many_processes(copy, capsys):
    # The server has imported torch and has not used CUDA, so each process starts at once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "fastmove"])
    deadline, count = time.monotonic() + SECONDS / len(PATHS), 0
    while count < 2 or time.monotonic() < deadline:
        with ProcessPoolExecutor(1, context) as pool:  # unlike a Process, it passes on the error
            counts = pool.submit(first_calls, copy, count, count % 2).result()
        assert not counts.refused and bool(counts.batches) == (copy == "batch")
        count += 1
    with capsys.disabled():
        print(f" {count} processes ", end="")
