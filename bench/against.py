"""Times this checkout against an earlier commit, each in a process of its own, taking turns.

./dev run python -m bench.against 3bc6cdb [WORKLOAD ...]
"""

from __future__ import annotations

import argparse
import functools
import gc
import multiprocessing
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from timeit import default_timer
from typing import Any

from .children import CHECKOUT
from .plans import WITH_TENSORS

Call = Callable[..., Any]

JOBS = ("dumps", "loads", "save", "load", "stall", "plain-dumps", "plain-loads")


def _start(package: str) -> None:
    sys.path.insert(0, package)
    import fastmove

    assert Path(fastmove.__file__).is_relative_to(package), fastmove.__file__


@functools.lru_cache(maxsize=1)
def _calls(name: str, path: str) -> tuple[Any, dict[str, tuple[Call, Call]]]:
    """The workload, and for each job its call and what turns the result back into the object."""
    import fastmove

    from . import workloads

    workload = workloads.build(name)
    obj, is_safe = workload.obj, workload.is_weights_only or not workload.tensors
    (module := fastmove.Module()).value = obj
    record, inline, kept = fastmove.pickle.dumps(obj), pickle.dumps(module), f"{path}.kept"
    load = functools.partial(fastmove.load, weights_only=is_safe)
    fastmove.save(obj, kept)
    gc.collect()
    gc.freeze()  # or every collection walks the workload and all of torch
    return workload, {
        "dumps": (lambda: fastmove.pickle.dumps(obj), fastmove.pickle.loads),
        "loads": (lambda: fastmove.pickle.loads(record), lambda loaded: loaded),
        "save": (lambda: fastmove.save(obj, path), lambda _: load(path)),
        "load": (lambda: load(kept), lambda loaded: loaded),
        "stall": (lambda: fastmove.save_async(obj, path), lambda it: it.result() or load(path)),
        "plain-dumps": (lambda: pickle.dumps(module), lambda data: pickle.loads(data).value),
        "plain-loads": (lambda: pickle.loads(inline), lambda loaded: loaded.value),
    }


def _seconds(name: str, job: str, folder: str) -> float:
    from . import machine
    from .equality import check

    path = f"{folder}/{os.getpid()}"
    workload, calls = _calls(name, path)
    call, back = calls[job]
    if job == "load":  # the kernel may have dropped the idle file, and a direct read leaves it so
        Path(f"{path}.kept").read_bytes()
    gc.collect()
    if workload.nbytes > 1 << 20:
        machine.level_memory(workload.nbytes)
    start = default_timer()
    result = call()
    seconds = default_timer() - start
    check(back(result), workload.obj)
    Path(path).unlink(missing_ok=True)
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
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--job", action="append", choices=JOBS, help="may be repeated")
    options, order = parser.parse_args(), random.Random(0)
    jobs = options.job or JOBS
    print(f"| Times faster than it | {' | '.join(jobs)} |\n{'| --- ' * (len(jobs) + 1)}|")
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        sides = [
            ProcessPoolExecutor(1, context, _start, (str(package),))
            for package in (_installed(options.commit, Path(folder)), CHECKOUT)
        ]

        def ratio(name: str, job: str) -> float:
            turns = order.sample(sides, 2)
            seconds = {side: side.submit(_seconds, name, job, folder).result() for side in turns}
            return seconds[sides[0]] / seconds[sides[1]]

        for name in options.workloads:
            count = 1 + options.rounds * (20 if name == "one" else 1)
            medians = (statistics.median([ratio(name, j) for _ in range(count)][1:]) for j in jobs)
            print(f"| {name} | {' | '.join(f'{m:.2f}x' for m in medians)} |", flush=True)


if __name__ == "__main__":
    main()
