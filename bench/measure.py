"""Runs contenders side by side and turns their calls into rows."""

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
from .plans import STEP_JOBS, Plan

TINY_BYTES = 1 << 20

Entry = dict[str, Any]
Probe = Callable[[Step], contextlib.AbstractContextManager[object]]


def cycle(contender: Contender, probe: Probe) -> None:
    """One write and its reads. Checking and freeing happen outside the probe."""
    written = None
    try:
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
    """Runs a cycle, and returns why a peer failed. Any other failure ends the run."""
    if contender.role != "peer":
        return cycle(contender, probe)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cycle(contender, probe)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:160]
    return None


def rows(
    contenders: list[Contender], failures: dict[int, str | None], describe: Callable[[Step], Entry]
) -> dict[str, list[Entry]]:
    """Entries by job. `failures` is indexed like `contenders`."""
    found = defaultdict(list)
    for index, contender in enumerate(contenders):
        for step in contender.steps:
            if step.job:
                figures = {"not_run": failures[index]} if failures[index] else describe(step)
                found[step.job].append({"name": step.name, "role": contender.role, **figures})
    return found


def path_since(before: CopyCounts) -> str:
    """How the engine's copies were really made."""
    counts = CopyCounts.since(before)
    if counts.refused:
        return f"{'batch' if counts.batches else 'loop'}, {counts.refused:,} batches refused"
    if counts.batches or counts.singles:
        return "batch" if counts.batches else "loop"
    return "torch" if settings.current.copy == "torch" else "-"


class Stopwatch:
    def __init__(self, on_gpu: bool, nbytes: int) -> None:
        self.nbytes = nbytes
        self.synchronize = torch.cuda.synchronize if on_gpu else lambda: None
        self.seconds: dict[Step, list[float]] = defaultdict(list)
        self.peaks: dict[Step, Entry] = {}

    @contextlib.contextmanager
    def __call__(self, step: Step) -> Iterator[None]:
        self.synchronize()
        gc.collect()
        if first := step not in self.peaks:
            fastmove.empty_cache()
        if step.job and self.nbytes >= TINY_BYTES:
            machine.level_memory(self.nbytes)
        if first:
            resident = machine.reset_peak()
        copies = CopyCounts.since()
        start = default_timer()
        yield
        if step.job not in ("stall", *STEP_JOBS):  # these wait for what they mean to
            self.synchronize()
        self.seconds[step].append(default_timer() - start)
        if first:
            host = resident and max(machine.resident_bytes("VmHWM") - resident, 0)
            self.peaks[step] = {"host_peak_bytes": host, "pool_pinned_peak_bytes": pool_usage()[1]}
            self.peaks[step]["copy_path"] = path_since(copies)

    def describe(self, step: Step) -> Entry:
        first, *warm = self.seconds[step]
        spread = {"median_s": statistics.median(warm), "min_s": min(warm), "max_s": max(warm)}
        return {"first_s": first, **spread, "calls": len(warm), **self.peaks[step]}


def race(
    contenders: list[Contender], plan: Plan, on_gpu: bool, nbytes: int = 0
) -> dict[str, list[Entry]]:
    """Times each contender once a round, in a new order each round. Round 0 is the first call."""
    tiny = nbytes < TINY_BYTES
    stopwatch, order = Stopwatch(on_gpu, nbytes), random.Random(0)
    failures = {index: contender.not_run for index, contender in enumerate(contenders)}
    spent_s = dict.fromkeys(failures, 0.0)
    with contextlib.ExitStack() as stack:
        for around in {contender.around for contender in contenders if not contender.not_run}:
            stack.enter_context(around())
        gc.collect()
        gc.freeze()  # or every collection walks the workload and all of torch
        stack.callback(gc.unfreeze)
        for number in range(1 + plan.rounds * (20 if tiny and plan.shrink == 1 else 1)):
            for index in order.sample(range(len(contenders)), len(contenders)):
                enough = plan.is_enough(number - 1, spent_s[index], contenders[index].role)
                if not failures[index] and not enough:
                    start = default_timer()
                    failures[index] = attempt(contenders[index], stopwatch)
                    spent_s[index] += default_timer() - start
    return rows(contenders, failures, stopwatch.describe)
