"""The project's targets, judged from the results alone."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .plans import (
    BUFFER_JOBS,
    BUFFER_KINDS,
    COLD,
    DROP_IN_JOBS,
    DTYPE,
    FROM_S3,
    FSYNC,
    INTO,
    MAIN,
    NOT_ATOMIC,
    ON_DISK,
    ON_S3,
    SELECT,
    TENTH,
)

Results = dict[str, Any]

RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le}


@dataclass(frozen=True)
class Target:
    group: str
    case: str
    measured: float | None
    relation: str
    bound: float
    unit: str = "x"

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        return "met" if RELATIONS[self.relation](self.measured, self.bound) else "missed"


def find_row(rows: list[dict], device: str, workload: str, job: str) -> dict | None:
    key = device, workload, job
    return next((r for r in rows if (r["device"], r["workload"], r["job"]) == key), None)


def _least(row: dict | None, names: tuple[str, ...], field: str = "median_s") -> float | None:
    entries = row["entries"] if row else ()
    values = (e.get(field) for e in entries if e["name"] in names)
    return min((value for value in values if value is not None), default=None)


def _ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or not below else above / below


# A rival's time is that of its fastest variant.
RIVALS = {
    "stock pickle": ("pickle", "pickle 4", "pickle 5"),
    "pickle of bytes": ("pickle of bytes",),
    "torch": ("torch",),
    "torch at its best": ("torch", "torch, CRC off", "torch, weights_only off"),
    "safetensors": ("safetensors",),
    "the copy limit": ("threaded copy",),
    "the raw write": ("raw file", "raw file, threaded"),
    "raw O_DIRECT": ("raw O_DIRECT",),
    "one pinned copy": ("one pinned copy",),
    "the stager": ("DCP stager",),
    "a tensor": ("tensor",),
}


def times(
    results: Results, key: tuple[str, str, str], *sides: tuple[str, ...]
) -> list[tuple[float, ...]]:
    """For each process that has them all, the time of the fastest contender of each side."""
    rows = (find_row(rows, *key) for rows in (results["timings"], *results.get("repeats", ())))
    found: list[Any] = [tuple(_least(row, names) for names in sides) for row in rows]
    return list(filter(all, found))


def _speed(
    results: Results,
    jobs: tuple[str, ...],
    workloads: tuple[str, ...],
    rival: str,
    relation: str,
    bound: float,
    ours: str = "fastmove",
    device: str = "cpu",
) -> Iterator[Target]:
    """An upper bound is on our time over the rival's, a lower one on our speed over theirs."""
    measure = "time" if relation == "<=" else "speed"
    group = f"{'GPU: ' if device == 'cuda' else ''}{ours} {measure} against {rival}"
    for workload in workloads:
        for job in jobs:
            pairs = times(results, (device, workload, job), (ours,), RIVALS[rival])
            ratios = [own / other if relation == "<=" else other / own for own, other in pairs]
            ratio = statistics.median(ratios) if ratios else None
            yield Target(group, f"{job} {workload}", ratio, relation, bound)


def _cpu(results: Results) -> Iterator[Target]:
    memory, files, large, small = ("dumps", "loads"), ("save", "load"), MAIN[:2], MAIN[2:]
    for specification in (
        (memory, large, "stock pickle", ">=", 6),
        (memory, small, "stock pickle", ">=", 10),
        (memory, MAIN, "torch at its best", ">", 1),
        (memory, MAIN, "safetensors", ">", 1),
        (memory, ("gpt2",), "the copy limit", "<=", 1.4),
        (files, large, "torch", ">=", 1.5),
        (files, small, "torch", ">=", 3),
        (("load",), ("resnet50", "trainer"), "torch", ">=", 3),
        (("load",), ("extras",), "torch", ">=", 1),
        (files, MAIN, "safetensors", ">=", 1),
        (("save",), ("gpt2",), "the raw write", "<=", 1.25),
        (("plain-dumps",), large, "stock pickle", ">=", 1.5, "Module"),
        (("plain-dumps",), large, "pickle of bytes", "<=", 1.35, "Module"),
        (("plain-dump", "plain-loads"), large, "stock pickle", ">=", 1.7, "Module"),
        (("plain-dumps",), small, "stock pickle", ">=", 4, "Module"),
        (("plain-dump", "plain-loads"), small, "stock pickle", ">=", 1.7, "Module"),
        (("plain-dumps", "plain-loads"), ("roots",), "stock pickle", ">=", 1, "Module"),
        (memory, ("one",), "stock pickle", ">=", 1),
        (files, ("one",), "torch", ">=", 1),
        (memory, ("plain", "plain-bytes"), "stock pickle", "<=", 1.5),
        ((INTO,), ("gpt2",), "torch", ">=", 1.7),
        ((INTO,), ("gpt2",), "torch", ">=", 3, NOT_ATOMIC),
        ((COLD,), ("gpt2",), "torch", ">=", 2),
        ((FSYNC,), ("gpt2",), "torch", ">=", 2.6),
        ((COLD, FSYNC), ON_DISK, "raw O_DIRECT", "<=", 1.3),
        ((FROM_S3,), ON_S3, "torch", ">=", 3),
        *((BUFFER_JOBS[:1], ("buffers",), "a tensor", "<=", 2, kind) for kind in BUFFER_KINDS[1:]),
    ):
        yield from _speed(results, *specification)
    for what, workload in (("bytes", "5gb"), ("tensors", "100k")):
        for job in memory + files:
            row = find_row(results["timings"], "cpu", workload, job)
            both = _least(row, ("fastmove",)), _least(row, ("fastmove" + TENTH,))
            yield Target(f"time for ten times the {what}", job, _ratio(*both), "<=", 12)
    beyond = {e["call"]: e["beyond_object_bytes"] / 1e6 for e in results["footprint"]}
    for call in ("pickle.dump", "pickle.load", *files):
        yield Target("host memory beyond a 5 GB object", call, beyond.get(call), "<=", 300, " MB")


def _peaks(results: Results) -> Iterator[Target]:
    def beyond(what: str, case: str, row: dict | None, name: str, allowed: float | None) -> Target:
        peak = _least(row, (name,), "fresh_peak_bytes")
        excess = None if peak is None or allowed is None else max(peak - allowed, 0) / (1 << 20)
        return Target(f"{name} peak beyond {what}", case, excess, "<=", 64, " MiB")

    # A share is of the float32 weights, which are a third of `select`'s file.
    for what, job, name, share in (
        ("1.1x its result", SELECT, "fastmove", 1.1),
        ("1.1x its result", DTYPE, "fastmove", 1.1 / 2),
        ("the model", INTO, "fastmove", 0),
        ("the model", INTO, NOT_ATOMIC, 0),
    ):
        row = find_row(results["timings"], "cpu", "gpt2", job)
        yield beyond(what, f"{job} gpt2", row, name, row and share * row["bytes"])
    # The graph has to fit in the 1% too.
    row = find_row(results["timings"], "cpu", "gpt2", SELECT)
    read = _ratio(_least(row, ("fastmove",), "read_bytes"), row and row["bytes"])
    yield Target("fastmove bytes read against the part", f"{SELECT} gpt2", read, "<=", 1.01)
    for job in BUFFER_JOBS:
        row = find_row(results["timings"], "cpu", "buffers", job)
        tensor = _least(row, RIVALS["a tensor"], "fresh_peak_bytes")
        for kind in BUFFER_KINDS[1:]:
            yield beyond("a tensor's", f"{job} buffers", row, kind, tensor)


def _counts(results: Results) -> Iterator[Target]:
    def counted(workload: str, job: str, name: str, field: str) -> float | None:
        return _least(find_row(results["counts"], "cuda", workload, job), (name,), field)

    bounds = {"host_waits": 50, "copy_calls": 200, "pageable_bytes": 0, "pinned_allocs": 0}
    in_place = {"device_peak_bytes": 0, "pageable_bytes": 0, "host_waits": 50}
    for workload, jobs, name, limits in (
        ("small", ("dumps", "loads"), "fastmove", bounds),
        ("small", (INTO,), "fastmove", in_place),
        ("module-1k", ("dumps", "loads"), "Module", {"host_waits": 10}),
        ("mixed", ("stall",), "snapshot", {"host_waits": 0, "pinned_allocs": 0}),
    ):
        for field, bound in limits.items():
            for job in jobs:
                group = f"count: {name} {field.replace('_', ' ')}"
                value = counted(workload, job, name, field)
                yield Target(group, f"{job} {workload}", value, "<=", bound, "")

    for job in ("dumps", "loads"):
        pinned = _ratio(counted("1gib", job, "fastmove", "pool_pinned_peak_bytes"), 1 << 20)
        yield Target("count: fastmove pinned memory", f"{job} 1gib", pinned, "<=", 256, " MiB")
    row = find_row(results["counts"], "cuda", "mixed", "stall")
    allowed = row and 1.05 * row["bytes"] + results["tuning"]["chunk_bytes"]
    share = _ratio(counted("mixed", "stall", "snapshot", "pool_pinned_peak_bytes"), allowed)
    group = "count: snapshot pinned memory against 105% of the data plus a chunk"
    yield Target(group, "stall mixed", share, "<=", 1)


def lost_s(row: dict | None, name: str) -> float | None:
    """How much longer a training step takes with this kind of snapshot before it."""
    with_it, without = _least(row, (name,)), _least(row, ("no snapshot",))
    return None if with_it is None or without is None else max(with_it - without, 0)


def _gpu(results: Results) -> Iterator[Target]:
    for jobs, rival, relation, bound in (
        (("snapshot",), "one pinned copy", ">=", 0.9),
        (("snapshot",), "the stager", ">", 1),
        (("dumps", "loads"), "stock pickle", ">=", 10),
        (("save",), "torch", ">=", 3),
        (("load",), "one pinned copy", ">=", 0.8),
    ):
        yield from _speed(results, jobs, ("gpt2", "7b"), rival, relation, bound, device="cuda")
    for workload in ("gpt2", "7b"):
        row = find_row(results["timings"], "cuda", workload, "step")
        share = _ratio(lost_s(row, "snapshot, overlap"), _least(row, RIVALS["one pinned copy"]))
        yield Target("GPU: a step's loss with overlap against the copy", workload, share, "<=", 0.1)


def _pure(results: Results) -> Iterator[Target]:
    for jobs, rival, ours in (
        (("dumps", "loads"), "stock pickle", "fastmove"),
        (DROP_IN_JOBS, "stock pickle", "Module"),
        (("save", "load"), "torch", "fastmove"),
    ):
        for target in _speed(results, jobs, ("gpt2",), rival, "<=", 1.2, ours):
            yield replace(target, group=f"pure engine: {target.group}")


def judge(results: Results) -> list[Target]:
    if results["tuning"].get("engine") == "pure":
        return list(_pure(results))
    if results["gpu"] == "rehearsal":  # its times are the simulator's
        results = {**results, "timings": []}
    return [*_cpu(results), *_peaks(results), *_counts(results), *_gpu(results)]
