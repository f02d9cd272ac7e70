"""A chart of the main rows: a panel for each workload and job."""

from __future__ import annotations

from pathlib import Path

from .plans import MAIN
from .report import STOCK, duration, label, ran
from .targets import Results

COLOURS = {"ours": "#0072b2", "peer": "#a6a6a6", "limit": "#e69f00"}


def draw(results: Results, stem: Path) -> str | None:
    """Writes a PNG and an SVG, or returns why it did not."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        return "matplotlib is not installed"
    rows = [row for row in results["timings"] if row["job"] in STOCK]
    rows = [row for row in rows if row["workload"] in (*MAIN, "7b")] or rows
    if not rows:
        return "no row to draw"
    labels = list(dict.fromkeys(map(label, rows)))
    jobs = [job for job in STOCK if any(row["job"] == job for row in rows)]

    figure = Figure((4.2 * max(len(jobs), 2), 2.6 * len(labels) + 0.6), layout="constrained")
    for row in rows:
        position = labels.index(label(row)) * len(jobs) + jobs.index(row["job"]) + 1
        axes = figure.add_subplot(len(labels), len(jobs), position)
        entries = sorted(ran(row), key=lambda entry: -entry["median_s"])
        medians, colours = [e["median_s"] for e in entries], [COLOURS[e["role"]] for e in entries]
        axes.barh([e["name"] for e in entries], medians, color=colours)
        for index, entry in enumerate(entries):
            axes.plot(
                (entry["min_s"], entry["max_s"]), (index, index), color="black", linewidth=0.7
            )
            axes.text(entry["max_s"], index, f" {duration(entry['median_s'])}", va="center", size=8)
        axes.set_title(f"{row['job']}: {label(row)}", size=10, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    hardware = results["hardware"]
    figure.suptitle(
        "Warm median and range; shorter is better. Blue: fastmove. Grey: peers. Orange: limits.\n"
        f"{hardware['cpu']}, {hardware['cores']} cores, {results['plan']['mode']} mode",
        size=10,
    )
    figure.savefig(stem.with_suffix(".png"), dpi=100)
    with matplotlib.rc_context({"svg.hashsalt": "bench", "svg.fonttype": "none"}):
        figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None})
    return None
