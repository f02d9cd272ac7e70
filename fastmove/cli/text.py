"""Text that is safe to send to a terminal."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, TextIO

Report = dict[str, Any]  # what --json prints

_WIDEST_COLUMN = 72  # so that one long name does not pad every row
_MAX_NAMES = 20  # under one heading


def escaped(text: str) -> str:
    """Escapes what a terminal would obey or hide: control, bidi and zero-width characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(lines: Iterable[str], stream: TextIO) -> None:
    """All text leaves through here, so no caller can forget to escape it."""
    encoding = stream.encoding or "utf-8"
    for line in lines:
        stream.write(escaped(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> Iterator[str]:
    """`right` holds the numbers of the columns that align to the right."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells)]
    for row in cells:
        yield "  ".join(
            cell.rjust(width) if i in right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()


def warning_lines(report: Report) -> Iterator[str]:
    return (f"warning: {text}" for text in report["warnings"])


def names_under(heading: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"{heading}:"
    yield from (f"  {name or '(top level)'}" for name in names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        yield f"  and {len(names) - _MAX_NAMES:,} more: see --json"


def by_reason(heading: str, rows: Iterable[Report]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for row in rows:
        reasons.setdefault(row["reason"], []).append(row["name"])
    for reason, names in reasons.items():
        yield from names_under(f"{heading}, {reason}", names)


def number(value: float | str | None) -> str:
    """Formats a report's number. Those that JSON lacks, such as infinity, are text already."""
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / (1 << power):,.1f} {unit}"
    return f"{count} B"
