"""A very large workload beside a tenth of it: time should grow with the size, and memory not."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import fastmove

from ..workloads import Series, Workload
from .base import Contender, Step


def transient(
    series: Series, name: str, jobs: tuple[str, str], write: Callable, read: Callable, path: Path
) -> Contender:
    """Drops the object once it is written. The object, what was written and what is read back are
    then never in memory together, which would take three times the workload."""
    state: dict[str, Any] = {}
    return Contender(
        "ours",
        Step(jobs[0], name, lambda: write(state)),
        (Step(jobs[1], name, read),),
        series.check,
        prepare=lambda: state.update(series.items()),
        settle=lambda _: state.clear(),
        discard=lambda _: path.unlink(missing_ok=True),
    )


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    whole, path = workload.obj, directory / "large"

    def dump(obj: Any) -> None:
        with open(path, "wb") as file:
            fastmove.pickle.dump(obj, file)

    def load(_: object) -> Any:
        with open(path, "rb") as file:
            return fastmove.pickle.load(file)

    ways = [
        (("dumps", "loads"), fastmove.pickle.dumps, fastmove.pickle.loads),
        (("save", "load"), lambda obj: fastmove.save(obj, path), lambda _: fastmove.load(path)),
    ]
    sizes = {"fastmove": whole, "a tenth": Series(whole.count // 10, whole.tensor_bytes)}
    found = [transient(size, name, *way, path) for way in ways for name, size in sizes.items()]
    if workload.name == "5gb":
        found.append(transient(whole, "fastmove", ("pickle.dump", "pickle.load"), dump, load, path))
    return found
