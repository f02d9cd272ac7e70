"""Measures fastmove against its peers and against the limits of this machine."""

from __future__ import annotations

import argparse
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

from . import chart, report
from .plans import JOBS, PLANS, SIMULATED, Selection

MODES = {
    "quick": "the main workloads against stock, within two minutes (the default)",
    "full": "every workload and peer, and host memory; needs 16 GB of memory and 6 GB of disk",
    "smoke": "tiny workloads, to check that the suite works",
}
GPU = (
    "the GPU half. only: without the CPU half; simulated: counts instead of times; "
    "rehearsal: like only, in a process that runs on simulated devices"
)
WORKLOADS = tuple(dict.fromkeys((*PLANS["full"].cpu, *PLANS["full"].gpu, *SIMULATED, "sweep")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    modes, add = parser.add_mutually_exclusive_group(), parser.add_argument
    for mode, text in MODES.items():
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=text)
    modes.add_argument("--report", type=Path, metavar="JSON", help="redo the table and the chart")
    add("--workload", action="append", default=[], choices=WORKLOADS, help="may be repeated")
    add("--job", action="append", default=[], choices=JOBS, help="may be repeated")
    add("--contender", action="append", default=[], metavar="TEXT", help="only names with TEXT")
    add(
        "--gpu", choices=("auto", "only", "simulated", "rehearsal", "off"), default="auto", help=GPU
    )
    add("--seconds", type=float, default=math.inf, help="the most time for the GPU half")
    add("--dir", type=Path, help="for files (default: the temporary directory; GPU: /dev/shm)")
    add("--output", type=Path, metavar="DIR", help="default: build/bench, or beside --report")
    add("--docs", type=Path, action="append", default=[], metavar="PAGE", help="rewrite its block")
    return parser


def _write(results: dict[str, Any], source: Path) -> None:
    """Through a temporary file, so that a run which is killed leaves the last results whole."""
    partial = source.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(source)
    source.with_suffix(".md").write_text(report.full(results), encoding="utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.dir and not options.dir.is_dir():
        parser.error(f"{options.dir} is not a directory")
    for path in filter(None, (options.report, *options.docs)):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    output = options.output or (options.report.parent if options.report else Path("build/bench"))
    output.mkdir(parents=True, exist_ok=True)

    source = options.report or output / "results.json"
    if not options.report:
        from .results import collect  # imports torch, which a report does not need

        plan = PLANS[options.mode or "quick"]
        planned = {*plan.cpu, *plan.gpu, *plan.simulated, "sweep", *plan.jobs}
        if absent := {*options.workload, *options.job} - planned:
            parser.error(f"{', '.join(sorted(absent))} needs --full")
        selection = Selection(tuple(options.workload), tuple(options.job), tuple(options.contender))
        keep = functools.partial(_write, source=source)
        collect(plan, selection, options.dir, options.gpu, options.seconds, keep)

    results = json.loads(source.read_text())
    table = (output / source.name).with_suffix(".md")
    table.write_text(report.full(results), encoding="utf-8")
    if reason := chart.draw(results, table):
        print(f"No chart: {reason}.", file=sys.stderr)
    for page in options.docs:
        report.update_page(page, results)
    print(f"{report.console(results)}\n\nThe whole report is in {table}.")
    if any("failed" in heat["reason"] for heat in results.get("unfinished", ())):
        sys.exit("Some of it failed: see above.")


if __name__ == "__main__":
    main()
