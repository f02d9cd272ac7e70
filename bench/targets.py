"""The project's targets, judged from the results alone."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from .plans import EACH, MAIN, SHARING

Results = dict[str, Any]
Entry = dict[str, Any]

RELATIONS = {"≥": operator.ge, "≤": operator.le}
MB, MIB = 1e6, 1 << 20

# A rival's time is that of its fastest variant. Any other rival is a contender's name.
RIVALS = {
    "stock": ("pickle", "pickle 4", "pickle 5"),
    "torch at its best": ("torch", "torch, CRC off", "torch, weights_only off"),
    "the raw write": ("raw file", "raw file, threaded"),
    "safetensors at its best": ("safetensors", "safetensors, mmap", "safetensors, prefetch"),
}
BYTES, FILES, LARGE = ("dumps", "loads"), ("save", "load"), MAIN[:2]
MODULE_4, MODULE_5 = ([f"{call}-{p}" for call in (*BYTES, "dump", "load")] for p in (4, 5))
BUFFER_JOBS = ("buffer-stall", "buffer-save", "buffer-dump")
NOT_ATOMIC = "fastmove, atomic off"

# Jobs, workloads, our contender, the rival, and the least speed against the rival's.
SPEEDS: dict[str, list[tuple]] = {
    "cpu": [
        (BYTES, LARGE, "fastmove", "stock", 6),
        (BYTES, ["small"], "fastmove", "stock", 10),
        (BYTES, MAIN, "fastmove", "torch at its best", 1),
        (BYTES + FILES, MAIN, "fastmove", "safetensors", 1),
        (BYTES, ["gpt2"], "fastmove", "threaded copy", 1 / 1.4),
        (BYTES, ["one"], "fastmove", "stock", 1),
        (BYTES, ["plain", "plain-bytes"], "fastmove", "stock", 1 / 1.5),
        (FILES, LARGE, "fastmove", "torch", 1.5),
        (FILES, ["small"], "fastmove", "torch", 3),
        (FILES, ["one"], "fastmove", "torch", 1),
        (["load"], ["resnet50", "trainer"], "fastmove", "torch", 3),
        (["load"], ["extras"], "fastmove", "torch", 1),
        (["save"], ["gpt2"], "fastmove", "the raw write", 1 / 1.25),
        (["dumps-5", "dump-5"], ["gpt2"], "Module", "stock", 1.6),
        (["loads-5", "load-5"], LARGE, "Module", "stock", 4),
        (MODULE_4, ["gpt2"], "Module", "stock", 1.2),
        (MODULE_4, ["mixed", "small"], "Module", "stock", 1),
        (["dumps-4", "loads-4"], ["roots"], "Module", "stock", 1),
        (["dumps-4", "dumps-5"], ["small"], "Module", "stock", 4),
        (["load-into"], ["gpt2"], "fastmove", "torch", 1.7),
        (["load-into"], ["gpt2"], NOT_ATOMIC, "torch", 3),
        (["load-cold"], ["gpt2"], "fastmove", "torch", 2),
        (["load-cold-again", "load-cold-together"], ["gpt2"], "fastmove", "torch", 1),
        (["save-fsync"], ["gpt2"], "fastmove", "torch", 2.6),
        (["load-cold", "save-fsync"], ["gpt2", "5gb"], "fastmove", "raw O_DIRECT", 1 / 1.3),
        (["save-over"], ["gpt2"], "fastmove", "torch", 1),
        (["save-over"], ["gpt2"], "fastmove", "torch, synced and renamed", 1),
        (["save-over"], ["gpt2"], "fastmove", "fastmove, fsync off", 1 / 1.25),
        (["load-s3"], LARGE, "fastmove", "torch", 3),
        (["select-third"], ["small"], "fastmove", "the whole", 1.3),
        (["into-or-load"], ["small"], "fastmove", "load", 0.5),
        (["load-legacy"], ["small"], "fastmove", "torch", 0.9),
        (["restore-kept"], ["small"], "30 kept", "1 kept", 0.8),
        (["checkpoint-stall"], ["history"], "fastmove", "torch", 1 / 4),
        (["hand-over"], LARGE, "fastmove", SHARING, 4),
        (["hand-over"], ["few"], "fastmove", SHARING, 15),
        (["broadcast"], ["gpt2"], "fastmove", EACH, 1 / 1.25),
        (["broadcast"], ["small"], "fastmove", EACH, 5),
        (["pretrained-cold"], ["smollm2", "whisper"], "load_into", "from_pretrained", 1),
        (["buffer-stall"], ["buffers"], "NumPy array", "tensor", 0.5),
        (["buffer-stall"], ["buffers"], "bytes", "tensor", 0.5),
        (BYTES + FILES, ["5gb", "100k"], "fastmove", "a tenth", 1 / 12),
    ],
    "cuda": [
        (["snapshot"], ["gpt2", "7b"], "fastmove", "one pinned copy", 0.9),
        (["snapshot"], ["gpt2", "7b"], "fastmove", "DCP stager", 1),
        (BYTES, ["gpt2", "7b"], "fastmove", "stock", 10),
        (["save"], ["gpt2", "7b"], "fastmove", "torch", 3),
        (["load"], ["gpt2", "7b"], "fastmove", "one pinned copy", 0.8),
        (["load"], ["gpt2", "7b"], "fastmove", "safetensors at its best", 1),
    ],
    "pure": [
        (BYTES, ["gpt2"], "fastmove", "stock", 1 / 1.2),
        (MODULE_4, ["gpt2"], "Module", "stock", 1 / 1.2),
        (FILES, ["gpt2"], "fastmove", "torch", 1 / 1.2),
    ],
}

# Jobs, workload, our contender, a field, and its most beyond a share of the workload's bytes.
AMOUNTS: dict[str, list[tuple]] = {
    "cpu": [
        (["dump-5"], "gpt2", "Module", "peak_bytes", 64 * MB, 0),
        (["load-5"], "gpt2", "Module", "peak_bytes", 64 * MB, 1),
        (["broadcast"], "gpt2", "fastmove", "peak_bytes", 64 * MB, 1),
        (["pickle.dump", "save"], "5gb", "fastmove", "peak_bytes", 300 * MB, 0),
        (["pickle.load", "load"], "5gb", "fastmove", "peak_bytes", 300 * MB, 1),
        (["load-select"], "gpt2", "fastmove", "peak_bytes", 64 * MIB, 1.1),
        (["load-select"], "gpt2", "fastmove", "read_bytes", 5 * MB, 1),
        (["load-dtype"], "gpt2", "fastmove", "peak_bytes", 64 * MIB, 1.1 / 2),
        (["load-into"], "gpt2", "fastmove", "peak_bytes", 64 * MIB, 0),
        (["load-into"], "gpt2", NOT_ATOMIC, "peak_bytes", 64 * MIB, 0),
        (BUFFER_JOBS[:1], "buffers", "NumPy array", "peak_bytes", 64 * MIB, 1),
        (BUFFER_JOBS[:1], "buffers", "bytes", "peak_bytes", 64 * MIB, 1),
        (BUFFER_JOBS[1:], "buffers", "NumPy array", "peak_bytes", 64 * MIB, 0),
        (BUFFER_JOBS[1:], "buffers", "bytes", "peak_bytes", 64 * MIB, 0),
    ],
    "cuda": [(["dump-5", "load-5"], "gpt2", "Module", "peak_bytes", 256 * MIB, 0)],  # the window
    "simulated": [
        ((*BYTES, "load-into"), "small", "fastmove", "host_waits", 50, 0),
        ((*BYTES, "load-into"), "small", "fastmove", "pageable_bytes", 0, 0),
        (("tune-dumps", "tune-loads"), "small", "FASTMOVE_COPY=batch", "copy_calls", 200, 0),
        (BYTES, "small", "fastmove", "pinned_allocs", 0, 0),
        (["load-into"], "small", "fastmove", "device_bytes", 0, 0),
        (MODULE_4[:2] + MODULE_5[:2], "module-1k", "Module", "host_waits", 10, 0),
        (["stall"], "mixed", "snapshot", "host_waits", 0, 0),
        (["stall"], "mixed", "snapshot", "pinned_allocs", 0, 0),
        (["stall"], "mixed", "snapshot", "pinned_bytes", 4 * MIB, 1.05),
        (BYTES, "1gib", "fastmove", "pinned_bytes", 256 * MIB, 0),
    ],
}


class Target(NamedTuple):
    what: str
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


def find(results: Results, device: str, workload: str, job: str, name: str) -> list[Entry]:
    """The entries of a contender or a rival, each with its workload's bytes."""
    return [
        {**entry, "bytes": part["bytes"]}
        for part in results["parts"].values()
        if (part["device"], part["workload"]) == (device, workload)
        for entry in part.get("entries", ())
        if entry["job"] == job and entry["name"] in RIVALS.get(name, (name,))
    ]


def least(entries: list[Entry], field: str = "median_s") -> float | None:
    return min((e[field] for e in entries if e.get(field) is not None), default=None)


def speedup(ours: list[Entry], rival: list[Entry], field: str = "median_s") -> float | None:
    own, other = least(ours, field), least(rival, field)
    return other / own if own and other else None


def lost_s(results: Results, workload: str, job: str, name: str) -> float | None:
    """How much longer a training step takes with this kind of snapshot before it."""
    with_it, bare = (least(find(results, "cuda", workload, job, n)) for n in (name, "no snapshot"))
    return max(with_it - bare, 0) if with_it and bare else None


def judge(results: Results) -> Iterator[Target]:
    """The targets whose contenders were in the run. "Not measured" means that one could not run."""
    for device, goals in SPEEDS.items():
        for jobs, workloads, name, rival, bound in goals:
            for workload, job in product(workloads, jobs):
                ours, other = (find(results, device, workload, job, n) for n in (name, rival))
                if ours and other:
                    what, case = f"{name} against {rival}", f"{device} {workload} {job}"
                    yield Target(what, case, speedup(ours, other), "≥", bound)
    for device, goals in AMOUNTS.items():
        for jobs, workload, name, field, bound, share in goals:
            what = f"{name} {field.replace('_', ' ')}" + f" beyond {share:g}x the data" * (
                share > 0
            )
            scale, unit = (MB, " MB") if field.endswith("_bytes") else (1, "")
            for job in jobs:
                if ours := find(results, device, workload, job, name):
                    if value := least(ours, field):
                        value = max(value - share * ours[0]["bytes"], 0) / scale
                    yield Target(
                        what, f"{device} {workload} {job}", value, "≤", bound / scale, unit
                    )
    for workload in ("gpt2", "7b"):
        lost = lost_s(results, workload, "step", "snapshot, overlap")
        copy = least(find(results, "cuda", workload, "step", "one pinned copy"))
        if lost is not None and copy:
            what = "a step's loss with overlap against the copy"
            yield Target(what, f"cuda {workload} step", lost / copy, "≤", 0.1)
