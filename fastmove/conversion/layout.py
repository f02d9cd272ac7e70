"""Choosing the storages of a zip, so that tensors that share memory still do."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..formats.listing.reach import Cluster, clusters, unexpanded
from ..formats.listing.tensors import Storage
from ..tensors.views import View
from .blocks import Block, converted
from .tree import Leaf

_Places = Iterator[tuple[View, Block, View]]  # a view of the input, and what it becomes


def lay_out(
    leaves: list[Leaf], dtype: torch.dtype | None, compact: bool
) -> dict[Leaf, tuple[Block, View]]:
    """Each leaf as a view of a block. Those of one storage come in a row."""
    groups: dict[Storage, dict[torch.dtype | None, list[Leaf]]] = {}
    for leaf in leaves:
        # Views of several dtypes can go on sharing only bytes that are copied as they are.
        own = leaf.view.dtype
        changes = converted(own, dtype) != own or leaf.storage.is_swapped
        groups.setdefault(leaf.storage, {}).setdefault(own if changes else None, []).append(leaf)
    result = {}
    for storage, kinds in groups.items():
        for group in kinds.values():
            views = [leaf.view._replace(flags=0) for leaf in group]
            if compact:
                found = _compacted(storage, views, dtype)
            else:
                found = _shifted(storage, Cluster(0, storage.size, views), dtype)
            places = {old: (block, new) for old, block, new in found}
            for leaf, view in zip(group, views):
                block, new = places[view]
                result[leaf] = block, new._replace(flags=leaf.view.flags)
    return result


def _compacted(storage: Storage, views: list[View], dtype: torch.dtype | None) -> _Places:
    for view in views:
        if not view.reach():
            yield _gathered(storage, view, dtype)
    for cluster in clusters(views):
        if cluster.wanted_bytes() < cluster.stop - cluster.start and not _overlaps(cluster):
            yield from (_gathered(storage, view, dtype) for view in cluster.views)
        else:
            yield from _shifted(storage, cluster, dtype)


def _shifted(storage: Storage, cluster: Cluster, dtype: torch.dtype | None) -> _Places:
    """One block for the cluster's whole run, in which the views keep their strides."""
    dtypes = {view.dtype for view in cluster.views}
    start = cluster.start - cluster.start % max(each.itemsize for each in dtypes)
    own = dtypes.pop() if len(dtypes) == 1 else torch.uint8
    run = View(own, ((cluster.stop - start) // own.itemsize,), (1,), start // own.itemsize, 0)
    block = Block(storage, run, converted(own, dtype))
    for view in cluster.views:
        offset = view.offset - start // view.dtype.itemsize
        yield view, block, view._replace(dtype=converted(view.dtype, dtype), offset=offset)


def _gathered(storage: Storage, view: View, dtype: torch.dtype | None) -> tuple[View, Block, View]:
    """A block of the view's own elements. An expanded view stays so."""
    block = Block(storage, unexpanded(view), converted(view.dtype, dtype))
    dense = View.contiguous(block.dtype, block.view.size).stride
    stride = tuple(step if old else 0 for step, old in zip(dense, view.stride))
    return view, block, View(block.dtype, view.size, stride, 0, 0)


def _overlaps(cluster: Cluster) -> bool:
    """Whether any byte is reached twice, which is found by marking them."""
    unit = min(view.dtype.itemsize for view in cluster.views)
    marks = torch.zeros((cluster.stop - cluster.start) // unit, dtype=torch.bool, device="cpu")
    for view in map(unexpanded, cluster.views):
        width = view.dtype.itemsize // unit
        stride = [step * width * (n > 1) for n, step in zip(view.size, view.stride)]
        start = view.offset * width - cluster.start // unit
        marks.as_strided((*view.size, width), (*stride, 1), start).fill_(True)
    return int(marks.count_nonzero()) * unit < cluster.wanted_bytes()
