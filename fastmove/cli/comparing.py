"""Comparing the data of two files: their tensors by value, and other objects symbol by symbol."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..transfer.boxes import STEP_BYTES
from ..transfer.spans import regrouped
from ..unpickling.opcodes.symbols import Blob, Latin, Node
from .conversion.blocks import Chunk
from .conversion.objects import set_members
from .conversion.tree import Leaf, obstacle
from .elements import WIDENED_ELEMENTS, ElementReader, in_stored_order, is_numeric
from .listing.lister import Inline, Tensor, whole
from .listing.values import UNKNOWN, array_parts, atom, maker_of

_COPIED_BYTES = 64 << 10
_SORT_BYTES = 256  # of a set's member, by which it is put in order
_LOW_BITS = (1 << 11) - 1  # without these, a 64-bit integer fits a double's 53 bits


class Comparer:
    def __init__(self, first: ElementReader, second: ElementReader) -> None:
        self._readers = first, second
        self._distances: dict[object, float] = {}  # so that tied tensors are read once

    def distance(self, a: Leaf | Tensor, b: Leaf | Tensor) -> float:
        """The largest absolute difference between tensors of one shape. It is infinite where only
        one is NaN, and NaN if they differ and their dtypes have no arithmetic."""
        views = in_stored_order([x.view if isinstance(x, Leaf) else x.view() for x in (a, b)])
        dtypes = [view.dtype for view in views]
        if (key := (a.storage, b.storage, *views)) in self._distances:
            return self._distances[key]
        first, second = map(ElementReader.elements, self._readers, (a.storage, b.storage), views)
        largest = 0.0
        for runs in _in_step(first, second, dtypes[0].itemsize, dtypes[1].itemsize):
            if dtypes[0] == dtypes[1] and _has_same_bits(*runs):
                continue
            if not all(map(is_numeric, dtypes)):
                largest = math.nan
                continue
            x, y = (torch.frombuffer(run, dtype=dtype) for run, dtype in zip(runs, dtypes))
            largest = max(largest, *map(_gap, x.split(WIDENED_ELEMENTS), y.split(WIDENED_ELEMENTS)))
        self._distances[key] = largest
        return largest

    def are_alike(self, first: Any, second: Any) -> bool:
        """Whether two symbols would be built in the same way from the same data."""
        pending, seen = [(first, second)], dict[tuple[int, int], object]()
        while pending:
            a, b = pair = pending.pop()
            if (id(a), id(b)) in seen:
                continue
            seen[id(a), id(b)] = pair  # which keeps the ids in use
            ours, theirs = _parts(a), _parts(b)
            if ours is None or theirs is None:
                if ours is not theirs or not _are_same_atoms(a, b):
                    return False
            elif len(ours) != len(theirs) or not self._has_same_data(a, b):
                return False
            else:
                pending += zip(ours, theirs)
        return True

    def _has_same_data(self, a: Any, b: Any) -> bool:
        """Compares what `_parts` leaves out, which is a tensor's data. If the tensor's value cannot
        be had, as when it is quantized, its layout and its storage's bytes stand in for that."""
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return isinstance(a, Tensor) == isinstance(b, Tensor)
        if (a.dtype, a.shape, obstacle(a)) != (b.dtype, b.shape, obstacle(b)):
            return False
        if not obstacle(a):
            return self.distance(a, b) == 0
        if not all(t.storage.span or t.storage.inline for t in (a, b)):
            return all(t.storage.device == "meta" or not t.storage.size for t in (a, b))
        ours, theirs = ((t.stride, t.offset, t.flags, t.storage.size) for t in (a, b))
        return ours == theirs and self.distance(whole(a.storage), whole(b.storage)) == 0


def are_equal(a: Any, b: Any) -> bool:
    """For plain values and lists of them. NaN equals NaN."""
    if type(a) is list and type(b) is list:
        return len(a) == len(b) and all(map(are_equal, a, b))
    return type(a) is type(b) and (a == b or (a != a and b != b))


def _parts(symbol: Any) -> list[Any] | None:
    """All that a symbol is built from, in order, or None for a value that has no parts."""
    for kind in ("set", "frozenset"):
        if (members := set_members(symbol, kind)) is not None:
            # A set is pickled in the order of its hashes, and those of text vary between processes.
            return [kind, *sorted(members, key=lambda m: str(atom(m, _SORT_BYTES))[:_SORT_BYTES])]
    if isinstance(symbol, (list, tuple)):
        return [isinstance(symbol, tuple), *symbol]
    if not isinstance(symbol, Node) or atom(symbol, STEP_BYTES) is not UNKNOWN:
        return None
    usual = [maker_of(symbol), symbol.arguments, symbol.items, symbol.pairs, symbol.states]
    return array_parts(symbol) or usual


def _are_same_atoms(a: Any, b: Any) -> bool:
    if all(isinstance(each, (Blob, Latin)) for each in (a, b)):
        chunks = (regrouped(Inline(each, 0, None).chunks(), _COPIED_BYTES) for each in (a, b))
        pairs = itertools.zip_longest(*chunks, fillvalue=memoryview(b""))
        return all(bytearray(ours) == theirs for ours, theirs in pairs)
    ours, theirs = atom(a, STEP_BYTES), atom(b, STEP_BYTES)
    return are_equal(a, b) if UNKNOWN in (ours, theirs) else are_equal(ours, theirs)


def _in_step(
    first: Iterable[Chunk], second: Iterator[Chunk], first_width: int, second_width: int
) -> Iterator[tuple[Chunk, Chunk]]:
    """Runs of equally many elements. Both are read to the end, where a checksum may fail."""
    theirs: Chunk = b""
    for ours in first:
        while ours:
            theirs = theirs or next(second)
            count = min(len(ours) // first_width, len(theirs) // second_width)
            yield ours[: count * first_width], theirs[: count * second_width]
            ours, theirs = ours[count * first_width :], theirs[count * second_width :]
    next(second, None)


def _has_same_bits(a: Chunk, b: Chunk) -> bool:
    """Python compares memoryviews one byte at a time, but a bytearray with memcmp. The copies are
    small enough to stay in the cache."""
    steps = (slice(at, at + _COPIED_BYTES) for at in range(0, len(a), _COPIED_BYTES))
    return all(bytearray(a[step]) == b[step] for step in steps)  # type: ignore[comparison-overlap]


def _gap(x: torch.Tensor, y: torch.Tensor) -> float:
    """The largest absolute difference between two flat tensors of any numeric dtypes."""
    is_complex = x.is_complex() or y.is_complex()
    wide_x, wide_y = (
        torch.view_as_real(each.to(torch.complex128)) if is_complex else each.double()
        for each in (x, y)
    )
    gaps = wide_x - wide_y
    if gaps.max().isnan():
        are_same = (wide_x == wide_y) | (wide_x.isnan() & wide_y.isnan())
        gaps.nan_to_num_(math.inf, math.inf, -math.inf).masked_fill_(are_same, 0)
    real_gaps = gaps[:, 0] if is_complex else gaps
    for sign, values in ((1, x), (-1, y)):
        if values.dtype in (torch.int64, torch.uint64):
            real_gaps.add_(_lost_by_rounding(values), alpha=sign)
    return (torch.hypot(*gaps.unbind(1)) if is_complex else gaps.abs_()).max().item()


def _lost_by_rounding(integers: torch.Tensor) -> torch.Tensor:
    """Exactly `integers - integers.double()`, which beyond 2**53 need not be zero."""
    bits = integers.view(torch.int64)
    high, low = (bits & ~_LOW_BITS).view(integers.dtype), bits & _LOW_BITS
    return high.double().sub_(integers.double()).add_(low)
