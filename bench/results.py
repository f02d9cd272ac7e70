"""Runs the suite and gathers everything that goes into the JSON."""

from __future__ import annotations

import dataclasses
import datetime
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from timeit import default_timer
from typing import Any

from . import children, footprint, machine, measure, simulated, suite
from . import gpu as gpu_half
from .contenders.base import Contender
from .plans import HEADLINE, HEADLINE_JOBS, Plan, Selection
from .workloads import Workload

TMPFS = Path("/dev/shm")
REPEATED = ("fastmove", "Module", "pickle", "pickle 4", "pickle 5", "torch")

METHOD = (
    "The contenders of a row run in one process, in an order that is shuffled every round. Each "
    "writes the object and reads it back, and the result is compared with the original. Comparing, "
    "freeing and deleting are outside the timing (timeit's timer, garbage collector on; the "
    "objects that existed before are frozen out of it). Before each call on 1 MiB or more, the "
    "heap is trimmed, its huge-page advice is reset and free memory is touched, so that every "
    "contender gets fresh pages at the same price. The first call follows empty_cache() and gives "
    "the peak memory; the later ones give the median and range, and slow contenders make fewer of "
    "them. fastmove runs with checksums on. Every file is written to a new path and, except under "
    "Disk and S3, without fsync and read from the page cache. Before load-cold, the file is synced "
    "and dropped from the cache, untimed. For load-s3, cheap_ranges is on, as moto otherwise "
    "copies the whole object for each request. Loads marked mmap touch every page but own no "
    "memory; all others read into memory of their own. Loads use weights_only=True for dicts of "
    "tensors unless marked otherwise or mapped. A stall is the time until the call returns. The "
    "load- jobs other than load-cold write their files once: fastmove and torch read the same one, "
    "from torch.save. The peaks under Loading and under Arrays and bytes come from a new process "
    "for each contender. Simulated devices give counts from the second call, and no times. The "
    "headline rows are measured again in further processes, and their targets are judged by the "
    "median of the processes' ratios. All other figures come from the first process."
)


def _headline(plan: Plan, selection: Selection, directory: Path) -> list[suite.Row]:
    """The headline rows, with only fastmove, stock and the limits."""

    def race(workload: Workload, heat: list[Contender]) -> dict[str, list[measure.Entry]]:
        heat = [c for c in heat if c.role == "limit" or c.write.name in REPEATED]
        heat = [c for c in heat if c.write.job in HEADLINE_JOBS]
        return measure.race(heat, plan, False, workload.nbytes)

    jobs = tuple(filter(selection.has_job, HEADLINE_JOBS))
    only = dataclasses.replace(selection, jobs=jobs)
    names = tuple(name for name in HEADLINE if name in plan.cpu)
    return suite.run(names, "cpu", plan, only, directory, race) if jobs else []


def collect(
    plan: Plan,
    selection: Selection,
    parent: Path | None,
    gpu: str,
    seconds: float,
    keep: Callable[[dict[str, Any]], None],
) -> None:
    """Calls `keep` with the results so far after each heat on a GPU, and at the end."""

    def keep_so_far() -> None:
        keep({**results, "elapsed_s": round(default_timer() - start)})

    def race(workload: Workload, contenders: list[Contender]) -> dict[str, list[measure.Entry]]:
        rows = measure.race(contenders, plan, workload.on_gpu, workload.nbytes)
        # Now, while the contenders' files exist.
        footprint.add_peaks(workload.name, rows, plan.shrink, directory)
        return rows

    start = default_timer()
    results: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        "plan": dataclasses.asdict(plan),
        "selection": dataclasses.asdict(selection),
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "tuning": machine.tuning(),
        "method": METHOD,
        "file_system": {},
        "gpu": "not run: " + ("turned off" if gpu == "off" else "no GPU"),
        "timings": [],
        "repeats": [],
        "counts": [],
        "footprint": [],
        "unfinished": [],
    }
    if gpu == "rehearsal" or (gpu in ("auto", "only") and machine.has_real_gpu()):
        with tempfile.TemporaryDirectory(prefix="fastmove-bench-", dir=parent or TMPFS) as name:
            results["gpu"] = "real" if machine.has_real_gpu() else "rehearsal"
            results["file_system"]["cuda"] = machine.file_system(Path(name))
            gpu_half.run(plan, selection, Path(name), results, keep_so_far, seconds)
    elif gpu == "only":
        raise SystemExit("There is no GPU. On simulated devices, pass --gpu rehearsal.")
    if gpu in ("only", "rehearsal"):
        return keep_so_far()
    with tempfile.TemporaryDirectory(prefix="fastmove-bench-", dir=parent) as name:
        directory = Path(name).resolve()
        results["file_system"]["cpu"] = machine.file_system(directory)
        is_brief = plan.mode == "quick" and not (selection.jobs or selection.contenders)
        if is_brief:
            results["timings"] += _headline(plan, selection, directory)
        else:
            results["timings"] += suite.run(plan.cpu, "cpu", plan, selection, directory, race)
        for _ in range(plan.processes - 1):
            results["repeats"].append(children.call(_headline, plan, selection, directory))
        if plan.footprint and selection.has_job("memory") and selection.has_workload("5gb"):
            print("cpu: memory beyond the object", file=sys.stderr, flush=True)
            results["footprint"] = footprint.run(plan.shrink, directory)
        if gpu == "simulated" or (gpu == "auto" and not (is_brief or machine.has_real_gpu())):
            half = simulated.run(plan, selection, directory)
            results["counts"] = half.get("counts", [])
            results["gpu"] = f"not run: {half['not_run']}" if "not_run" in half else "simulated"
    return keep_so_far()
