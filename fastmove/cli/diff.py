"""`fastmove diff`."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..files.names import shown
from ..tensors.compact import box_of
from ..unpickling.opcodes.symbols import Blob
from .comparing import Comparer, are_equal
from .conversion.objects import described
from .conversion.tree import Leaf, obstacle
from .elements import ElementReader, progress
from .entries import Entries, Opaque
from .listing.lister import Tensor
from .listing.summary import as_json
from .listing.survey import surveying
from .text import Report, by_reason, counted, names_under, number, table, warning_lines


def report(path: str, other: str, keys: Sequence[str]) -> Report:
    with surveying(path) as first, surveying(other) as second:
        a, b = Entries(first, keys), Entries(second, keys)
        pairs = {name: (x, b.values[name]) for name, x in a.values.items() if name in b.values}
        leaves = (leaf for pair in pairs.values() if _have_one_shape(*pair) for leaf in pair)
        with progress(sum(box_of(0, leaf.view).size for leaf in leaves), "diff") as advance:
            comparer = Comparer(ElementReader(a.name, advance), ElementReader(b.name, advance))
            rows = (_difference(comparer, name, *pair) for name, pair in pairs.items())
            different = list(filter(None, rows))
    only_a, only_b = ([name for name in side.values if name not in pairs] for side in (a, b))
    omissions = dict.fromkeys([*a.omissions.left_out, *b.omissions.left_out])
    return {
        "ok": not (different or only_a or only_b),
        "other": shown(other),
        "compared": len(pairs),
        "different": different,
        "only_a": only_a,
        "only_b": only_b,
        "left_out": [{"name": name, "reason": what} for name, what in omissions],
        "warnings": [f"{s.readers[0].name}: {w}" for s in (first, second) for w in s.warnings()],
    }


def _have_one_shape(a: Any, b: Any) -> bool:
    return isinstance(a, Leaf) and isinstance(b, Leaf) and a.view.size == b.view.size


def _difference(comparer: Comparer, name: str, a: Any, b: Any) -> Report | None:
    distance = math.nan
    if _have_one_shape(a, b):
        distance = comparer.distance(a, b)
        is_same = distance == 0 and a.dtype == b.dtype
    elif isinstance(a, Opaque) and isinstance(b, Opaque):
        is_same = comparer.are_alike(a.symbol, b.symbol)
    else:
        is_same = are_equal(a, b)
    if is_same:
        return None
    largest = None if math.isnan(distance) else as_json(distance)
    return {"name": name, "a": _described(a), "b": _described(b), "max_abs_diff": largest}


def _described(value: Any) -> str:
    if isinstance(value, Leaf):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.view.size)}"
    if not isinstance(value, Opaque):
        return reprlib.repr(value)
    if isinstance(symbol := value.symbol, Blob):
        return counted(symbol.size, "byte")
    return obstacle(symbol) if isinstance(symbol, Tensor) else described(symbol)


def lines(report: Report) -> Iterator[str]:
    rows = [
        [row["name"] or "(top level)", row["a"], row["b"], number(row["max_abs_diff"])]
        for row in report["different"]
    ]
    if rows:
        yield from table([["name", "A", "B", "largest difference"], *rows], right={3})
    yield from names_under(f"only in {report['path']}", report["only_a"])
    yield from names_under(f"only in {report['other']}", report["only_b"])
    yield from by_reason("not compared", report["left_out"])
    yield from warning_lines(report)
    alone = len(report["only_a"]) + len(report["only_b"])
    verdict = "no difference" if report["ok"] else f"{len(rows):,} different, {alone:,} on one side"
    others = f", {len(report['left_out']):,} not" if report["left_out"] else ""
    yield f"{counted(report['compared'], 'value')} compared{others}: {verdict}"
