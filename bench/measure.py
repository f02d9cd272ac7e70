"""The one way to time a case. The suite and pytest-benchmark both call `cycle` with a Stopwatch."""

from __future__ import annotations

import contextlib
import gc
import random
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from timeit import default_timer
from typing import Any

import torch

import fastmove
from fastmove.transfer import settings
from fastmove.transfer.engine import CopyCounts, pool_usage

from . import machine
from .contenders.base import Contender, Step
from .equality import WrongResultError
from .plans import Plan, supports_ratio
from .workloads import Workload

COUNTERS = ("host_waits", "copy_calls", "pageable_bytes", "pinned_allocs")
MOST_ROUNDS = 50

Entry = dict[str, Any]
Link = Callable[[], contextlib.AbstractContextManager[object]]  # entered for each timed call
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


def free_link_cycle(contender: Contender, stopwatch: Stopwatch) -> None:
    """A cycle whose timed step runs on a free link, so that its values cannot be checked."""
    written = None
    try:
        with stopwatch(contender.write):
            written = contender.write.call()
        for read in (read for read in contender.reads if read.job):
            with stopwatch(read):
                result = read.call(written)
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

    def __init__(self, workload: Workload, link: Link = contextlib.nullcontext) -> None:
        self.nbytes, self.link = workload.nbytes, link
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
        with self.link():
            start = default_timer()
            yield
            if step.job not in ("stall", "step"):  # these wait for what they mean to
                self.synchronize()
            self.seconds[step].append(default_timer() - start)
        if is_first:
            self.firsts[step] = {
                "peak_bytes": resident and max(machine.resident_bytes("VmHWM") - resident, 0),
                "read_bytes": read and machine.read_bytes() - read,
                "pinned_bytes": pool_usage()[1],
                "copy_path": _copy_path(copies),
            }

    def has_enough(self, step: Step) -> bool:
        later = self.seconds[step][1:]
        return bool(later) and supports_ratio(len(later), statistics.median(later))

    def describe(self, step: Step) -> Entry:
        first, *later = self.seconds[step]
        return spread(later or [first]) | self.firsts[step]


def spread(seconds: list[float]) -> Entry:
    extremes = {"min_s": min(seconds), "max_s": max(seconds)}
    return {"median_s": statistics.median(seconds), **extremes, "calls": len(seconds)}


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


def race(
    contenders: list[Contender], workload: Workload, plan: Plan, is_link_free: bool = False
) -> list[Entry]:
    """All take turns, in a new order each round, after one round to warm up.

    On a free link, each is first checked in an untimed cycle with the link working.
    """
    stopwatch, order, take_turn = Stopwatch(workload), random.Random(), attempt
    failures = [contender.not_run for contender in contenders]
    spent_s = [0.0] * len(contenders)
    with arena(contenders):
        if is_link_free:
            from tests import cudasim

            for contender in contenders:
                cycle(contender, lambda step: contextlib.nullcontext())
            stopwatch, take_turn = Stopwatch(workload, cudasim.free_link), free_link_cycle
        for _ in range(1 + MOST_ROUNDS):
            for index, contender in order.sample(list(enumerate(contenders)), len(contenders)):
                has_enough = all(stopwatch.has_enough(s) for s in contender.steps if s.job)
                if not failures[index] and not (has_enough and spent_s[index] > plan.budget_s):
                    start = default_timer()
                    failures[index] = take_turn(contender, stopwatch)
                    spent_s[index] += default_timer() - start
    return [entry for pair in zip(contenders, failures) for entry in entries(*pair, stopwatch)]


def count(contender: Contender) -> list[Entry]:
    fastmove.empty_cache()
    counter = Counter()
    failure = contender.not_run or attempt(contender, counter) or attempt(contender, counter)
    return entries(contender, failure, counter)
