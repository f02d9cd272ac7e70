"""Markdown from the results: the whole report, the console's summary and the manual's blocks."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from .plans import HEADLINE, MAIN
from .targets import LARGE, Entry, Results, Target, find, judge, least, lost_s, speedup

# A column's title, and its job, our contender and the rival.
CALLS = {job: (job, "fastmove", "stock") for job in ("dumps", "loads")}
CALLS |= {job: (job, "fastmove", "torch") for job in ("save", "load")}
MODULE = {
    f"{call}, protocol {protocol}": (f"{call}-{protocol}", "Module", "stock")
    for protocol in (4, 5)
    for call in ("dumps", "loads", "dump", "load")
}
HEADLINE_CALLS = CALLS | {f"`Module` {k}": v for k, v in MODULE.items() if "s," in k}
BLOCK = re.compile(r"(<!-- ([\w-]+):start -->).*?(<!-- \2:end -->)", re.DOTALL)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def times(ratio: float | None) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 1.1 else 2}f}x" if ratio else "-"


def _megabytes(nbytes: float | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 1e6:,.0f} MB"


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [header, ["---"] * len(header), *lines]
    escaped = ((str(cell).replace("|", r"\|") for cell in line) for line in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped) if cells[2:] else ""


def _sections(results: Results, sections: dict[str, Callable[[Results], str]]) -> str:
    texts = {title: section(results) for title, section in sections.items()}
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in texts.items() if text)


def _label(part: dict) -> str:
    return part["title"] + {"cuda": " (GPU)", "pure": " (pure engine)"}.get(part["device"], "")


def _entries(results: Results, having: str) -> Iterator[tuple[dict, Entry]]:
    for part in results["parts"].values():
        yield from ((part, entry) for entry in part.get("entries", ()) if having in entry)


def setting(results: Results) -> str:
    about, parts = results["setting"], results["parts"].values()

    def each(field: str) -> str:
        return " and ".join(sorted({part[field] for part in parts}))

    versions = ", ".join(f"{name} {v}" for name, v in about["versions"].items() if v)
    text = (
        f"`python -m bench --{about['mode']}`, {each('date')}. {about['cpu']}, {about['cores']} "
        f"cores, {about['memory_bytes'] / 2**30:.0f} GiB, Linux {about['kernel']}, huge pages: "
        f"{about['huge_pages']}. Files on {each('file_system')}. {versions}."
    )
    if any(part["device"] == "cuda" for part in parts):
        text += f" GPU: {about['gpu'] or '**simulated, so its times mean nothing**'}."
    if about["mode"] == "smoke":
        text += " **The workloads were shrunk, so the figures and verdicts mean nothing.**"
    return text


def speedups(
    results: Results,
    columns: dict[str, tuple[str, str, str]],
    workloads: Sequence[str],
    devices: Sequence[str] = ("cuda", "cpu"),
    field: str = "median_s",
) -> dict[str, list[float | None]]:
    """For each workload that has any, how many times faster we are in each column."""
    found = {}
    for part in results["parts"].values():
        if "entries" in part and part["device"] in devices and part["workload"] in workloads:
            where = results, part["device"], part["workload"]
            found[_label(part)] = [
                speedup(find(*where, job, ours), find(*where, job, rival), field)
                for job, ours, rival in columns.values()
            ]
    return {label: ratios for label, ratios in found.items() if any(ratios)}


def _ratios(results: Results, columns: dict, *where: Sequence[str], first: bool = False) -> str:
    firsts = speedups(results, columns, *where, field="first_s") if first else {}
    lines = []
    for label, ratios in speedups(results, columns, *where).items():
        pairs = zip(ratios, firsts.get(label, [None] * len(ratios)))
        lines.append((label, *(times(a) + f" ({times(b)})" * bool(b) for a, b in pairs)))
    return _table(("Workload", *columns), lines)


def headline(results: Results) -> str:
    return _ratios(results, HEADLINE_CALLS, MAIN)


def _gpu_headline(results: Results) -> str:
    """The headline, with small tensors on the default copy path only.

    Where their `bytes` heat did not finish, the same calls come from other heats: ours from the
    comparison of copy paths, and stock's from the plain module that holds the same dict.
    """

    def small(job: str, ours: str, rival: str) -> str:
        found = partial(find, results, "cuda", "small")
        own = found(job, ours) or found(f"tune-{job}", "FASTMOVE_COPY=loop")
        other = found(job, rival) or found(f"{job}-4", rival) + found(f"{job}-5", rival)
        return times(speedup([e for e in own if e.get("copy_path") != "batch"], other))

    large = speedups(results, HEADLINE_CALLS, LARGE)
    lines = [(label, *map(times, ratios)) for label, ratios in large.items()]
    labels = {_label(p) for p, _ in _entries(results, "median_s") if p["workload"] == "small"}
    lines += [(label, *(small(*call) for call in HEADLINE_CALLS.values())) for label in labels]
    return _table(("Workload", *HEADLINE_CALLS), lines)


def _by_contender(results: Results, workload: str, heats: Sequence[str]) -> str:
    """A line for each contender, and a column for each job."""
    rows: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for part, e in _entries(results, "median_s"):
        if part["heat"] in heats and (part["device"], part["workload"]) == ("cuda", workload):
            rows[e["name"]][f"`{e['job']}`"] = duration(e["median_s"])
    jobs = dict.fromkeys(job for cells in rows.values() for job in cells)
    lines = ((name, *(cells.get(job, "-") for job in jobs)) for name, cells in rows.items())
    return _table(("Contender", *jobs), lines)


def _side_by_side(results: Results, jobs: Sequence[str], peaks: bool = False) -> str:
    """A line for each job and workload, and a column for each contender."""
    rows: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for part, e in _entries(results, "median_s"):
        if (e["job"] in jobs or part["heat"] in jobs) and part["device"] != "pure":
            peak = f", {_megabytes(e['peak_bytes'])}" * peaks
            rows[f"`{e['job']}`", _label(part)][e["name"]] = duration(e["median_s"]) + peak
    names = dict.fromkeys(name for cells in rows.values() for name in cells)
    lines = ((*key, *(cells.get(name, "-") for name in names)) for key, cells in rows.items())
    return _table(("Job", "Workload", *names), lines)


def _module_memory(results: Results) -> str:
    def extra(device: str, job: str, name: str) -> str:
        found = find(results, device, "gpt2", job, name)
        if (peak := least(found, "peak_bytes")) and job.startswith("load") and device == "cpu":
            peak = max(peak - found[0]["bytes"], 0)
        return _megabytes(peak)

    columns = {title: job for title, (job, *_) in MODULE.items() if "s," not in title}
    lines = (
        (f"`{kind}` on {device}", *(extra(device, job, name) for job in columns.values()))
        for device in ("cuda", "cpu")
        for name, kind in (("Module", "fastmove.Module"), ("pickle", "nn.Module"))
        if find(results, device, "gpt2", "dump-5", name)
    )
    return _table(("GPT-2 small", *columns), lines)


def _targets(targets: Iterable[Target]) -> str:
    def shown(value: float | None, unit: str) -> str:
        return "-" if value is None else f"{value:,.{2 if unit == 'x' else 0}f}{unit}"

    lines = (
        (*t[:2], f"{t.relation} {shown(t.bound, t.unit)}", shown(t.measured, t.unit), t.verdict)
        for t in targets
    )
    return _table(("Target", "Case", "Goal", "Measured", "Verdict"), lines)


def tally(results: Results) -> str:
    counts = collections.Counter(target.verdict for target in judge(results))
    text = f"{counts['met']} met, {counts['missed']} missed"
    text += f", {counts['not measured']} not measured" * ("not measured" in counts)
    unfinished = sum("unfinished" in part for part in results["parts"].values())
    return f"{text}." + f" Parts of the run that did not finish: {unfinished}." * (unfinished > 0)


def _timings(results: Results) -> str:
    lines = (
        (
            *(_label(part), e["job"], e["name"], duration(e["median_s"])),
            *(f"{duration(e['min_s'])} to {duration(e['max_s'])}", e["calls"]),
            *(duration(e.get("first_s")), _megabytes(e["peak_bytes"])),
            *(_megabytes(e["pinned_bytes"] if e["role"] == "ours" else None), e["copy_path"]),
        )
        for part, e in _entries(results, "median_s")
    )
    header = "Workload", "Job", "Contender", "Median", "Range", "Calls", "First in a new process"
    return _table((*header, "Peak host memory", "Peak pinned memory", "Copy path"), lines)


def _counts(results: Results) -> str:
    fields = "host_waits", "copy_calls", "pageable_bytes", "pinned_allocs", "device_bytes"
    lines = (
        (part["title"], e["job"], e["name"], *(f"{e[field]:,}" for field in fields))
        for part, e in _entries(results, "host_waits")
    )
    return _table(("Workload", "Job", "Contender", *(f.replace("_", " ") for f in fields)), lines)


def _steps(results: Results) -> str:
    lines = (
        (workload, place, name, duration(lost))
        for workload in ("gpt2", "7b")
        for job, place in (("step", "stream"), ("step-host", "host"))
        for name in ("snapshot", "snapshot, overlap")
        if (lost := lost_s(results, workload, job, name)) is not None
    )
    return _table(("Workload", "On the", "Before the step", "Time lost"), lines)


def _best_settings(results: Results) -> str:
    totals: dict = collections.defaultdict(collections.Counter)
    for part, e in _entries(results, "median_s"):
        if e["job"].startswith("tune-"):
            totals[part["title"], e["name"].partition("=")[0]][e["name"]] += e["median_s"]
    lines = (
        (title, f"`{min(s, key=s.get)}`", duration(min(s.values())), duration(max(s.values())))
        for (title, _), s in totals.items()
    )
    return _table(("Workload", "Best", "`dumps` and `loads`", "With the worst"), lines)


def _not_run(results: Results) -> str:
    lines = {(key, p["unfinished"]) for key, p in results["parts"].items() if "unfinished" in p}
    lines |= {(e["name"], e["not_run"]) for _, e in _entries(results, "not_run")}
    return _table(("What", "Why"), sorted(lines))


DISK = ("load-cold", "load-cold-again", "load-cold-together", "save-fsync", "save-over", "load-s3")
BLOCKS: dict[str, Callable[[Results], str]] = {
    "setting": setting,
    "headline": headline,
    "calls": lambda results: _ratios(results, CALLS, (*HEADLINE, "7b"), first=True),
    "module": lambda results: _ratios(results, MODULE, MAIN, first=True),
    "module-memory": _module_memory,
    "loading": lambda results: _side_by_side(results, ("select", "dtype", "into"), peaks=True),
    "disk": lambda results: _side_by_side(results, DISK),
    "processes": lambda results: _side_by_side(results, ("hand-over", "broadcast")),
    "growth": lambda results: _side_by_side(results, ("growth",), peaks=True),
    "pretrained": lambda results: _side_by_side(results, ("pretrained",), peaks=True),
    "libraries": lambda results: _side_by_side(results, ("libraries",)),
    "pure": lambda results: _ratios(results, HEADLINE_CALLS, MAIN, ("pure",)),
    "tally": tally,
}
# Each is the manual's block "gpu-NAME", and comes from the GPU's results.
GPU_BLOCKS: dict[str, Callable[[Results], str]] = {
    "setting": setting,
    "headline": _gpu_headline,
    "gpt2": lambda results: _by_contender(results, "gpt2", ("bytes", "files", "into", "snapshot")),
    "tally": tally,
}
ON_A_GPU = {
    "7B parameters in bf16": lambda results: _by_contender(results, "7b", ("bytes", "files")),
    "What a training step loses": _steps,
    "Best settings": _best_settings,
}


def full(results: Results) -> str:
    sections = {
        "Times faster than stock, on a used heap (and in a new process)": BLOCKS["calls"],
        "The same for a `Module` under plain pickle": BLOCKS["module"],
        "Extra host memory under plain pickle": _module_memory,
        "Targets": lambda results: f"{tally(results)}\n\n{_targets(judge(results))}",
        "The case for batching": lambda results: _side_by_side(results, ("batching",)),
        **ON_A_GPU,
        "All timings": _timings,
        "Counts from simulated devices, which say nothing about speed": _counts,
        "Not run": _not_run,
    }
    note = "docs/benchmarks.md explains the jobs and the method."
    return f"# Benchmark results\n\n{setting(results)} {note}\n\n{_sections(results, sections)}\n"


def console(results: Results) -> str:
    """The headline comes last, where it stays on the screen."""
    sections = {
        "Timings": lambda results: "" if headline(results) else _timings(results),
        "Not run": _not_run,
        "Missed": lambda results: _targets(t for t in judge(results) if t.verdict == "missed"),
        "Targets": tally,
        **ON_A_GPU,
        "Times faster than stock, on a used heap": headline,
    }
    return _sections(results, sections)


def update_page(page: Path, cpu: Results, gpu: Results) -> None:
    """Rewrites all of the page's blocks, so that no figure outlives the results that gave it."""

    def rewritten(block: re.Match) -> str:
        name = block[2].removeprefix("gpu-")
        text = BLOCKS[name](cpu) if name == block[2] else GPU_BLOCKS[name](gpu)
        return f"{block[1]}\n\n{text or 'Not measured.'}\n\n{block[3]}"

    page.write_text(BLOCK.sub(rewritten, page.read_text(encoding="utf-8")), encoding="utf-8")
