"""What each mode runs, in which order, and how often."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

MAIN = ("gpt2", "mixed", "small")
HEADLINE = (*MAIN, "resnet50", "trainer", "one", "extras")
SHARING, EACH = "torch, sharing a copy", "a broadcast for each tensor"
# The peers that a user would otherwise call.
STOCK = ("pickle", "pickle 4", "pickle 5", "torch", SHARING, EACH)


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


# Time may run out, so what matters most goes first. A Module's heat is the longest, since it runs
# stock pickle four ways.
GPU_HEADLINE = _parts(
    "cuda",
    ("gpt2 small", "bytes"),
    ("small", "copy-paths"),
    ("gpt2", "files into"),
    ("7b", "bytes files"),
    ("gpt2", "module"),
    ("mixed", "bytes files"),
    ("small", "files"),
    ("mixed small", "module"),
    ("sweep", "batching"),
)
# "pure" is the CPU without the extension, and "simulated" gives counts of calls and waits instead
# of times.
FULL = (
    *GPU_HEADLINE,
    *_parts(
        "cuda",
        ("gpt2", "step copy-paths"),
        ("gpt2 mixed small", "snapshot"),
        ("small", "into"),
        ("gpt2 small", "select dtype tuning"),
        ("resnet50 trainer one", "bytes files"),
        ("7b", "snapshot step"),
    ),
    *_parts(
        "cpu",
        ("gpt2 mixed small", "bytes files module"),
        ("resnet50 trainer one extras", "bytes files"),
        ("gpt2", "disk readers overwrite"),
        ("small", "read-side kept"),
        ("history", "run-stall"),
        ("gpt2 mixed few", "hand-over"),
        ("gpt2 small", "broadcast"),
        ("5gb", "growth disk"),
        ("smollm2 whisper", "pretrained"),
        ("gpt2", "into select dtype"),
        ("distilgpt2", "libraries"),
        ("plain plain-bytes", "bytes"),
        ("roots", "module"),
        ("buffers", "buffers"),
        ("100k", "growth"),
        ("gpt2 small", "snapshot"),
        ("gpt2 mixed", "s3"),
    ),
    *_parts("pure", ("gpt2", "bytes files module")),
    *_parts(
        "simulated",
        ("sweep", "batching"),
        ("small", "bytes into copy-paths"),
        ("module-1k", "module"),
        ("mixed", "snapshot"),
        ("1gib", "bytes"),
    ),
)
DOWNLOADING = ("pretrained", "libraries")


@dataclass(frozen=True)
class Plan:
    mode: str
    parts: tuple[Part, ...]
    rounds: int  # after the one that warms up
    least_rounds: int
    budget_s: float  # for each contender, once it has had its least rounds
    shrink: int = 1
    is_thorough: bool = True  # with every peer, and with first calls
    module_processes: int = 1  # that time a Module of the headline, one after the other

    def is_enough(self, rounds: int, spent_s: float, is_central: bool) -> bool:
        """Whether a contender stops. One that is not in the headline or a goal needs only one."""
        if spent_s > 15 * self.budget_s or not is_central:
            return rounds >= 1 and (spent_s > self.budget_s or rounds >= self.rounds)
        if spent_s > self.budget_s:
            return rounds >= self.least_rounds
        return rounds >= self.rounds


QUICK = (
    *(part for part in GPU_HEADLINE if part.workload != "7b"),
    *_parts("cpu", ("gpt2 mixed small", "bytes files module")),
)
PLANS = {
    "quick": Plan("quick", QUICK, 25, 1, 0.5, is_thorough=False),
    "gpu": Plan("gpu", GPU_HEADLINE, 25, 1, 2.0, is_thorough=False),
    "full": Plan("full", FULL, 50, 3, 1.0, module_processes=5),
    "smoke": Plan("smoke", tuple(p for p in FULL if p.heat not in DOWNLOADING), 1, 1, 0, 1000),
}
