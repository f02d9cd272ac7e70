"""`fastmove inspect` of a run's folder."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterator

from ..files.names import is_url, path_of, shown
from ..files.places import Place
from ..files.reading import opened
from ..runs.folder import Entry, Folder, best_first, by_step
from .listing.folders import is_folder
from .listing.summary import as_json
from .listing.survey import surveying
from .text import Report, counted, number, size, table


def report(path: str) -> Report | None:
    """None unless it is a folder with steps. The newest is the one that `restore` would take."""
    if not is_folder(path := path_of(path) or path):
        return None
    place = Place(path, None)
    entries = Folder(place).entries()
    if all(entry.is_foreign for entry in entries):
        return None
    entries = [entry._replace(problem=_problem_of(place, entry)) for entry in entries]
    rows = [
        {
            "step": entry.step,
            "path": shown((place / entry.name).path),
            "loss": as_json(entry.loss),
            "bytes": _bytes_of(place / entry.name, entry.is_sharded),
            "problem": entry.problem or None,
        }
        for entry in sorted(entries, key=lambda entry: (entry.step, entry.serial))
    ]
    newest, best = (own[0].step if own else None for own in (by_step(entries), best_first(entries)))
    return {"format": "run", "steps": rows, "newest": newest, "best": best}


def _problem_of(run: Place, entry: Entry) -> str:
    """A header can be sound while a shard is gone, so this checks the step's structure too."""
    if entry.problem:
        return entry.problem
    try:
        with surveying((run / entry.name).path):
            return ""
    except (pickle.UnpicklingError, OSError) as error:
        return str(error)


def _bytes_of(step: Place, is_sharded: bool) -> int:
    """Of the files that can be read: a live run may be removing them."""
    total = 0
    with contextlib.suppress(OSError):
        for file in [step / name for name in step.versions()] if is_sharded else [step]:
            if is_url(file.path) or os.path.isfile(file.path):
                with opened(file.path) as source:
                    total += source.measure()
    return total


def lines(report: Report) -> Iterator[str]:
    steps = report["steps"]
    total = size(sum(row["bytes"] for row in steps))
    yield f"{report['path']}: run, {counted(len(steps), 'step')}, {total}"
    rows = [["step", "loss", "size", "name", ""]]
    for row in steps:
        marks = ", ".join(mark for mark in ("newest", "best") if report[mark] == row["step"])
        name = os.path.basename(row["path"])
        note = f"unusable: {row['problem']}" if row["problem"] else marks
        rows.append([str(row["step"]), number(row["loss"]), size(row["bytes"]), name, note])
    yield from table(rows, right={0, 1, 2})
