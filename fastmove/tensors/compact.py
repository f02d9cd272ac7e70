"""Cutting storages down to the bytes that their tensors reach. Arithmetic only.

The views of a storage are split into groups that share no byte, and each group's bounding box
becomes a storage of its own. A box is packed one to one, so views overlap in it just as they did.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from ..transfer.boxes import Box
from .table import Table
from .views import View


class _Pattern(NamedTuple):
    """The bytes that a view reaches, or those within one row of its box."""

    number: int  # of the view
    start: int
    width: int  # of an element
    axes: list[tuple[int, int]]  # the count and the step in bytes, of those that move it

    @staticmethod
    def of(number: int, view: View) -> _Pattern:
        width = view.dtype.itemsize
        axes = [(n, step * width) for n, step in zip(view.size, view.stride) if n > 1 and step]
        return _Pattern(number, view.offset * width, width, axes)

    def span(self, unit: int) -> tuple[int, int]:
        """Rounded outwards, so that a wider dtype in the same group stays aligned."""
        end = self.start + self.width + sum((n - 1) * step for n, step in self.axes)
        return self.start - self.start % unit, end + -end % unit

    def is_dense(self) -> bool:
        reached = self.width
        for step, n in sorted((step, n) for n, step in self.axes):
            if step > reached:
                return False
            reached += (n - 1) * step
        return True


_Group = list[_Pattern]


def compacted(table: Table, whole: Container[int]) -> tuple[Table, list[Box]]:
    """A table with the same tensors, and the box that each of its storages stands for.

    A storage's first box keeps its number. Those numbered in `whole` stay as they are.
    """
    uses: dict[int, dict[int, None]] = collections.defaultdict(dict)
    for storage, view in zip(table.tensor_storages, table.tensor_views):
        if storage not in whole and table.locations[storage] != "meta":
            uses[storage][view] = None
    boxes = [Box(storage, 0, size) for storage, size in enumerate(table.sizes)]
    moved: dict[tuple[int, int], tuple[int, View]] = {}
    dense = [not view.offset and view.has_usual_strides() and view.reach() for view in table.views]
    for storage, numbers in uses.items():
        if len(numbers) == 1 and 0 < dense[min(numbers)] == table.sizes[storage]:
            continue  # its one view takes up all of it
        parts = _parts(boxes[storage], {number: table.views[number] for number in numbers})
        for index, (box, group) in enumerate(parts):
            if index:
                boxes.append(box)
            else:
                boxes[storage] = box
            for number, *_ in group:
                view_in_box = _within(box, table.views[number])
                moved[storage, number] = len(boxes) - 1 if index else storage, view_in_box

    result = Table([box.size for box in boxes], [table.locations[box.storage] for box in boxes])
    views: dict[View, int] = {}
    for old in zip(table.tensor_storages, table.tensor_views):
        storage, new = moved.get(old) or (old[0], table.views[old[1]])
        result.tensor_storages.append(storage)
        result.tensor_views.append(views.setdefault(new, len(views)))
    result.views = list(views)
    return result, boxes


def compacted_size(size: int, views: Iterable[View]) -> int:
    """The bytes that `compacted` keeps of a storage with these views."""
    parts = _parts(Box(0, 0, size), dict(enumerate(views)))
    return sum(max(box.size, 0) for box, _ in parts)  # a view of 4-bit integers may seem to overrun


def box_of(storage: int, view: View) -> Box:
    """The box that packs to a view's elements in row-major order. A contiguous one has no axes."""
    if 0 in view.size:
        return Box(storage, 0, 0)
    run = width = view.dtype.itemsize
    axes = [(n, step * width) for n, step in zip(view.size, view.stride) if n > 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return Box(storage, view.offset * width, run, tuple(axes))


def _parts(whole: Box, views: dict[int, View]) -> Iterator[tuple[Box, _Group]]:
    patterns, empty = _Group(), _Group()
    for number, view in views.items():
        (empty if 0 in view.size else patterns).append(_Pattern.of(number, view))
    for group in _clusters(patterns, touching=True):
        plain = _range(group, whole)
        parts = [] if all(map(_Pattern.is_dense, group)) else list(_boxes(group, whole))
        is_smaller = parts and sum(box.size for box, _ in parts) < plain.size
        yield from parts if is_smaller else [(plain, group)]
    if empty:
        yield Box(whole.storage, 0, 0), empty


def _clusters(patterns: _Group, touching: bool = False) -> list[_Group]:
    """Groups whose ranges of bytes do not overlap, nor touch if `touching`."""
    groups: list[_Group] = []
    reached = -1
    for pattern in sorted(patterns, key=lambda pattern: pattern.start):
        start, end = pattern.span(1)
        if start >= reached + touching:
            groups.append([])
        groups[-1].append(pattern)
        reached = max(reached, end)
    return groups


def _bounds(group: _Group, unit: int) -> tuple[int, int]:
    starts, ends = zip(*(pattern.span(unit) for pattern in group))
    return min(starts), max(ends)


def _range(group: _Group, whole: Box) -> Box:
    start, end = _bounds(group, max(pattern.width for pattern in group))
    return Box(whole.storage, start, min(end, whole.size) - start)


def _boxes(patterns: _Group, whole: Box) -> Iterator[tuple[Box, _Group]]:
    """Folds a group's range into rows, then what is left of each view within a row likewise, and
    so on. Views that come apart on the way, as two columns do, start again as separate groups."""
    by_number, pending = {pattern.number: pattern for pattern in patterns}, [patterns]
    while pending:
        rest = group = pending.pop()
        unit, origin, axes = max(pattern.width for pattern in group), 0, []
        while len(apart := _clusters(rest)) == 1 and (fold := _fold(rest, unit)):
            (start, end), (period, phase) = _bounds(rest, unit), fold
            start -= (start - phase) % period
            origin += start
            axes.append((-((start - end) // period), period))
            rest = [_in_row(pattern, start, period) for pattern in rest]
        if len(apart) > 1:
            pending += ([by_number[pattern.number] for pattern in part] for part in apart)
            continue
        start, end = _bounds(rest, unit)
        box = _simplified(Box(whole.storage, origin + start, end - start), axes)
        is_inside = box and box.start >= 0 and box.end <= whole.size
        yield box if box and is_inside else _range(group, whole), group


def _in_row(pattern: _Pattern, origin: int, period: int) -> _Pattern:
    axes = [(n, step) for n, step in pattern.axes if step % period]
    return _Pattern(pattern.number, (pattern.start - origin) % period, pattern.width, axes)


def _fold(group: _Group, unit: int) -> tuple[int, int] | None:
    """A length for the rows, and a place to start one, such that each axis of each view either
    moves by whole rows or stays within one."""
    steps = {step for pattern in group for _, step in pattern.axes if step % unit == 0}
    for period in dict.fromkeys(itertools.accumulate(sorted(steps, reverse=True), math.gcd)):
        spans = sorted(_in_row(pattern, 0, period).span(unit) for pattern in group)
        reached = max(end for _, end in spans) - period  # what wraps around from the row before
        for start, end in spans:
            if start >= reached:
                return period, start
            reached = max(reached, end)
    return None


def _simplified(box: Box, axes: list[tuple[int, int]]) -> Box | None:
    """The run under these axes, as long as it can be. None if rows would overlap."""
    for count, step in reversed(axes):
        if step < box.end - box.start:
            return None
        if step == box.run and not box.axes:
            box = box._replace(run=count * step)
        else:
            box = box._replace(axes=((count, step), *box.axes))
    return box


def _within(box: Box, view: View) -> View:
    """The view that reaches the same elements once the box has been packed."""
    width = view.dtype.itemsize
    if not box.axes:
        offset = view.offset - box.start // width if box.run else 0
        return View(view.dtype, view.size, view.stride, offset, view.flags)

    def place(element: int) -> int:
        row, rest = 0, element * width - box.start
        for count, step in box.axes:
            row, rest = row * count + rest // step, rest % step
        return (row * box.run + rest) // width

    offset = place(view.offset)
    axes = zip(view.size, view.stride)
    stride = tuple(place(view.offset + step) - offset if n > 1 else step for n, step in axes)
    return View(view.dtype, view.size, stride, offset, view.flags)
