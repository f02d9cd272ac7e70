"""One chart: how many times faster than stock."""

from __future__ import annotations

from pathlib import Path

from .plans import MAIN
from .report import HEADLINE_CALLS, speedups, times
from .targets import Results


def draw(results: Results, path: Path) -> str | None:
    """Writes a PNG, or returns why it did not."""
    if not (rows := speedups(results, HEADLINE_CALLS, MAIN)):
        return "no row to draw"
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "matplotlib is not installed"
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
    return None
