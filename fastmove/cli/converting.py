"""`fastmove convert`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from .conversion.convert import convert, dtype_for
from .text import Report, by_reason, counted, size, warning_lines


def report(path: str, arguments: argparse.Namespace) -> Report:
    dtype = dtype_for(arguments.dtype) if arguments.dtype else None
    return convert(
        path, arguments.output, arguments.select, arguments.prefixes, dtype, arguments.compact
    )


def lines(report: Report) -> Iterator[str]:
    written = f"{counted(report['tensors'], 'tensor')}, {size(report['storage_bytes'])}"
    yield f"{report['output']}: {report['output_format']}, {written}"
    yield from warning_lines(report)
    yield from by_reason("left out", report["left_out"])
