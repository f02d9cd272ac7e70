"""The chart of the case for batching. Results that lack its rows give none."""

from __future__ import annotations

from pathlib import Path

from .report import duration
from .targets import Results

# From tensors that batching is for, to those that do not need it.
BATCHING_JOBS = ("copy 10,000 of 4 KiB", "copy 1,000 of 64 KiB", "copy 100 of 1,024 KiB")
WAYS = {
    "1 blocking": "A blocking copy each",
    "2 pinned": "The same, through pinned memory",
    "3 async": "An async copy each, one wait",
    "4 ring, loop": "fastmove, FASTMOVE_COPY=loop",
    "5 ring, batch": "fastmove, FASTMOVE_COPY=batch",
    # Only in the published results, from a version that used cuMemcpyBatchAsync.
    "4 batch": "One batch call of the driver",
    "5 ring": "fastmove at commit 795673e",
}


def draw_batching(results: Results, path: Path) -> None:
    found = results["parts"].get("cuda sweep batching", {}).get("entries", ())
    jobs = [[e for e in found if e["job"] == job and "median_s" in e] for job in BATCHING_JOBS]
    if not all(jobs):
        return
    from matplotlib.figure import Figure

    figure = Figure((10, 2.8), layout="constrained")
    for axes, entries in zip(figure.subplots(1, len(jobs), sharey=True), jobs):
        seconds = [e["median_s"] for e in entries]
        colors = ["#0072b2" if e["role"] == "ours" else "#999999" for e in entries]
        bars = axes.barh([WAYS[e["name"]] for e in entries], seconds, 0.6, color=colors)
        axes.bar_label(bars, list(map(duration, seconds)), padding=3, size=9)
        title = entries[0]["job"].removeprefix("copy ").replace(" of ", " tensors of ")
        axes.set_title(title, size=11, loc="left", weight="bold")
        axes.set(xticks=(), xlim=(0, 1.35 * max(seconds)), ylim=(len(entries) - 0.5, -0.5))
        axes.tick_params(labelsize=9, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    where = results["setting"]["gpu"] or "a simulated device"
    figure.suptitle(f"From {where} to pageable memory. Each panel has its own scale.", size=11)
    figure.savefig(path, dpi=100)
