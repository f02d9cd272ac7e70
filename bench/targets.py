"""The project's targets, judged from the results alone. A target is as good as its worst case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from .plans import EACH, MAIN, SHARING, supports_ratio

Results = dict[str, Any]
Entry = dict[str, Any]
Finder = Callable[[str], list[Entry]]  # from a contender's name, within one job and workload

MB, MIB = 1e6, 1 << 20
NOT_ATOMIC, FIRST_CALL = "fastmove, atomic off", "fastmove, first call"
PICKLER, PINNED_COPY, PINNED_LOOP = "the pickler alone", "one pinned copy", "a loop into pinned"
# A rival's time is that of its fastest variant. Any other rival is a contender's name.
RIVALS = {
    "stock": ("pickle", "pickle 4", "pickle 5"),
    "tuned torch": ("torch, CRC off", "torch, weights_only off"),
    "the best peer": (
        *("torch", "fastsafetensors"),
        *("safetensors", "safetensors, mmap", "safetensors, prefetch"),
    ),
}


def find(results: Results, device: str, workload: str, job: str, name: str) -> list[Entry]:
    """The entries of a contender or a rival, each with its workload's bytes and file system."""
    return [
        {**entry, "bytes": part["bytes"], "file_system": part["file_system"]}
        for part in results["parts"].values()
        if (part["device"], part["workload"]) == (device, workload)
        for entry in part.get("entries", ())
        if entry["job"] == job and entry["name"] in RIVALS.get(name, (name,))
    ]


def least(entries: list[Entry], field: str = "median_s") -> float | None:
    return min((e[field] for e in entries if e.get(field) is not None), default=None)


def sound_time(entries: list[Entry]) -> float | None:
    """The fastest entry's time, or None if it rests on too few calls. All ratios start here."""
    best = min((e for e in entries if "median_s" in e), key=lambda e: e["median_s"], default=None)
    return best["median_s"] if best and supports_ratio(best["calls"], best["median_s"]) else None


def time_ratio(above: list[Entry], below: list[Entry]) -> float | None:
    above_s, below_s = sound_time(above), sound_time(below)
    return above_s / below_s if above_s and below_s else None


class Case(NamedTuple):
    workload: str
    job: str
    what: str
    measure: Callable[[Finder], float | None]
    relation: str  # ≥ or ≤
    bound: float
    unit: str


class Target(NamedTuple):
    device: str
    title: str
    cases: list[Case]


def _cases(workloads: str, jobs: str, *rest: Any) -> list[Case]:
    return [Case(*pair, *rest) for pair in product(workloads.split(), jobs.split())]


def faster(
    workloads: str, jobs: str, rival: str, bound: float, ours: str = "fastmove"
) -> list[Case]:
    """Our speed is at least `bound` times the rival's."""

    def measure(found: Finder) -> float | None:
        return time_ratio(found(rival), found(ours))

    return _cases(workloads, jobs, f"speed of {ours} against {rival}", measure, "≥", bound, "x")


def within(
    workloads: str, jobs: str, limit: str, bound: float, ours: str = "fastmove"
) -> list[Case]:
    """Our time is at most `bound` times the limit's."""

    def measure(found: Finder) -> float | None:
        return time_ratio(found(ours), found(limit))

    return _cases(workloads, jobs, f"time of {ours} against {limit}", measure, "≤", bound, "x")


def rate(
    workloads: str, jobs: str, bound: float, ours: str = "fastmove", on: str | None = None
) -> list[Case]:
    """At least `bound` GB/s. Files on another file system than `on` leave the case open."""

    def measure(found: Finder) -> float | None:
        entries = [entry for entry in found(ours) if on in (None, entry["file_system"])]
        return (seconds := sound_time(entries)) and entries[0]["bytes"] / seconds / 1e9

    return _cases(workloads, jobs, f"{ours} on {on}" if on else ours, measure, "≥", bound, " GB/s")


def amount(
    workloads: str, jobs: str, field: str, bound: float, ours: str = "fastmove", share: float = 0
) -> list[Case]:
    """A count or a size is at most `bound`, beyond a share of the workload's bytes."""
    scale, unit = (MB, " MB") if field.endswith("_bytes") else (1, "")

    def measure(found: Finder) -> float | None:
        value = least(entries := found(ours), field)
        return value and max(value - share * entries[0]["bytes"], 0) / scale

    what = f"{field.replace('_', ' ')} of {ours}" + f" beyond {share:g}x the data" * (share > 0)
    return _cases(workloads, jobs, what, measure, "≤", bound / scale, unit)


def _step_loss(found: Finder) -> float | None:
    names = "snapshot, overlap", "no snapshot", PINNED_COPY
    with_it, bare, copy = (sound_time(found(name)) for name in names)
    return max(with_it - bare, 0) / copy if with_it and bare and copy else None


ALL, LARGE = " ".join(MAIN), "gpt2 mixed"
MODULE_JOBS = "dumps-4 loads-4 dumps-5 loads-5"

_GPU = {
    "`load` of 2 GB or more": rate("2gb 7b", "load", 42),
    "`loads` of GPT-2": rate("gpt2", "loads", 40),
    "`save`": rate("2gb", "save-disk", 10, on="ext4") + rate("2gb", "save", 5, on="tmpfs"),
    "`load_into` and `Checkpoints.restore`": rate("2gb", "load-into", 20)
    + rate("2gb", "load-into", 20, "Checkpoints.restore"),
    "`snapshot` and `restore` of GPT-2": faster("gpt2", "snapshot restore", PINNED_COPY, 0.9),
    "`snapshot` of many tensors": faster("mixed small", "snapshot", PINNED_LOOP, 1),
    "`Module` at protocol 5": faster("gpt2", "dumps-5", "stock", 2.7, "Module")
    + faster("gpt2", "loads-5", "stock", 8, "Module"),
    "A process's first call": faster(
        "gpt2", "first-dumps first-load", "fastmove", 0.75, FIRST_CALL
    ),
    "Ahead of stock and of the peers": faster("gpt2", "dumps loads", "stock", 10)
    + faster("gpt2 2gb", "save load", "the best peer", 1),
    "`Module`'s memory with a file": amount(
        "gpt2", "dump-5 load-5", "peak_bytes", 256 * MIB, "Module"
    ),
    "A training step with `overlap`": _cases(
        "gpt2", "step", f"time lost against {PINNED_COPY}", _step_loss, "≤", 0.1, "x"
    ),
}
_FREE_LINK = {
    "`Module`, GPT-2": within("gpt2", "dumps-4 dump-5", PICKLER, 1.25, "Module")
    + within("gpt2", "dumps-5", PICKLER, 1.15, "Module"),
    "`Module`, mixed": within("mixed", "dump-4 dump-5", PICKLER, 1.3, "Module")
    + within("mixed", "loads-4 loads-5", PICKLER, 2, "Module"),
    "`Module`, small": within(
        "small", "dumps-4 dumps-5 dump-4 dump-5", "fastmove.pickle", 3.5, "Module"
    )
    + within("small", "loads-4 loads-5", "fastmove.pickle", 3, "Module"),
    "`load_into`, `load(dtype=)`": within(ALL, "load", "load", 2, "load_into")
    + within(LARGE, "load", "load", 3, "load(dtype=)")
    + within("small", "load", "load", 2.5, "load(dtype=)"),
    "safetensors files": within("small", "format-load format-save", "zip", 1.5, "safetensors"),
    "`snapshot`": within("small", "snapshot", "dumps", 1, "snapshot"),
    "`restore`": within("gpt2", "restore", "loads", 0.4, "restore"),
}
_COUNTS = {
    "Small tensors move in batches": amount("small", "dumps loads load-into", "host_waits", 50)
    + amount("small", "tune-dumps tune-loads", "copy_calls", 200, "FASTMOVE_COPY=batch")
    + amount("module-1k", MODULE_JOBS, "host_waits", 10, "Module"),
    "No copy is pageable": amount("small", "dumps loads load-into", "pageable_bytes", 0),
    "Memory is bounded and reused": amount("small", "dumps loads", "pinned_allocs", 0)
    + amount("small", "load-into", "device_bytes", 0)
    + amount("512mib", "dumps loads", "pinned_bytes", 256 * MIB),
    "A snapshot does not block": amount("mixed", "stall", "host_waits", 0, "snapshot")
    + amount("mixed", "stall", "pinned_allocs", 0, "snapshot")
    + amount("mixed", "stall", "pinned_bytes", 4 * MIB, "snapshot", share=1.05),
}
_CPU = {
    "`dumps` and `loads`, large tensors": faster(LARGE, "dumps loads", "stock", 6),
    "`dumps` and `loads`, small tensors": faster("small", "dumps loads", "stock", 10),
    "`save` and `load`": faster(LARGE, "save load", "torch", 1.5)
    + faster("small", "save load", "torch", 3),
    "Ahead of the peers": faster(ALL, "dumps loads", "tuned torch", 1)
    + faster(ALL, "dumps loads save load", "safetensors", 1),
    "One small tensor": faster("one", "dumps loads", "stock", 1)
    + faster("one", "save load", "torch", 1),
    "`load` of whole objects": faster("resnet50 trainer", "load", "torch", 3),
    "`Module` at protocol 4": faster("gpt2", "dumps-4 loads-4", "stock", 1.2, "Module")
    + faster("mixed small", "dumps-4 loads-4", "stock", 1, "Module"),
    "`Module` at protocol 5": faster("gpt2", "dumps-5", "stock", 1.6, "Module")
    + faster(LARGE, "loads-5", "stock", 4, "Module"),
    "`Module` on small tensors": faster("small", "dumps-4 dumps-5", "stock", 4, "Module"),
    "`Module`'s memory with a file": amount("gpt2", "dump-5", "peak_bytes", 64 * MB, "Module")
    + amount("gpt2", "load-5", "peak_bytes", 64 * MB, "Module", share=1),
    "`load_into`": faster("gpt2", "load-into", "torch", 1.7)
    + faster("gpt2", "load-into", "torch", 3, NOT_ATOMIC),
    "A load holds only its result": amount("gpt2", "load-into", "peak_bytes", 64 * MIB)
    + amount("gpt2", "load-into", "peak_bytes", 64 * MIB, NOT_ATOMIC)
    + amount("gpt2", "load-dtype", "peak_bytes", 64 * MIB, share=0.55)
    + amount("gpt2", "load-select", "peak_bytes", 64 * MIB, share=1.1)
    + amount("gpt2", "load-select", "read_bytes", 5 * MB, share=1),
    "`Checkpoints.save` of a long history": within("history", "checkpoint-stall", "torch", 4),
    "Weights to another process": faster("mixed", "hand-over", SHARING, 4),
    "`broadcast`": faster("gpt2", "broadcast", EACH, 0.8)
    + faster("small", "broadcast", EACH, 5)
    + amount("gpt2", "broadcast", "peak_bytes", 64 * MB, share=1),
    "`load` of a distributed folder": faster(LARGE, "load-dcp", "dcp.load", 3),
    "`diff` of equal files": within("gpt2", "diff", "verify of both", 2),
}
_PURE = {
    "Files": faster("gpt2", "load", "torch", 1) + faster("gpt2", "save", "torch", 1 / 1.2),
}
_DEVICES = {"cuda": _GPU, "free-link": _FREE_LINK, "simulated": _COUNTS, "cpu": _CPU, "pure": _PURE}
TARGETS = [Target(device, *row) for device, rows in _DEVICES.items() for row in rows.items()]


class Outcome(NamedTuple):
    """A case and its value, which is None if it did not run or made too few calls."""

    case: Case
    value: float | None

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "open"
        bound = self.case.bound
        is_met = self.value >= bound if self.case.relation == "≥" else self.value <= bound
        return "met" if is_met else "missed"


def judge(results: Results, target: Target) -> list[Outcome]:
    return [
        Outcome(case, case.measure(partial(find, results, target.device, case.workload, case.job)))
        for case in target.cases
    ]


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    """A missed case before an open one before a met one, and then the farthest behind its goal."""

    def badness(outcome: Outcome) -> tuple[int, float]:
        share = (outcome.value or 0) / (outcome.case.bound or 1)
        rank = ("met", "open", "missed").index(outcome.verdict)
        return rank, share if outcome.case.relation == "≤" else -share

    return max(outcomes, key=badness)
