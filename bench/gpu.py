"""The GPU half. Time on such a machine is short, so it must not come back empty.

The heats that answer the main question go first. Each runs in a process of its own, because a CUDA
error can ruin one for good, and the results are written after each.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from timeit import default_timer
from typing import Any

from . import children, measure, suite
from .contenders import HEATS
from .plans import LOAD_JOBS, LOADING, MAIN, STEP_JOBS, TUNING_JOBS, Plan, Selection

DEVICE = "cuda:0"
HEAT_LIMIT_S = 240
SPOOL = "rows.jsonl"

Heat = tuple[str, tuple[str, ...]]  # a workload, and the jobs that are timed together


def heats(plan: Plan, selection: Selection) -> Iterator[Heat]:
    memory = next(jobs for jobs in HEATS if "dumps" in jobs)
    first = [("sweep", ("copy",)), *((name, memory) for name in MAIN)]
    first += [("gpt2", TUNING_JOBS), ("small", TUNING_JOBS), ("gpt2", STEP_JOBS)]
    first += [(name, (job,)) for name in LOADING for job in LOAD_JOBS]
    rest = [(name, jobs) for name in plan.gpu for jobs in HEATS if {"dumps", "stall"} & {*jobs}]
    for name, jobs in dict.fromkeys(first + rest + [("7b", STEP_JOBS)] * ("7b" in plan.gpu)):
        if selection.has_workload(name) and selection.has_heat(jobs, plan):
            yield name, jobs


def run(
    plan: Plan,
    selection: Selection,
    directory: Path,
    results: dict[str, Any],
    keep: Callable[[], None],
    seconds: float,
) -> None:
    """Adds to the results and calls `keep`, heat by heat, for up to so many seconds."""
    deadline = default_timer() + seconds
    for name, jobs in heats(plan, selection):
        left = deadline - default_timer()
        (spool := directory / SPOOL).write_text("")
        try:
            if left <= 0:
                raise TimeoutError("the time was up")
            arguments = name, jobs, plan, selection, directory
            children.call(measure_heat, *arguments, timeout=min(left, HEAT_LIMIT_S))
        except (subprocess.SubprocessError, TimeoutError) as error:
            failed = isinstance(error, subprocess.CalledProcessError)
            reason = f"failed with exit code {error.returncode}" if failed else "ran out of time"
            print(f"{name}, {jobs[0]}: {reason}", file=sys.stderr, flush=True)
            results["unfinished"].append({"workload": name, "jobs": jobs, "reason": reason})
        for line in spool.read_text().split("\n")[:-1]:  # the rows that were complete, in any case
            suite.merge(results["timings"], json.loads(line))
        keep()


def measure_heat(
    name: str, jobs: tuple[str, ...], plan: Plan, selection: Selection, directory: Path
) -> None:
    def race(workload: Any, contenders: Any) -> dict[str, list[measure.Entry]]:
        return measure.race(contenders, plan, True, workload.nbytes)

    rows = (
        suite.sweep(DEVICE, plan, selection, race)
        if name == "sweep"
        else suite.run((name,), DEVICE, plan, selection, directory, race, {jobs: HEATS[jobs]})
    )
    with open(directory / SPOOL, "a") as spool:
        for row in rows:
            print(json.dumps(row), file=spool, flush=True)
