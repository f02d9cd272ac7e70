"""Markdown from the results: the whole report, and a summary for the manual."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median

from .headline import CALLS, Figure, figures, short
from .plans import (
    BUFFER_JOBS,
    DROP_IN_JOBS,
    LOAD_JOBS,
    MAIN,
    STEP_JOBS,
    STORAGE_JOBS,
    TENTH,
    TUNING_JOBS,
)
from .targets import RIVALS, Results, Target, judge, lost_s

START, END = "<!-- results:start -->", "<!-- results:end -->"
HEADLINE_START, HEADLINE_END = "<!-- headline:start -->", "<!-- headline:end -->"
SIGNS = {">=": "≥", ">": ">", "<=": "≤"}
COUNTS_NOTE = "These are counts from simulated devices. They say nothing about speed."
STOCK = {"dumps": "pickle", "loads": "pickle", "save": "torch", "load": "torch"}
PICKLES = RIVALS["stock pickle"]
HEADLINED = ("fastmove", "fastmove, mmap", "save_async", "Module")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _megabytes(nbytes: int | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 1e6:,.1f}"


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [header, ["---"] * len(header), *lines]
    escaped = ((str(cell).replace("|", r"\|") for cell in line) for line in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped) if cells[2:] else ""


def _section(title: str, *parts: str) -> str:
    """Nothing, if the last part (the table) is empty."""
    return "\n\n".join((title, *parts)) if parts[-1] else ""


def ran(row: dict, role: str | None = None) -> list[dict]:
    return [e for e in row["entries"] if "not_run" not in e and role in (None, e["role"])]


def _fastest(entries: Iterable[dict]) -> dict | None:
    return min(entries, key=lambda entry: entry["median_s"], default=None)


def label(row: dict) -> str:
    return row["title"] + (" (GPU)" if row["device"] == "cuda" else "")


def _filters(results: Results) -> str:
    selection = results["selection"]
    left_out = [name for name in results["plan"]["cpu"] if name not in selection["workloads"]]
    if selection["jobs"] or selection["contenders"] or not left_out:
        return "The run was filtered."
    return f"Workloads left out: {', '.join(f'`{name}`' for name in left_out)}."


def _setting(results: Results) -> str:
    hardware, mode = results["hardware"], results["plan"]["mode"]
    versions = ", ".join(f"{name} {v}" for name, v in results["versions"].items() if v)
    files = " and ".join(f"{kind} ({half})" for half, kind in results["file_system"].items())
    gpu = hardware["gpu"] if results["gpu"] == "real" else f"speed unmeasured ({results['gpu']})"
    memory_gib = hardware["memory_bytes"] / 2**30
    text = (
        f"`python -m bench --{mode}`, {results['date']}, {results['elapsed_s']} s. "
        f"{hardware['cpu']}, {hardware['cores']} cores, {memory_gib:.0f} GiB, "
        f"Linux {hardware['kernel']}, huge pages: {hardware['huge_pages']}. Files on "
        f"{files}. {versions}. GPU: {gpu}."
    )
    if results["tuning"].get("engine") == "pure":
        text += " fastmove ran on its pure engine."
    if any(results["selection"].values()):
        text += f" {_filters(results)}"
    if results["gpu"] == "rehearsal":
        text += " **This was a rehearsal on simulated devices, whose times mean nothing.**"
    if results["plan"]["shrink"] > 1:
        text += " **The workloads were shrunk, so the figures and verdicts mean nothing.**"
    return text


def _headline(rows: Iterable[Figure], cell: Callable[[Figure], str]) -> str:
    cells = {(row.title, row.job): cell(row) for row in rows}
    titles = dict.fromkeys(title for title, _ in cells)
    lines = ((title, *(cells.get((title, job), "-") for job in CALLS)) for title in titles)
    return _table(("Workload", *CALLS.values()), lines)


def _speedup(row: Figure) -> str:
    spread = f" ({short(min(row.speedups))}-{short(max(row.speedups))})"
    return f"**{short(row.speedup)}x**" + spread * (len(row.speedups) > 1)


def _distance(row: Figure) -> str:
    distance = f" ({short(median(row.distances))}x)" if row.distances else ""
    return duration(median(row.seconds)) + distance


def _headlines(results: Results, level: str) -> str:
    rows = list(figures(results))
    count = max((len(row.speedups) for row in rows), default=0)
    spread = f"The median and range of {count} separate processes. " * (count > 1)
    note = f"{spread}The last two columns are a `fastmove.Module` under plain pickle."
    limits = "fastmove's time, and how many times longer that is than the limit's."
    parts = (
        _section(f"{level} Times faster than stock", note, _headline(rows, _speedup)),
        _section(f"{level} How far from the limit", limits, _headline(rows, _distance)),
    )
    return "\n\n".join(filter(None, parts))


def _overview(rows: list[dict], jobs: Sequence[str]) -> str:
    def against(ours: dict, other: dict | None, named: bool = False) -> str:
        if other is None:
            return "-"
        ratio = other["median_s"] / ours["median_s"]
        text = f"**{ratio:.2f}x, slower**" if ratio < 1 else f"{ratio:.2f}x"
        return f"{text} ({other['name']})" if named else text

    lines = []
    for row in (row for job in jobs for row in rows if row["job"] == job):
        for ours in (e for e in ran(row, "ours") if e["name"] in HEADLINED):
            mapped = "mmap" in ours["name"]
            peers = [e for e in ran(row, "peer") if ("mmap" in e["name"]) == mapped]
            limits = (e for e in ran(row, "limit") if not e["name"].endswith(TENTH))
            limit = None if mapped else _fastest(limits)
            by_torch = STOCK.get(row["job"]) == "torch" or row["job"] in STORAGE_JOBS
            names = ("torch", "torch, mmap") if by_torch else PICKLES
            stock = _fastest(e for e in peers if e["name"] in names)
            figures = duration(ours["median_s"]), against(ours, stock)
            rest = against(ours, _fastest(peers), True), limit and duration(limit["median_s"])
            job = row["job"] + ", mmap" * mapped
            lines.append((job, label(row), *figures, *(cell or "-" for cell in rest)))
    return _table(("Job", "Workload", "fastmove", "vs stock", "vs fastest peer", "Limit"), lines)


OVERVIEW_NOTE = (
    "Warm medians. A ratio is the other's time over fastmove's. Stock is the faster of pickle's "
    "protocols 4 and 5, or default `torch.save` and `torch.load`. Mapped loads, which check "
    "no data and own no memory, are compared with each other. `stall` is how long `save_async` "
    "holds the caller. The `plain-` jobs are plain pickle at its default protocol, of a "
    "`fastmove.Module` against an `nn.Module`; their limit is the same data held as `bytes`."
)


def _measured(target: Target) -> str:
    if target.measured is None:
        return "-"
    return f"{target.measured:,.{2 if target.unit == 'x' else 0}f}{target.unit}"


def _targets(targets: Iterable[Target]) -> str:
    lines = (
        (t.group, t.case, f"{SIGNS[t.relation]} {t.bound:g}{t.unit}", _measured(t), t.verdict)
        for t in targets
    )
    return _table(("Target", "Case", "Goal", "Measured", "Verdict"), lines)


def tally(targets: list[Target]) -> str:
    counts = collections.Counter(target.verdict for target in targets)
    return ", ".join(f"{counts[v]} {v}" for v in ("met", "missed", "not measured")) + "."


def _timings(rows: list[dict]) -> str:
    lines = (
        (
            *(label(row), row["job"], e["name"], duration(e["first_s"]), duration(e["median_s"])),
            f"{duration(e['min_s'])} to {duration(e['max_s'])}",
            *(e["calls"], _megabytes(e["host_peak_bytes"])),
            _megabytes(e["pool_pinned_peak_bytes"] if e["role"] == "ours" else None),
            e.get("copy_path", "-"),
        )
        for row in rows
        for e in sorted(ran(row), key=lambda entry: entry["median_s"])
    )
    header = "Workload", "Job", "Contender", "First", "Median", "Range", "Calls"
    return _table((*header, "Peak host MB", "Peak pinned MB", "Copy path"), lines)


def _counts(rows: list[dict]) -> str:
    lines = (
        (
            *(row["title"], row["job"], e["name"], f"{e['host_waits']:,}", f"{e['copy_calls']:,}"),
            *(_megabytes(e["pageable_bytes"]), f"{e['pinned_allocs']:,}"),
            _megabytes(e.get("device_peak_bytes")),
        )
        for row in rows
        for e in ran(row)
        if row["job"] != "copy"
    )
    header = "Workload", "Job", "Contender", "Host waits", "Copy calls", "Pageable MB"
    return _table((*header, "Pinned allocations", "New device MB"), lines)


def _batching(results: Results, level: str) -> str:
    def cell(entry: dict) -> str:
        if "not_run" in entry:
            return "not run"
        if "median_s" in entry:
            return duration(entry["median_s"])
        return f"{entry['copy_calls']:,} / {entry['host_waits']:,}"

    rows = [row for row in results["timings"] + results["counts"] if row["job"] == "copy"]
    header = ["Tensors", *(entry["name"] for row in rows[:1] for entry in row["entries"])]
    note = f"Copy calls / waits. {COUNTS_NOTE}" if results["counts"] else "Warm medians."
    lines = ((row["title"], *map(cell, row["entries"])) for row in rows)
    return _section(f"{level} The case for batching", note, _table(header, lines))


def _steps(results: Results, level: str) -> str:
    rows = [row for row in results["timings"] if row["job"] in STEP_JOBS]
    lines = (
        (row["title"], "stream" if row["job"] == "step" else "host", name, duration(lost))
        for row in rows
        for name in ("snapshot", "snapshot, overlap")
        if (lost := lost_s(row, name)) is not None
    )
    table = _table(("Workload", "On the", "Before the step", "Time lost"), lines)
    return _section(f"{level} What a training step loses", table)


def _best_settings(results: Results, level: str) -> str:
    totals: dict[tuple[str, str], collections.Counter] = collections.defaultdict(
        collections.Counter
    )
    for row in (row for row in results["timings"] if row["job"] in TUNING_JOBS):
        for entry in ran(row):
            totals[row["title"], entry["name"].partition("=")[0]][entry["name"]] += entry[
                "median_s"
            ]
    lines = (
        (
            title,
            f"`{min(times, key=times.get)}`",
            *map(duration, (min(times.values()), max(times.values()))),
        )
        for (title, _), times in totals.items()
    )
    table = _table(("Workload", "Best", "`dumps` and `loads`", "With the worst"), lines)
    return _section(
        f"{level} Best settings", "Each was varied with the others at their defaults.", table
    )


def _unfinished(results: Results) -> str:
    heats = results.get("unfinished", ())
    lines = ((heat["workload"], ", ".join(heat["jobs"]), heat["reason"]) for heat in heats)
    return _section("## Unfinished", _table(("Workload", "Jobs", "Why"), lines))


def _footprint(results: Results, level: str) -> str:
    lines = (
        (f"`{e['call']}`", _megabytes(e["object_bytes"]), _megabytes(e["beyond_object_bytes"]))
        for e in results["footprint"]
    )
    table = _table(("Call", "Object MB", "Peak beyond the object MB"), lines)
    return _section(f"{level} Host memory", table)


def _time_and_peak(results: Results, jobs: Sequence[str]) -> str:
    """A line for each row, and a column for each contender."""

    def cell(row: dict, name: str) -> str:
        for entry in (
            e for e in ran(row) if name == ("Limit" if e["role"] == "limit" else e["name"])
        ):
            peak = entry.get("fresh_peak_bytes")
            return duration(entry["median_s"]) + (
                "" if peak is None else f" / {peak / 1e6:,.0f} MB"
            )
        return "-"

    rows = [row for job in jobs for row in results["timings"] if row["job"] == job]
    entries = [e for role in ("ours", "peer", "limit") for row in rows for e in ran(row, role)]
    names = dict.fromkeys("Limit" if e["role"] == "limit" else e["name"] for e in entries)
    lines = ((row["job"], label(row), *(cell(row, name) for name in names)) for row in rows)
    return _table(("Job", "Workload", *names), lines)


PEAK_NOTE = "Warm median / peak host memory that the call adds in a new process."
LOADING_NOTE = (
    f"{PEAK_NOTE} The peak includes the result and mapped pages. `load-select` takes the weights "
    "from a file that also has two optimizer moments, `load-dtype` turns float32 into bfloat16, "
    "and `load-into` fills a model, with a raw read into existing memory as its limit (on a GPU, "
    "one pinned copy)."
)
BUFFERS_NOTE = (
    f"{PEAK_NOTE} The jobs are `save_async` (the time until it returns, the peak until the file "
    "is written), `save` and `fastmove.pickle.dump`."
)
STORAGE_NOTE = (
    "Warm medians, against torch. `load-cold` reads a file that is not cached, and `save-fsync` "
    "waits for the disk; their limit is raw O_DIRECT. `load-s3` reads from moto on loopback, with "
    "30 ms added to each request; its limit is one GET."
)


def _storage(results: Results, level: str) -> str:
    table = _overview(results["timings"], STORAGE_JOBS)
    return _section(f"{level} Disk and S3", STORAGE_NOTE, table)


def _loading(results: Results, level: str) -> str:
    return _section(f"{level} Loading", LOADING_NOTE, _time_and_peak(results, LOAD_JOBS))


def _buffers(results: Results, level: str) -> str:
    return _section(f"{level} Arrays and bytes", BUFFERS_NOTE, _time_and_peak(results, BUFFER_JOBS))


def _not_run(results: Results) -> str:
    places = collections.defaultdict(dict)
    for row in results["timings"] + results["counts"]:
        for entry in (entry for entry in row["entries"] if "not_run" in entry):
            places[entry["name"], entry["not_run"]][f"{row['workload']} ({row['device']})"] = None
    lines = ((*key, ", ".join(where)) for key, where in places.items())
    return _table(("Contender", "Reason", "Workloads"), lines)


def full(results: Results) -> str:
    targets = judge(results)
    overview = _overview(
        results["timings"], (*STOCK, *DROP_IN_JOBS, "snapshot", "restore", "stall")
    )
    parts = (
        _section("# Benchmark results", _setting(results), results["method"]),
        _headlines(results, "##"),
        _section("## Overview", OVERVIEW_NOTE, overview),
        _loading(results, "##"),
        _buffers(results, "##"),
        _storage(results, "##"),
        _section("## Targets", tally(targets), _targets(targets)),
        _section("## All timings", _timings(results["timings"])),
        _footprint(results, "##"),
        _section("## Counts", COUNTS_NOTE, _counts(results["counts"])),
        _batching(results, "##"),
        _steps(results, "##"),
        _best_settings(results, "##"),
        _unfinished(results),
        _section("## Not run", _not_run(results)),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def console(results: Results) -> str:
    """The headline tables come last, where they stay on the screen."""
    targets = judge(results)
    is_long = not any(results["selection"].values()) and results["gpu"] != "real"
    shown = ("missed",) if is_long else ("met", "missed")
    parts = (
        "" if is_long else _timings(results["timings"]),
        _targets(target for target in targets if target.verdict in shown),
        tally(targets),
        _steps(results, "##"),
        _best_settings(results, "##"),
        _headlines(results, "##"),
        _unfinished(results),
    )
    return "\n\n".join(filter(None, parts))


def summary(results: Results) -> str:
    targets = judge(results)
    parts = (
        _setting(results),
        _headlines(results, "###"),
        _loading(results, "###"),
        _storage(results, "###"),
        _steps(results, "###"),
        _section("### Targets", tally(targets)),
    )
    return "\n\n".join(filter(None, parts))


def update_page(page: Path, results: Results) -> None:
    """Rewrites the page's block, which is either the summary or the README's table."""
    table = _headline((row for row in figures(results) if row.workload in MAIN), _speedup)
    for start, end, text in ((START, END, summary(results)), (HEADLINE_START, HEADLINE_END, table)):
        before, _, rest = page.read_text(encoding="utf-8").partition(start)
        if end in rest:
            after = rest.partition(end)[2]
            page.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}", encoding="utf-8")
            return
    raise ValueError(f"{page} has no block to rewrite. Add {START} and {END} to it.")
