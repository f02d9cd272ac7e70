"""Markdown from the results: the whole report, the console's summary and the manual's blocks."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from .plans import MAIN
from .targets import (
    TARGETS,
    Entry,
    Outcome,
    Results,
    find,
    judge,
    least,
    time_ratio,
    worst,
)

HOST_TIME = "host time on simulated devices"
DEVICES = {
    "cuda": "GPU",
    "free-link": HOST_TIME,
    "simulated": "counts on simulated devices",
    "cpu": "CPU",
    "pure": "pure engine",
}
# A column's title, and its job, our contender and the rival.
CALLS = {job: (job, "fastmove", "stock") for job in ("dumps", "loads")}
CALLS |= {job: (job, "fastmove", "torch") for job in ("save", "load")}
CALLS |= {
    f"`Module` {call} {protocol}": (f"{call}-{protocol}", "Module", "stock")
    for protocol in (4, 5)
    for call in ("dumps", "loads")
}
HEADLINE_NOTE = (
    "A `Module`'s column ends in its protocol. Where too few calls were timed for a ratio, a cell "
    "gives fastmove's time and stock's."
)
BLOCK = re.compile(r"(<!-- ([\w-]+):start -->).*?(<!-- \2:end -->)", re.DOTALL)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 1.1 else 2}f}x"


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
    return f"{part['title']} ({DEVICES[part['device']]})"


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


def _brief_setting(results: Results) -> str:
    about = results["setting"]
    versions = ", ".join(f"{name} {about['versions'][name]}" for name in ("fastmove", "torch"))
    machine = filter(None, (about["gpu"], about["cpu"], f"{about['cores']} cores"))
    return f"`./dev bench --{about['mode']}` with {versions}. {', '.join(machine)}."


def _against_stock(results: Results, device: str, workload: str, column: str) -> str:
    job, ours, rival = CALLS[column]
    found = partial(find, results, device, workload)
    own, other = found(job, ours), found(job, rival)
    if (device, workload) == ("cuda", "small"):
        # Only the default copy path is published. Where the `bytes` heat did not finish, ours comes
        # from the comparison of copy paths, and stock's from a plain module with the same dict.
        own = own or found(f"tune-{job}", "FASTMOVE_COPY=loop")
        own = [entry for entry in own if entry.get("copy_path") != "batch"]
        other = other or found(f"{job}-4", rival) + found(f"{job}-5", rival)
    if ratio := time_ratio(other, own):
        return times(ratio)
    if not all(pair := (least(own), least(other))):
        return "-"
    return "/".join(f"{s * 1e3:,.{0 if s >= 0.1 else 1}f}" for s in pair) + " ms"


def headline(results: Results, device: str) -> str:
    """How many times faster than stock. Simulated devices have no headline."""
    parts = [part for part, _ in _entries(results, "median_s") if part["device"] == device]
    titles = {part["workload"]: part["title"] for part in parts}
    lines = (
        (titles[workload], *(_against_stock(results, device, workload, call) for call in CALLS))
        for workload in MAIN
        if workload in titles
    )
    return _table((DEVICES[device], *CALLS), lines)


def _headlines(results: Results) -> str:
    tables = [table for device in ("cuda", "cpu", "pure") if (table := headline(results, device))]
    return "\n\n".join([HEADLINE_NOTE, *tables]) if tables else ""


def _gpt2(results: Results, device: str) -> str:
    """The README's summary."""
    lines = [
        (
            name,
            *(
                duration(least(find(results, device, "gpt2", c[0], c[side])))
                for c in CALLS.values()
            ),
        )
        for name, side in (
            (f"fastmove {results['setting']['versions']['fastmove']}", 1),
            ("stock", 2),
        )
    ]
    return _table((DEVICES[device], *CALLS), lines)


def _goal_and_value(outcome: Outcome) -> tuple[str, str]:
    case, value = outcome
    digits = {"x": 2, " GB/s": 1}.get(case.unit, 0)
    shown = "-" if value is None else f"{value:,.{digits}f}{case.unit}"
    return f"{case.relation}{round(case.bound, digits):g}{case.unit}", shown


def _targets(results: Results, verdicts: Sequence[str] = ("met", "missed", "open")) -> str:
    """A line for each target, with the verdict of its worst case, and one for each case."""
    lines: list[Sequence[str]] = []
    for number, target in enumerate(TARGETS, 1):
        outcomes = judge(results, target)
        if (verdict := worst(outcomes).verdict) in verdicts:
            title = f"**{number}. {target.title}** ({DEVICES[target.device]})"
            lines.append((title, "", "", f"**{verdict}**"))
            lines += [
                (
                    f"{o.case.workload}, `{o.case.job}`: {o.case.what}",
                    *_goal_and_value(o),
                    o.verdict,
                )
                for o in outcomes
            ]
    return _table(("Target and cases", "Goal", "Measured", "Verdict"), lines)


def _host_time(results: Results) -> str:
    """The worst case of each target that is measured on a free link."""
    cases = [(t.title, worst(judge(results, t))) for t in TARGETS if t.device == "free-link"]
    lines = [(title, *_goal_and_value(o), o.verdict) for title, o in cases if o.value is not None]
    return _table((HOST_TIME.capitalize(), "Goal", "Worst case", "Verdict"), lines)


def tally(results: Results) -> str:
    counts = collections.Counter(worst(judge(results, target)).verdict for target in TARGETS)
    text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("met", "missed", "open"))
    return f"Of {len(TARGETS)} targets: {text}."


def _timings(results: Results) -> str:
    lines = (
        (
            *(_label(part), e["job"], e["name"], duration(e["median_s"])),
            *(f"{duration(e['min_s'])} to {duration(e['max_s'])}", e["calls"]),
            _megabytes(e["peak_bytes"]),
            *(_megabytes(e["pinned_bytes"] if e["role"] == "ours" else None), e["copy_path"]),
        )
        for part, e in _entries(results, "median_s")
    )
    header = "Workload", "Job", "Contender", "Median", "Range", "Calls"
    return _table((*header, "Peak host memory", "Peak pinned memory", "Copy path"), lines)


def _counts(results: Results) -> str:
    fields = "host_waits", "copy_calls", "pageable_bytes", "pinned_allocs", "device_bytes"
    lines = (
        (part["title"], e["job"], e["name"], *(f"{e[field]:,}" for field in fields))
        for part, e in _entries(results, "host_waits")
    )
    return _table(("Workload", "Job", "Contender", *(f.replace("_", " ") for f in fields)), lines)


def _not_run(results: Results) -> str:
    lines = {(key, p["unfinished"]) for key, p in results["parts"].items() if "unfinished" in p}
    lines |= {(e["name"], e["not_run"]) for _, e in _entries(results, "not_run")}
    return _table(("What", "Why"), sorted(lines))


# A block "gpu-NAME" of the manual comes from the GPU's results, and any other from the CPU's.
BLOCKS: dict[str, Callable[[Results], str]] = {
    "gpu-setting": _brief_setting,
    "gpu-headline": partial(headline, device="cuda"),
    "gpu-gpt2": partial(_gpt2, device="cuda"),
    "setting": _brief_setting,
    "headline": partial(headline, device="cpu"),
    "gpt2": partial(_gpt2, device="cpu"),
    "host-time": _host_time,
    "tally": tally,
}
OPEN_NOTE = (
    "A target has the verdict of its worst case. A case is open if this run did not measure it, or "
    "timed too few calls. Only a run on a GPU can close the GPU's."
)


def full(results: Results) -> str:
    sections = {
        "Times faster than stock, on a used heap": _headlines,
        "Targets": lambda results: f"{tally(results)} {OPEN_NOTE}\n\n{_targets(results)}",
        "All timings": _timings,
        "Counts from simulated devices, which say nothing about speed": _counts,
        "Not run": _not_run,
    }
    note = "docs/benchmarks.md explains the method."
    return f"# Benchmark results\n\n{setting(results)} {note}\n\n{_sections(results, sections)}\n"


def console(results: Results) -> str:
    """The headline comes last, where it stays on the screen."""
    sections = {
        "Timings": lambda results: "" if _headlines(results) else _timings(results),
        "Not run": _not_run,
        "Missed": partial(_targets, verdicts=["missed"]),
        "Targets": tally,
        "Time against the limit, with a free link": _host_time,
        "Times faster than stock, on a used heap": _headlines,
    }
    return _sections(results, sections)


def update_page(page: Path, cpu: Results, gpu: Results) -> None:
    """Rewrites all of the page's blocks, so that no figure outlives the results that gave it."""

    def rewritten(block: re.Match) -> str:
        text = BLOCKS[block[2]](gpu if block[2].startswith("gpu-") else cpu)
        return f"{block[1]}\n\n{text or 'Not measured.'}\n\n{block[3]}"

    page.write_text(BLOCK.sub(rewritten, page.read_text(encoding="utf-8")), encoding="utf-8")
