"""Reading into an object that is built already, and has a *hole* for each tensor that it lacks."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from ..reading.contents import Contents
from ..tensors.table import Allocation, Table
from ..tensors.views import View
from ..transfer.spans import Spans


class Hole(NamedTuple):
    standin: Any  # a tensor or a typed storage, which stays the same object and gets the data
    number: int  # of its span
    location: str
    view: View | None  # None for a storage


def contents_for(root: Any, spans: Spans, holes: Iterable[Hole], kept: Container[int]) -> Contents:
    """Contents whose `build` puts the data into the holes, and returns `root`. `kept` has the ids
    of the stand-ins that keep their dtype."""
    table, indices, fixed = Table(), dict[int, int](), set[int]()
    views: dict[View, int] = {}
    tensors, storages = [], []
    for standin, number, location, view in holes:
        if (index := indices.setdefault(number, len(indices))) == len(table.sizes):
            table.sizes.append(spans.sizes[number])
            table.locations.append(location)
        if view is None or id(standin) in kept:
            fixed.add(index)
        if view is None:
            storages.append((standin, index))
        else:
            tensors.append(standin)
            table.tensor_storages.append(index)
            table.tensor_views.append(views.setdefault(view, len(views)))
    table.views += views

    def build(allocation: Allocation, _: object) -> Any:
        for typed, index in storages:
            typed._untyped_storage = allocation.storage(index)
        for standin, tensor in zip(tensors, allocation.tensors()):
            torch.utils.swap_tensors(standin, tensor)
        return root

    return Contents(build, (), table, spans, list(indices), fixed=fixed)
