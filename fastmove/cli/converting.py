"""`fastmove convert`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from ..conversion import convert, dtype_for
from .text import Report, counted, size

_MAX_NAMES = 20  # for each reason


def report(path: str, arguments: argparse.Namespace) -> Report:
    dtype = dtype_for(arguments.dtype) if arguments.dtype else None
    return convert(path, arguments.output, arguments.select, dtype, arguments.compact)


def lines(report: Report) -> Iterator[str]:
    written = f"{counted(report['tensors'], 'tensor')}, {size(report['storage_bytes'])}"
    yield f"{report['output']}: {report['output_format']}, {written}"
    yield from (f"warning: {text}" for text in report["warnings"])
    reasons: dict[str, list[str]] = {}
    for row in report["left_out"]:
        reasons.setdefault(row["reason"], []).append(row["name"] or "(top level)")
    for reason, names in reasons.items():
        yield f"left out, {reason}:"
        yield from (f"  {name}" for name in names[:_MAX_NAMES])
        if len(names) > _MAX_NAMES:
            yield f"  and {len(names) - _MAX_NAMES:,} more: see --json"
