"""The GPU half on simulated devices. It gives counts of calls and waits, and never a time."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import fastmove
from fastmove.transfer.engine import pool_usage
from tests import cudasim

from . import children, measure, suite
from .contenders import HEATS
from .contenders.base import Contender, Step
from .plans import DTYPE, INTO, NOT_ATOMIC, SELECT, STEP_JOBS, TUNING_JOBS, Plan, Selection
from .workloads import Workload

COUNTERS = ("host_waits", "copy_calls", "batch_calls", "pageable_bytes", "pinned_allocs")

# The large workloads answer one question each, so they run only the contenders with these steps.
ONLY = {
    "small": {("dumps", "fastmove"), ("dumps", "pickle 5")}
    | {(INTO, name) for name in ("fastmove", NOT_ATOMIC, "torch", "torch, mmap", "safetensors")},
    "1gib": {("dumps", "fastmove")},
}


def run(plan: Plan, selection: Selection, directory: Path) -> dict[str, Any]:
    if not (torch.version.cuda or "").startswith("13."):
        return {"not_run": "no GPU, and simulated devices need a CUDA 13 build of torch"}
    try:
        environment = cudasim.environment(CUDASIM_EAGER="0")
    except (ImportError, OSError, subprocess.CalledProcessError) as error:
        return {"not_run": f"no GPU, and the simulator did not build ({type(error).__name__})"}
    return children.call(count_all, plan, selection, directory, environment=environment)


def count_all(plan: Plan, selection: Selection, directory: Path) -> dict[str, Any]:
    only_timed = STEP_JOBS, TUNING_JOBS, (SELECT,), (DTYPE,)
    heats = {jobs: heat for jobs, heat in HEATS.items() if jobs not in only_timed}
    rows = suite.run(plan.simulated, "cuda:0", plan, selection, directory, count, heats)
    return {"counts": [*rows, *suite.sweep("cuda:0", plan, selection, count)]}


def count(workload: Workload, contenders: list[Contender]) -> dict[str, list[measure.Entry]]:
    """Counts each contender's second cycle."""
    if only := ONLY.get(workload.name):
        contenders = [c for c in contenders if any((s.job, s.name) in only for s in c.steps)]
    counts: dict[Step, measure.Entry] = {}

    @contextlib.contextmanager
    def probe(step: Step) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        with cudasim.counting() as grown:
            yield
        # The peak is the first cycle's. Later a write would be charged for what a read pinned.
        counts.setdefault(step, {"pool_pinned_peak_bytes": pool_usage()[1]})
        counts[step] |= {name: grown[name] for name in COUNTERS}
        counts[step]["device_peak_bytes"] = torch.cuda.max_memory_allocated() - allocated

    failures = {}
    for index, contender in enumerate(contenders):
        fastmove.empty_cache()
        failures[index] = (
            contender.not_run
            or measure.attempt(contender, probe)
            or measure.attempt(contender, probe)
        )
    return measure.rows(contenders, failures, counts.__getitem__)
