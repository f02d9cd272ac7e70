"""One chart: how many times faster than stock, and how far from the limit."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from .headline import figures, short
from .targets import Results

TITLES = {
    "dumps": "dumps, against pickle",
    "loads": "loads, against pickle",
    "save": "save, against torch.save",
    "load": "load, against torch.load",
}
OURS, LIMIT = "#0072b2", "#e69f00"


def draw(results: Results, stem: Path) -> str | None:
    """Writes a PNG, or returns why it did not."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "matplotlib is not installed"
    rows = [f for f in figures(results) if f.job in TITLES and f.workload not in ("one", "extras")]
    if not rows:
        return "no row to draw"
    titles = list(dict.fromkeys(row.title for row in rows))
    figure = Figure((10, 1.6 + 0.75 * len(titles)), layout="constrained")
    panels = dict(zip(TITLES, figure.subplots(2, 2, sharex=True, sharey=True).flat))
    for row in rows:
        axes, y = panels[row.job], titles.index(row.title)
        low, high = min(row.speedups), max(row.speedups)
        axes.barh(y, row.speedup - 1, 0.6, left=1, color=OURS, zorder=2)
        axes.plot((low, high), (y, y), color="black", linewidth=1, zorder=3)
        text = f"  {short(row.speedup)}x"
        if row.distances:
            limit = row.speedup * median(row.distances)
            axes.barh(y, limit - 1, 0.6, left=1, color=LIMIT, alpha=0.4)
            text, high = f"{text} (limit {short(limit)}x)", max(high, limit)
        axes.text(high, y, text, va="center", size=9)
    for job, axes in panels.items():
        axes.set_title(TITLES[job], size=11, loc="left", weight="bold")
        axes.set_xscale("log")
        axes.set_xticks((1, 3, 10, 30, 100), ("1x", "3x", "10x", "30x", "100x"))
        axes.set_yticks(range(len(titles)), titles)
        axes.set_ylim(len(titles) - 0.5, -0.5)
        axes.minorticks_off()
        axes.tick_params(labelsize=9, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xlim(right=8 * max(r.speedup * max(r.distances, default=1) for r in rows))
    hardware, count = results["hardware"], max(len(row.speedups) for row in rows)
    figure.suptitle(
        "Times faster than stock. Blue: fastmove, with checksums. Orange: a raw copy of the bytes."
        f"\nMedian and range of {count} process{'es' * (count > 1)}. "
        f"{hardware['cpu']}, {hardware['cores']} cores.",
        size=11,
    )
    figure.savefig(stem.with_suffix(".png"), dpi=100)
    return None
