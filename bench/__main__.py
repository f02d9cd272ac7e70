"""Measures fastmove against its peers and against the limits of this machine."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from pathlib import Path
from timeit import default_timer
from typing import Any

from . import chart, report
from .plans import FULL, PLANS, Part

CHECKOUT = Path(__file__).parents[1]
PUBLISHED = CHECKOUT / "bench" / "results"
PAGES = CHECKOUT / "README.md", CHECKOUT / "docs" / "benchmarks.md"
MODES = {
    "quick": "the headline against stock (the default)",
    "gpu": "every target and table of a GPU; the 7B model needs 48 GB on device and host",
    "full": "every target and table of the device; needs 8 GB of memory and 2 GB of disk",
    "smoke": "tiny workloads, to check that the suite works",
}
DEVICES = (
    "default: cuda if there is a GPU, then cpu. pure is the CPU without the extension, "
    "simulated counts calls and waits on simulated devices, and free-link gives host time on them"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    modes, add = parser.add_mutually_exclusive_group(), parser.add_argument
    for mode, text in MODES.items():
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=text)
    text = "measure nothing; rewrite the report, the chart and the manual from bench/results"
    modes.add_argument("--publish", action="store_true", help=text)
    for field in ("workload", "heat"):
        choices = dict.fromkeys(getattr(part, field) for part in FULL)
        add(f"--{field}", nargs="+", action="extend", choices=choices, metavar="NAME")
        parser.epilog = f"{parser.epilog or ''} {field.title()}s: {', '.join(choices)}."
    add("--device", choices=("cpu", "cuda", "pure", "simulated", "free-link"), help=DEVICES)
    add("--seconds", type=float, default=math.inf, help="stop then, and keep the finished parts")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--merge", action="store_true", help="keep the output's other parts")
    earlier("--resume", action="store_true", help="keep all its parts, and run only the missing")
    add(
        "--dir",
        type=Path,
        help="for files (default: the temporary directory; GPU and free-link: /dev/shm)",
    )
    add("--output", type=Path, default=Path("build/bench"), metavar="DIR")
    return parser


def _enter_environment(device: str | None) -> None:
    """Starts again, if the device needs variables that are read when the process starts."""
    if device in (None, "cpu", "cuda") or os.environ.get("BENCH_DEVICE") == device:
        return
    if device != "pure":
        from tests import cudasim

        environment = cudasim.environment(CUDASIM_EAGER="0")
    else:
        environment = {**os.environ, "FASTMOVE_PURE": "1"}
    command = [sys.executable, "-m", "bench", *sys.argv[1:]]
    os.execve(sys.executable, command, {**environment, "BENCH_DEVICE": device})


def _write(results: dict[str, Any], output: Path) -> None:
    """Through a temporary file, so that a run which is killed leaves the last results whole."""
    output.mkdir(parents=True, exist_ok=True)
    (partial := output / "results.partial").write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(output / "results.json")
    (output / "results.md").write_text(report.full(results), encoding="utf-8")


def _draw(results: dict[str, Any], output: Path) -> None:
    (picture := output / "batching.png").unlink(missing_ok=True)
    try:
        chart.draw_batching(results, picture)
    except ImportError as error:
        print(f"No chart: {error}.", file=sys.stderr)


def _read(folder: Path) -> dict[str, Any]:
    path = folder / "results.json"
    if not path.is_file() or "parts" not in (results := json.loads(path.read_text())):
        sys.exit(f"{path} holds no results of this suite. Run it with --output {folder} first.")
    return results


def _rewrite(folder: Path, modes: tuple[str, ...]) -> dict[str, Any]:
    """Rewrites the folder's report and chart."""
    results = _read(folder)
    if results["setting"]["mode"] not in modes:
        sys.exit(f"Only results of --{' or --'.join(modes)} are published from {folder}.")
    _write(results, folder)
    _draw(results, folder)
    return results


def publish(folder: Path, pages: tuple[Path, ...]) -> None:
    """The CPU's results are in the folder, and those of another machine's GPU in its `gpu`."""
    cpu = _rewrite(folder, ("full",))
    gpu = _rewrite(folder / "gpu", ("full", "gpu"))
    for page in pages:
        report.update_page(page, cpu, gpu)
    print(report.console(cpu))


def measure(options: argparse.Namespace) -> None:
    deadline = default_timer() + options.seconds
    from . import machine, runner  # these import torch, which a report does not need

    if options.device == "cuda" and not machine.has_gpu():
        sys.exit("There is no GPU. For counts from simulated devices, pass --device simulated.")
    devices = [options.device] if options.device else ["cuda"] * machine.has_real_gpu() + ["cpu"]
    plan = PLANS[options.mode or "quick"]
    parts: list[Part] = [
        part
        for part in plan.parts
        if part.device in devices
        and part.workload in (options.workload or [part.workload])
        and part.heat in (options.heat or [part.heat])
    ]
    if not parts:
        sys.exit(f"--{plan.mode} has no such part. bench/plans.py lists those of --full.")

    setting = {"mode": plan.mode, **machine.hardware(), "versions": machine.versions()}
    results: dict[str, Any] = {"setting": setting, "parts": {}}
    if options.merge or options.resume:
        results = _read(options.output)
        if differing := [key for key in setting if setting[key] != results["setting"][key]]:
            sys.exit(f"The earlier results differ in {', '.join(differing)}. Use another --output.")
    if options.resume:
        parts = [part for part in parts if "entries" not in results["parts"].get(str(part), ())]

    for part in parts:
        start = default_timer()
        is_in_memory = part.device in ("cuda", "free-link") and part.heat != "disk"
        folder = options.dir or (Path("/dev/shm") if is_in_memory else None)
        try:
            if start >= deadline:
                raise runner.UnfinishedError("ran out of time")
            found = runner.run(part, plan, folder, deadline)
        except runner.UnfinishedError as error:
            found = {**part._asdict(), "unfinished": str(error)}
        results["parts"][str(part)] = found | machine.circumstances(folder)
        outcome = found.get("unfinished", f"{default_timer() - start:.0f} s")
        print(f"{part}: {outcome}", file=sys.stderr, flush=True)
        _write(results, options.output)
    _draw(results, options.output)
    print(f"The whole report is in {options.output / 'results.md'}.\n\n{report.console(results)}")
    if any("failed" in results["parts"][str(part)].get("unfinished", "") for part in parts):
        sys.exit("Some of it failed: see above.")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.dir and not options.dir.is_dir():
        parser.error(f"{options.dir} is not a directory")
    if options.publish:
        publish(PUBLISHED, PAGES)
    else:
        _enter_environment(options.device)
        measure(options)


if __name__ == "__main__":
    main()
