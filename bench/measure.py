"""The one way to time a case. The suite and pytest-benchmark both call `cycle` with a Stopwatch."""

from __future__ import annotations

import contextlib
import gc
import random
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from timeit import default_timer
from typing import Any

import torch

import fastmove
from fastmove.transfer import settings
from fastmove.transfer.engine import CopyCounts, pool_usage

from . import machine
from .contenders.base import Contender, Step
from .equality import WrongResultError
from .plans import Plan
from .workloads import Workload

COUNTERS = ("host_waits", "copy_calls", "pageable_bytes", "pinned_allocs")

Entry = dict[str, Any]
Probe = Callable[[Step], contextlib.AbstractContextManager[object]]


def cycle(contender: Contender, probe: Probe) -> None:
    """One write and its reads. Preparing, checking and freeing happen outside the probe."""
    written = None
    try:
        contender.prepare()
        with probe(contender.write):
            written = contender.write.call()
        contender.settle(written)
        for read in contender.reads:
            with probe(read):
                result = read.call(written)
            try:
                contender.check(result)
            except WrongResultError as error:
                raise WrongResultError(f"{read.name}: {error}") from None
            del result
    finally:
        contender.discard(written)


def attempt(contender: Contender, probe: Probe) -> str | None:
    """Runs a cycle, and returns why a peer failed. Any other failure is raised."""
    if contender.role != "peer":
        return cycle(contender, probe)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cycle(contender, probe)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:160]
    return None


@contextlib.contextmanager
def arena(contenders: list[Contender]) -> Iterator[None]:
    """Starts the servers and processes that the contenders share."""
    with contextlib.ExitStack() as stack:
        for around in {contender.around for contender in contenders if not contender.not_run}:
            stack.enter_context(around())
        gc.collect()
        gc.freeze()  # or every collection walks the workload and all of torch
        stack.callback(gc.unfreeze)
        yield


def _copy_path(before: CopyCounts) -> str:
    """How the engine's device copies were really made."""
    counts = CopyCounts.since(before)
    if counts.refused:
        return f"{'batch' if counts.batches else 'loop'}, {counts.refused:,} batches refused"
    if counts.batches or counts.singles:
        return "batch" if counts.batches else "loop"
    return "torch" if settings.current.copy == "torch" else "-"


class Stopwatch:
    """A probe that times each call. A step's first call starts from a trimmed heap and gives its
    peak memory. Later ones find the heap as the calls before left it, as they would in a loop."""

    def __init__(self, workload: Workload) -> None:
        self.nbytes = workload.nbytes
        self.synchronize = torch.cuda.synchronize if workload.on_gpu else lambda: None
        self.seconds: dict[Step, list[float]] = defaultdict(list)
        self.firsts: dict[Step, Entry] = {}

    @contextlib.contextmanager
    def __call__(self, step: Step) -> Iterator[None]:
        if not step.job:
            yield
            return
        self.synchronize()
        gc.collect()
        if self.nbytes >= 1 << 20:
            machine.level_memory(self.nbytes)
        if is_first := step not in self.firsts:
            fastmove.empty_cache()
            resident, read, copies = machine.reset_peak(), machine.read_bytes(), CopyCounts.since()
        start = default_timer()
        yield
        if step.job not in ("stall", "step", "step-host"):  # these wait for what they mean to
            self.synchronize()
        self.seconds[step].append(default_timer() - start)
        if is_first:
            self.firsts[step] = {
                "peak_bytes": resident and max(machine.resident_bytes("VmHWM") - resident, 0),
                "read_bytes": read and machine.read_bytes() - read,
                "pinned_bytes": pool_usage()[1],
                "copy_path": _copy_path(copies),
            }

    def describe(self, step: Step) -> Entry:
        first, *later = self.seconds[step]
        if not later:
            return {"first_s": first, **self.firsts[step]}
        spread = {"median_s": statistics.median(later), "min_s": min(later), "max_s": max(later)}
        return {**spread, "calls": len(later), **self.firsts[step]}


class Counter:
    """A probe for simulated devices, whose times mean nothing. It counts a step's last call."""

    def __init__(self) -> None:
        self.counts: dict[Step, Entry] = {}

    @contextlib.contextmanager
    def __call__(self, step: Step) -> Iterator[None]:
        from tests import cudasim

        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        with cudasim.counting() as grown:
            yield
        # The pool's peak is the first call's. Later a write would be charged for a read's memory.
        counts = self.counts.setdefault(step, {"pinned_bytes": pool_usage()[1]})
        counts |= {name: grown[name] for name in COUNTERS}
        counts["device_bytes"] = torch.cuda.max_memory_allocated() - allocated

    def describe(self, step: Step) -> Entry:
        return self.counts[step]


def entries(contender: Contender, failure: str | None, probe: Stopwatch | Counter) -> list[Entry]:
    return [
        {"job": step.job, "name": step.name, "role": contender.role}
        | ({"not_run": failure} if failure else probe.describe(step))
        for step in contender.steps
        if step.job
    ]


def race(contenders: list[Contender], workload: Workload, plan: Plan) -> list[list[Entry]]:
    """Each contender's entries. All take turns, in a new order each round, after one to warm up."""
    stopwatch, order = Stopwatch(workload), random.Random()
    failures = [contender.not_run for contender in contenders]
    spent_s = [0.0] * len(contenders)
    with arena(contenders):
        for number in range(1 + plan.rounds):
            for index, contender in order.sample(list(enumerate(contenders)), len(contenders)):
                is_done = plan.is_enough(number - 1, spent_s[index], contender.is_central)
                if not failures[index] and not is_done:
                    start = default_timer()
                    failures[index] = attempt(contender, stopwatch)
                    spent_s[index] += default_timer() - start
    return [entries(*pair, stopwatch) for pair in zip(contenders, failures)]


def pooled(entries: Sequence[Entry]) -> Entry:
    """One step's entries from several processes, with the median of their medians."""
    if untimed := [entry for entry in entries if "median_s" not in entry]:
        return untimed[0]
    ways = {"median_s": statistics.median, "min_s": min, "max_s": max, "calls": sum}
    return entries[0] | {key: way(entry[key] for entry in entries) for key, way in ways.items()}


def count(contender: Contender) -> list[Entry]:
    fastmove.empty_cache()
    counter = Counter()
    failure = contender.not_run or attempt(contender, counter) or attempt(contender, counter)
    return entries(contender, failure, counter)
