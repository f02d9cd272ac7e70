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
from .plans import MAIN, Part, Plan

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
    if plan.is_thorough and part.device in ("cpu", "cuda"):
        return workload, contenders
    if part.workload == "7b":  # stock would take minutes
        return workload, [c for c in contenders if c.role == "ours"]
    if part.workload == "1gib":  # it only shows how much we pin
        return workload, contenders[:1]
    return workload, [c for c in contenders if c.is_central or part.heat == "batching"]


def _race(part: Part, plan: Plan, directory: Path) -> tuple[dict, list, list[int]]:
    workload, contenders = build(part, plan, directory)
    about = {"title": workload.title, "bytes": workload.nbytes}
    if part.device == "simulated":
        return about, list(map(measure.count, contenders)), []
    central = [index for index, c in enumerate(contenders) if c.is_central and not c.not_run]
    return about, measure.race(contenders, workload, plan), central


def _first_calls(part: Part, plan: Plan, directory: Path, index: int) -> list[measure.Entry]:
    workload, contenders = build(part, plan, directory)
    contender, stopwatch = contenders[index], measure.Stopwatch(workload)
    with measure.arena([contender]):
        return measure.entries(contender, measure.attempt(contender, stopwatch), stopwatch)


def run(part: Part, plan: Plan, parent: Path | None, deadline: float) -> dict[str, Any]:
    """The part's results. In the headline, each contender runs once more in a process of its own,
    which gives its first call and a peak that no earlier call has lowered."""
    is_headline = part.workload in MAIN and part.heat in ("bytes", "files", "module")
    with tempfile.TemporaryDirectory(prefix="fastmove-bench-", dir=parent) as name:
        arguments = part, plan, Path(name).resolve()
        about, found, central = in_new_process(deadline, _race, *arguments)
        # Whether malloc keeps a pickler's freed pages differs by process, and can halve a time.
        is_pooled = is_headline and (part.device, part.heat) == ("cpu", "module")
        count = plan.module_processes if is_pooled else 1
        others = [in_new_process(deadline, _race, *arguments)[1] for _ in range(count - 1)]
        found = [list(map(measure.pooled, zip(*same))) for same in zip(found, *others)]
        for index in central if is_headline and plan.is_thorough and part.device != "pure" else ():
            firsts = in_new_process(deadline, _first_calls, *arguments, index)
            found[index] = [entry | first for entry, first in zip(found[index], firsts)]
    return {**part._asdict(), **about, "entries": [entry for some in found for entry in some]}
