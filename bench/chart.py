"""The charts. Each writes a PNG, or nothing if the results lack its rows."""

from __future__ import annotations

from pathlib import Path

from .plans import MAIN
from .report import HEADLINE_CALLS, duration, speedups, times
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


def draw_speedups(results: Results, path: Path) -> None:
    if not (rows := speedups(results, HEADLINE_CALLS, MAIN)):
        return
    from matplotlib.figure import Figure

    figure = Figure((1.6 + 2.8 * len(rows), 3.6), layout="constrained")
    panels = figure.subplots(1, len(rows), sharex=True, sharey=True, squeeze=False)[0]
    calls = [title.replace("`", "") for title in HEADLINE_CALLS]
    for axes, (title, ratios) in zip(panels, rows.items()):
        for y, ratio in ((y, ratio) for y, ratio in enumerate(ratios) if ratio):
            color = "#e69f00" if calls[y].startswith("Module") else "#0072b2"
            axes.barh(y, ratio - 1, 0.6, left=1, color=color)
            axes.text(max(ratio, 1), y, f" {times(ratio)}", va="center", size=9)
        axes.set_title(title, size=11, loc="left", weight="bold")
        axes.set_xscale("log")
        axes.set_xticks((1, 3, 10, 30), ("1x", "3x", "10x", "30x"))
        axes.set_yticks(range(len(calls)), calls)
        axes.set_ylim(len(calls) - 0.5, -0.5)
        axes.minorticks_off()
        axes.tick_params(labelsize=9, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    drawn = [ratio for ratios in rows.values() for ratio in ratios if ratio]
    axes.set_xlim(min(1, *drawn), 2 * max(1, *drawn))
    where = f"{results['setting']['cpu']}, {results['setting']['cores']} cores"
    figure.suptitle(f"Times faster than stock, on a used heap. {where}.", size=11)
    figure.savefig(path, dpi=100)


CHARTS = {"results.png": draw_speedups, "batching.png": draw_batching}
