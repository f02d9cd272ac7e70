"""Times this checkout against an earlier commit, each in a process of its own, taking turns.

./dev run python -m bench.against 3bc6cdb [WORKLOAD ...]
"""

from __future__ import annotations

import argparse
import functools
import gc
import multiprocessing
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from timeit import default_timer
from typing import Any

from .children import CHECKOUT
from .plans import WITH_TENSORS

JOBS = ("dumps", "loads", "save", "load", "stall", "plain-dumps", "plain-loads")


def _start(package: str) -> None:
    sys.path.insert(0, package)
    import fastmove

    assert Path(fastmove.__file__).is_relative_to(package), fastmove.__file__


@functools.lru_cache(maxsize=1)
def _workload(name: str) -> Any:
    from . import workloads

    return workloads.build(name)


def _round(name: str, path: str) -> dict[str, float]:
    """The seconds for each job."""
    import fastmove

    from . import machine
    from .equality import check

    workload, seconds = _workload(name), {}
    obj, is_safe = workload.obj, workload.is_weights_only or not workload.tensors
    gc.freeze()  # or every collection walks the workload and all of torch

    def timed(job: str, call: Any, *arguments: Any, **keywords: Any) -> Any:
        gc.collect()
        if workload.nbytes > 1 << 20:
            machine.level_memory(workload.nbytes)
        start = default_timer()
        result = call(*arguments, **keywords)
        seconds[job] = default_timer() - start
        return result

    check(timed("loads", fastmove.pickle.loads, timed("dumps", fastmove.pickle.dumps, obj)), obj)
    timed("save", fastmove.save, obj, path)
    check(timed("load", fastmove.load, path, weights_only=is_safe), obj)
    timed("stall", fastmove.save_async, obj, path).result()
    Path(path).unlink()
    (module := fastmove.Module()).value = obj
    check(timed("plain-loads", pickle.loads, timed("plain-dumps", pickle.dumps, module)).value, obj)
    return seconds


def _installed(commit: str, folder: Path) -> Path:
    if Path(commit, "fastmove").is_dir():
        return Path(commit)
    subprocess.run(["git", "clone", "--quiet", CHECKOUT, folder / "source"], check=True)
    subprocess.run(["git", "-C", folder / "source", "checkout", "--quiet", commit], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "built", folder / "source"], check=True)
    return folder / "built"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.against", description=__doc__)
    parser.add_argument("commit", help="or a folder into which one is installed")
    parser.add_argument(
        "workloads", nargs="*", default=[*WITH_TENSORS, "extras", "plain", "plain-bytes"]
    )
    parser.add_argument("--rounds", type=int, default=7)
    options, order = parser.parse_args(), random.Random(0)
    print(
        "| Times faster than it | " + " | ".join(JOBS) + " |\n" + "| --- " * (len(JOBS) + 1) + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        sides = [
            ProcessPoolExecutor(1, context, _start, (str(package),))
            for package in (_installed(options.commit, Path(folder)), CHECKOUT)
        ]
        for name in options.workloads:
            rounds: dict[Any, list[dict[str, float]]] = {side: [] for side in sides}
            for _ in range(1 + options.rounds * (20 if name == "one" else 1)):
                for side in order.sample(sides, 2):
                    rounds[side].append(side.submit(_round, name, f"{folder}/file").result())
            cells = []
            for job in JOBS:
                old, new = (statistics.median(r[job] for r in rounds[side][1:]) for side in sides)
                cells.append(f"{old / new:.2f}x ({new * 1000:.3g} ms)")
            print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
