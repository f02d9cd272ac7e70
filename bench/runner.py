"""Runs each part of a plan in a new process, so that none inherits a heap or a CUDA error."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from timeit import default_timer
from typing import Any

from . import measure, workloads
from .contenders import HEATS
from .contenders.base import Contender
from .plans import LEAST_CALLS, Part, Plan
from .targets import FIRST_CALL

_PROCESS_LIMIT_S = 300  # one that hangs must leave time for the others

# The server has imported torch and done nothing else, so its children are new, but start at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


class UnfinishedError(Exception):
    pass


def _answer(connection: Connection, function: Callable, arguments: tuple) -> None:
    os.setsid()  # so that a kill reaches the servers and processes that it starts
    connection.send(function(*arguments))


def in_new_process(deadline: float, function: Callable, *arguments: Any) -> Any:
    ours, theirs = _context.Pipe(duplex=False)
    process = _context.Process(target=_answer, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(min(max(deadline - default_timer(), 0), _PROCESS_LIMIT_S)):
            raise UnfinishedError("ran out of time")
        return ours.recv()
    except EOFError:
        process.join(10)
        raise UnfinishedError(f"failed with exit code {process.exitcode}") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have had its own group yet
        process.join()
        ours.close()


def build(part: Part, plan: Plan, directory: Path) -> tuple[workloads.Workload, list[Contender]]:
    device = "cpu" if part.device in ("cpu", "pure") else "cuda:0"
    workload = workloads.build(part.workload, plan.shrink, device)
    contenders = HEATS[part.heat](workload, directory)
    if part.workload == "7b":  # stock would take minutes
        return workload, contenders[:1]
    if part.heat == "batching" or (plan.has_every_peer and part.device in ("cpu", "cuda")):
        return workload, contenders
    if part.device == "simulated":  # only our own calls have targets on their counts
        return workload, [contender for contender in contenders if contender.role == "ours"]
    return workload, [contender for contender in contenders if contender.is_central]


def run_here(part: Part, plan: Plan, directory: Path) -> dict[str, Any]:
    workload, contenders = build(part, plan, directory)
    if part.device == "simulated":
        entries = [entry for contender in contenders for entry in measure.count(contender)]
    else:
        entries = measure.race(contenders, workload, plan, part.device == "free-link")
    return {**part._asdict(), "title": workload.title, "bytes": workload.nbytes, "entries": entries}


def _first_call(part: Part, plan: Plan, directory: Path, index: int) -> measure.Entry:
    workload, contenders = build(part, plan, directory)
    contender, stopwatch = contenders[index], measure.Stopwatch(workload)
    with measure.arena([contender]):
        (entry,) = measure.entries(contender, measure.attempt(contender, stopwatch), stopwatch)
    return entry


def run(part: Part, plan: Plan, parent: Path | None, deadline: float) -> dict[str, Any]:
    """The part's results. The heat "first" adds each contender's first call in new processes."""
    with tempfile.TemporaryDirectory(prefix="fastmove-bench-", dir=parent) as name:
        arguments = part, plan, Path(name).resolve()
        found = in_new_process(deadline, run_here, *arguments)
        for index in range(len(found["entries"])) if part.heat == "first" else ():
            call = deadline, _first_call, *arguments, index
            firsts = [in_new_process(*call) for _ in range(LEAST_CALLS)]
            spread = measure.spread([first["median_s"] for first in firsts])
            found["entries"].append(firsts[0] | spread | {"name": FIRST_CALL})
    return found
