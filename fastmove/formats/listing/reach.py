"""Which bytes of a storage its views reach."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...tensors.views import View


@dataclass
class Cluster:
    """Views that overlap or interleave, and the run of bytes from their first to their last."""

    start: int
    stop: int
    views: list[View]

    def wanted_bytes(self) -> int:
        """What the views would need if each had its own copy."""
        return sum(math.prod(unexpanded(view).size) * view.dtype.itemsize for view in self.views)


def unexpanded(view: View) -> View:
    return view._replace(size=tuple(n if step else min(n, 1) for n, step in zip(*view[1:3])))


def clusters(views: Iterable[View]) -> list[Cluster]:
    """Those of one storage's views, in order. Flags are dropped, and empty views are in none."""
    # Sorted and not hashed, because a file could choose numbers that collide.
    ordered = sorted((view._replace(flags=0) for view in views if view.reach()), key=_order)
    found: list[Cluster] = []
    for view, _ in itertools.groupby(ordered):
        start = view.offset * view.dtype.itemsize
        if not found or start >= found[-1].stop:
            found.append(Cluster(start, start, []))
        found[-1].stop = max(found[-1].stop, view.reach())
        found[-1].views.append(view)
    return found


def _order(view: View) -> tuple[Any, ...]:
    return view.offset * view.dtype.itemsize, view.size, view.stride, str(view.dtype)


def unreached_bytes(size: int, views: Iterable[View]) -> int:
    """Never too many, but too few where views both overlap and skip elements."""
    reached = sum(min(each.stop - each.start, each.wanted_bytes()) for each in clusters(views))
    return max(size - reached, 0)
