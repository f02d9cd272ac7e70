"""What each mode runs, in which order, and how often."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

MAIN = ("gpt2", "mixed", "small")
SHARING, EACH = "torch, sharing a copy", "a broadcast for each tensor"
# The peers that a user would otherwise call.
STOCK = ("pickle", "pickle 5", "torch", SHARING, EACH)
LEAST_CALLS, LEAST_LONG_CALLS = 5, 3


def supports_ratio(calls: int, median_s: float) -> bool:
    """Whether a time rests on enough calls to be compared with another, or with a goal."""
    return calls >= (LEAST_LONG_CALLS if median_s > 1 else LEAST_CALLS)


class Part(NamedTuple):
    """One heat on one workload: the unit that is run, skipped, or replaced in the results."""

    device: str
    workload: str
    heat: str

    def __str__(self) -> str:
        return " ".join(self)


def _parts(device: str, *groups: tuple[str, str]) -> tuple[Part, ...]:
    return tuple(
        Part(device, workload, heat)
        for workloads, heats in groups
        for workload in workloads.split()
        for heat in heats.split()
    )


# Time may run out, so the targets go before the rest of the headline. A Module's heat is the
# longest, since it runs stock pickle at two protocols.
GPU = _parts(
    "cuda",
    ("gpt2", "bytes"),
    ("2gb", "files disk into"),
    ("gpt2 mixed small", "snapshot"),
    ("gpt2", "files first step module"),
    ("small", "copy-paths bytes files"),
    ("mixed", "bytes files"),
    ("sweep", "batching"),
    ("7b", "files"),
    ("mixed small", "module"),
)
FULL = (
    *GPU,
    *_parts(
        "free-link",
        ("gpt2 mixed small", "host-module host-load"),
        ("small", "host-safetensors host-snapshot"),
        ("gpt2", "host-restore"),
    ),
    *_parts(
        "simulated",
        ("sweep", "batching"),
        ("small", "bytes into copy-paths"),
        ("module-1k", "module"),
        ("mixed", "snapshot"),
        ("512mib", "bytes"),
    ),
    *_parts(
        "cpu",
        ("gpt2 mixed small", "bytes files module"),
        ("one", "bytes files"),
        ("resnet50 trainer", "files"),
        ("gpt2", "into select dtype"),
        ("history", "run-stall"),
        ("mixed", "hand-over"),
        ("gpt2 small", "broadcast"),
        ("gpt2 mixed", "dcp"),
        ("gpt2", "diff"),
    ),
    *_parts("pure", ("gpt2", "files")),
)


@dataclass(frozen=True)
class Plan:
    """Every contender makes the calls that a ratio needs, and more while it has time left."""

    mode: str
    parts: tuple[Part, ...]
    budget_s: float  # for each contender
    shrink: int = 1
    has_every_peer: bool = True


QUICK = tuple(
    part
    for part in FULL
    if part.workload in MAIN and part.heat in ("bytes", "files", "module", "copy-paths")
)
PLANS = {
    "quick": Plan("quick", QUICK, 0.5, has_every_peer=False),
    "gpu": Plan("gpu", GPU, 0.5),
    "full": Plan("full", FULL, 1.0),
    "smoke": Plan("smoke", FULL, 0, shrink=1000),
}
