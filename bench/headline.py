"""The headline figures: how many times faster than stock, and how far from the limit."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from .plans import HEADLINE, HEADLINE_JOBS
from .targets import RIVALS, Results, find_row, times

CALLS = dict(zip(HEADLINE_JOBS, (*HEADLINE_JOBS[:4], "Module, dumps", "Module, loads")))


class Figure(NamedTuple):
    """A row's ratios, one for each process."""

    workload: str
    title: str
    job: str
    seconds: list[float]
    speedups: list[float]  # stock's time over ours
    distances: list[float]  # our time over the limit's

    @property
    def speedup(self) -> float:
        return median(self.speedups)


def figures(results: Results) -> Iterator[Figure]:
    for device in ("cuda", "cpu"):
        for workload in (*HEADLINE, "7b"):
            for job in HEADLINE_JOBS:
                key = device, workload, job
                if (row := find_row(results["timings"], *key)) is None:
                    continue
                ours = ("Module" if job.startswith("plain-") else "fastmove",)
                stock = RIVALS["torch" if job in ("save", "load") else "stock pickle"]
                limits = tuple(e["name"] for e in row["entries"] if e["role"] == "limit")
                if pairs := times(results, key, ours, stock):
                    yield Figure(
                        workload,
                        row["title"] + (" (GPU)" if device == "cuda" else ""),
                        job,
                        [own for own, _ in pairs],
                        [other / own for own, other in pairs],
                        [own / limit for own, limit in times(results, key, ours, limits)],
                    )


def short(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 1.1 else 2}f}"
