"""`fastmove inspect`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..unpickling.limits import MEMORY
from . import statistics
from .listing.key_paths import select
from .listing.summary import Summary
from .listing.survey import surveying
from .text import Report, counted, number, size, table, warning_lines

_MAX_ROWS = 40  # of each table but that of the tensors
_FOLD_FROM = 17  # rows of an optimizer's state that differ only in the parameter's index
_PARAMETER_INDEX = re.compile(r"(?<![^.])(state|params)\.#?\d+(?![^.])")


def report(path: str, keys: Sequence[str], stats: bool) -> Report:
    with surveying(path) as survey:
        all_tensors = () if keys else survey.listing.tensors
        summary = Summary(select(survey.root, keys), all_tensors, MEMORY.limit(survey.size))
        result: Report = {
            "format": survey.format,
            "file_bytes": survey.size,
            "objects": len(survey.readers),
            **summary.report(),
            "globals": survey.listing.globals(),
            "warnings": survey.warnings(),
        }
        if stats:
            for row, own in zip(result["tensors"], statistics.of_tensors(summary.tensors, path)):
                row.update(own)
        return result


def lines(report: Report) -> Iterator[str]:
    several = f", {report['objects']:,} objects" if report["objects"] > 1 else ""
    yield f"{report['path']}: {report['format']}, {size(report['file_bytes'])}{several}"
    yield from warning_lines(report)
    yield from _tensor_lines(report)
    arrays = [
        [row["name"] or "(unnamed)", row["dtype"], str(row["shape"]), size(row["bytes"])]
        for row in report["arrays"]
    ]
    yield from _section(["NumPy array", "dtype", "shape", "size"], arrays, {3})
    names = {row["name"] for row in (*report["tensors"], *report["arrays"])}
    if any(key["name"] not in names for key in report["keys"]):  # or it would repeat the above
        keys = sorted(report["keys"], key=lambda key: -key["bytes"])
        rows = [[key["name"], f"{key['tensors']:,}", size(key["bytes"])] for key in keys]
        yield from _section(["key", "tensors", "size"], rows, {1, 2})
    values = [
        [name or "(unnamed)", repr(rows[0]["value"]) if len(rows) == 1 else _range(rows)]
        for name, rows in _folded(report["values"])
    ]
    values.sort(key=lambda row: row[0].count("."))
    yield from _section(["name", "value"], values, set())
    yield from _section(["global"], [[name] for name in report["globals"]], set(), None)


def _tensor_lines(report: Report) -> Iterator[str]:
    owners: dict[int, Report] = {}
    for tensor in report["tensors"]:
        owners.setdefault(tensor["storage"], tensor)
    stats = [key for key in statistics.KEYS if any(key in row for row in report["tensors"])]
    rows = [["name", "dtype", "shape", "device", "size", *stats, "shares with"]]
    singly = ((tensor["name"], [tensor]) for tensor in report["tensors"])
    for name, tensors in singly if stats else _folded(report["tensors"]):
        dtype, device = ("/".join(sorted({t[key] for t in tensors})) for key in ("dtype", "device"))
        first, total = tensors[0], size(sum(tensor["bytes"] for tensor in tensors))
        shape, owner = str(first["shape"]), owners[first["storage"]]
        if len(tensors) > 1:
            shape, owner = counted(len(tensors), "tensor"), first
        shares = "" if owner is first else owner["name"] or "(unnamed)"
        numbers = (number(first[key]) for key in stats)
        rows.append([name or "(unnamed)", dtype, shape, device, total, *numbers, shares])
    if owners:
        yield from table(rows, right=range(4, 5 + len(stats)))
    unreached = report["unreached_bytes"]
    yield (
        f"{counted(len(report['tensors']), 'tensor')} in {counted(len(owners), 'storage')}, "
        f"{size(report['storage_bytes'])}"
        + (f", of which no tensor reaches {size(unreached)}" if unreached else "")
    )


def _folded(rows: list[Report]) -> Iterator[tuple[str, list[Report]]]:
    """Each row by itself, except that those of a large optimizer's parameters come together."""
    patterns = [_PARAMETER_INDEX.sub(r"\1.*", row["name"]) for row in rows]
    groups: dict[str, list[Report]] = {}
    for pattern, row in zip(patterns, rows):
        if pattern != row["name"]:
            groups.setdefault(pattern, []).append(row)
    for pattern, row in zip(patterns, rows):
        if len(group := groups.get(pattern, [])) < _FOLD_FROM:
            yield row["name"], [row]
        elif row is group[0]:
            yield pattern, group


def _range(rows: list[Report]) -> str:
    values = {repr(row["value"]) for row in rows}
    return values.pop() if len(values) == 1 else f"{len(values):,} different values"


def _section(
    heading: list[str], rows: list[list[str]], right: set[int], most: int | None = _MAX_ROWS
) -> Iterator[str]:
    if rows:
        yield ""
        yield from table([heading, *rows[:most]], right)
        if most and len(rows) > most:
            yield f"and {len(rows) - most:,} more: see --json or --select"
