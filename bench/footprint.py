"""Peak host memory, with a new process for each call."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import fastmove

from . import children, machine, workloads
from .contenders import HEATS
from .contenders.base import Step
from .equality import WrongResultError
from .measure import Entry, cycle
from .plans import BUFFER_JOBS, LOAD_JOBS

WORKLOAD = "5gb"
PAIRS = ("pickle.dump", "pickle.load"), ("save", "load")
ROWS = {"gpt2": LOAD_JOBS, "buffers": BUFFER_JOBS}  # whose entries get `fresh_peak_bytes`


def _isolated(function: Callable, shrink: int) -> Callable:
    # Shrunk figures mean nothing, so they are not worth an import of torch each.
    return partial(children.call, function) if shrink == 1 else function


def add_peaks(name: str, rows: dict[str, list[Entry]], shrink: int, directory: Path) -> None:
    def add(job: str, entry: Entry) -> None:
        if entry["role"] != "limit" and "not_run" not in entry:
            entry |= _isolated(measure_step, shrink)(name, job, entry["name"], shrink, directory)

    entries = [(job, entry) for job in ROWS.get(name, ()) for entry in rows.get(job, ())]
    # Nothing is timed here, and most of a child's life is importing torch, so two may overlap.
    with ThreadPoolExecutor(2 if shrink == 1 else 1) as pool:
        list(pool.map(lambda pair: add(*pair), entries))


def measure_step(workload: str, job: str, name: str, shrink: int, directory: Path) -> Entry:
    """One checked cycle. A write is charged for what it leaves running in the background too."""
    heat = next(heat for jobs, heat in HEATS.items() if job in jobs)
    contenders = heat(workloads.build(workload, shrink), directory)
    (contender,) = (c for c in contenders for s in c.steps if (s.job, s.name) == (job, name))
    found: Entry = {}

    def settled() -> Any:
        contender.settle(written := contender.write.call())
        return written

    @contextlib.contextmanager
    def probe(step: Step) -> Iterator[None]:
        resident, read = machine.reset_peak(), machine.read_bytes()
        yield
        if step.job == job:
            found["read_bytes"] = read and machine.read_bytes() - read
            found["fresh_peak_bytes"] = resident and max(
                machine.resident_bytes("VmHWM") - resident, 0
            )

    cycle(replace(contender, write=replace(contender.write, call=settled)), probe)
    return found


def run(shrink: int, directory: Path) -> list[dict[str, Any]]:
    """Memory beyond the object, for the largest workload."""
    found, path = [], directory / "footprint"
    for pair in PAIRS:
        results = [_isolated(measure, shrink)(call, shrink, path) for call in pair]
        path.unlink()
        if len({result.pop("digest") for result in results}) > 1:
            raise WrongResultError(f"{pair[1]}: result differs from the original")
        found += results
    return found


def measure(call: str, shrink: int, path: Path) -> dict[str, Any]:
    loading = call.endswith("load")
    state = None if loading else workloads.build(WORKLOAD, shrink).obj
    before = machine.reset_peak() or machine.resident_bytes()
    if call == "save":
        fastmove.save(state, path)
    elif call == "load":
        state = fastmove.load(path)
    elif call == "pickle.dump":
        with open(path, "wb") as file:
            fastmove.pickle.dump(state, file)
    else:
        with open(path, "rb") as file:
            state = fastmove.pickle.load(file)
    grown = machine.resident_bytes("VmHWM") - before
    nbytes = sum(tensor.nbytes for tensor in state.values())
    return {
        "call": call,
        "object_bytes": nbytes,
        "beyond_object_bytes": max(grown - (nbytes if loading else 0), 0),
        "digest": tuple((k, t.shape, zlib.crc32(t.numpy())) for k, t in state.items()),
    }
