"""Walks through the workloads and heats of one device."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import workloads
from .contenders import HEATS, SOLE_HEAT, WHOLE_ONLY, batching
from .contenders.base import Contender
from .measure import Entry
from .plans import TENTH, Plan, Selection
from .workloads import Workload

SWEEP_LIMIT_BYTES = 256 << 20

Row = dict[str, Any]
Judge = Callable[[Workload, list[Contender]], dict[str, list[Entry]]]


def _rows(
    workload: Workload, title: str, heat: list[Contender], selection: Selection, judge: Judge
) -> Iterator[Row]:
    chosen = [
        contender
        for contender in heat
        if any(
            selection.has_job(s.job) and selection.has_contender(s.name) for s in contender.steps
        )
    ]
    about = {"device": workload.device.partition(":")[0], "workload": workload.name, "title": title}
    about |= {"tensors": len(workload.tensors), "bytes": workload.nbytes}
    for job, entries in (judge(workload, chosen) if chosen else {}).items():
        if selection.has_job(job):
            yield {**about, "job": job, "entries": entries}


def _unless_omitted(contender: Contender, workload: str, plan: Plan) -> Contender:
    if (workload, contender.write.name) in plan.omit and not contender.not_run:
        return dataclasses.replace(contender, not_run="left to --full, to save time")
    return contender


def _as_tenth(contender: Contender) -> Contender:
    write, *reads = (dataclasses.replace(s, name=s.name + TENTH) for s in contender.steps)
    return dataclasses.replace(contender, write=write, reads=tuple(reads))


def merge(rows: list[Row], row: Row) -> None:
    """Two heats may have entries for one row."""
    key = operator.itemgetter("device", "title", "job")
    if earlier := next((other for other in rows if key(other) == key(row)), None):
        earlier["entries"] += row["entries"]
    else:
        rows.append(row)


def run(
    names: tuple[str, ...],
    device: str,
    plan: Plan,
    selection: Selection,
    directory: Path,
    judge: Judge,
    among: dict[tuple[str, ...], Any] = HEATS,
) -> list[Row]:
    heats = [heat for jobs, heat in among.items() if selection.has_heat(jobs, plan)]
    found: list[Row] = []
    for name in filter(selection.has_workload, names if heats else ()):
        print(f"{device}: {name}", file=sys.stderr, flush=True)
        workload, title = workloads.build(name, plan.shrink, device), workloads.BUILDERS[name][0]
        for heat in [h for h in heats if SOLE_HEAT.get(name, h) is h]:
            contenders = [_unless_omitted(c, name, plan) for c in heat(workload, directory)]
            if workload.for_growth and heat is not WHOLE_ONLY:
                # In the same race, so that both meet the same machine.
                contenders += map(_as_tenth, heat(workload.tenth(), directory))
            for row in _rows(workload, title, contenders, selection, judge):
                merge(found, row)
            del contenders
        del workload
    return found


def sweep(device: str, plan: Plan, selection: Selection, judge: Judge) -> Iterator[Row]:
    """The five steps of the case for batching, over tensor count and size."""
    if not (selection.has_workload("sweep") and selection.has_job("copy")):
        return
    print(f"{device}: sweep", file=sys.stderr, flush=True)
    for nbytes, count in itertools.product(plan.sweep_bytes, plan.sweep_counts):
        if nbytes * count <= SWEEP_LIMIT_BYTES:
            workload = Workload("sweep", workloads.uniform(count, nbytes, device), device)
            title = f"{count:,} of {nbytes / 1024:,g} KiB"
            yield from _rows(workload, title, batching.contenders(workload), selection, judge)
