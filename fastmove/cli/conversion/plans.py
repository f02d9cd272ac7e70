"""Laying a tree out in either format. A plan knows its blocks before any data is read."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterable
from typing import Any

import torch

from ...formats import safetensors_writer
from ...formats.torchzip.splitters import CLASSES, identifier, rebuilding
from ...formats.torchzip.writer import Archive
from ...pickling.graph import Graph
from ...tensors.compact import box_of, compacted
from ...tensors.containers import all_items, instances_in
from ...tensors.table import Table
from ...tensors.views import CONJUGATE, NEGATIVE, View
from ...transfer.engine import Pieces
from ...transfer.media import Sink
from ..listing.key_paths import label
from ..listing.lister import Storage
from .blocks import Block, StorageReader
from .tree import GONE, MAX_DEPTH, ConversionError, Leaf, Omissions
from .wrappers import plain_names

_NUMBERS = {int, float, bool}
_ALIGNMENT = 64


class SafetensorsPlan:
    """Each tensor by itself, under its dotted path."""

    def __init__(
        self, tree: Any, metadata: dict[str, str], omissions: Omissions, unwraps: bool
    ) -> None:
        self._omissions = omissions
        self._named: dict[str, Leaf] = {}
        self._keys: dict[str, list[str]] = {}  # of each container's tensors, by its path and a dot
        self._collect(tree, "tensor" if isinstance(tree, Leaf) else "", 0)
        plain, self.warnings = plain_names(self._keys) if unwraps else ({}, [])
        self._named = {plain.get(name, name): leaf for name, leaf in self._named.items()}
        # The tensors of one storage come in a row, so that a compressed one is unpacked once.
        by_storage: dict[Storage, dict[str, View]] = {}
        for name, leaf in self._named.items():
            by_storage.setdefault(leaf.storage, {})[name] = leaf.view._replace(dtype=leaf.dtype)
        views = {name: view for group in by_storage.values() for name, view in group.items()}
        try:
            self._header, names = safetensors_writer.lay_out(views, metadata)
        except ValueError as error:
            raise ConversionError(f"{error}. Write a .pt.") from None
        self.leaves = [self._named[name] for name in names]
        self.blocks = []
        for name, leaf in zip(names, self.leaves):
            box, signs = box_of(0, leaf.view), leaf.view.flags & (CONJUGATE | NEGATIVE)
            self.blocks.append(Block(leaf.storage, box, leaf.view.dtype, leaf.dtype, [name], signs))
        self.is_empty = not names

    def _collect(self, value: Any, name: str, depth: int) -> bool:
        """Adds the tensors below a value, and returns whether it met any. A container with none is
        left out under its own name, instead of under one for each of its items."""
        omissions = self._omissions
        omissions.spend(name)
        if isinstance(value, Leaf):
            self._add(value, name)
            return True
        if depth > MAX_DEPTH:
            raise ConversionError(f"it is nested over {MAX_DEPTH} deep. Pick a part with --select.")
        before, met = len(omissions.left_out), False
        if isinstance(value, (list, tuple)) and value and _NUMBERS.issuperset(map(type, value)):
            omissions.spend(entries=len(value) // 16)
        elif isinstance(value, (dict, list, tuple)):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            start = f"{name}." if depth else ""
            for position, (key, child) in enumerate(pairs):
                step = label(key, position)
                met |= self._collect(child, start + step, depth + 1)
                if isinstance(child, Leaf):
                    self._keys.setdefault(start, []).append(step)
            if met or not (value and depth):
                return met
        del omissions.left_out[before:]
        if value is not GONE:
            omissions.leave(name, "not a tensor")
        return False

    def _add(self, leaf: Leaf, name: str) -> None:
        if not safetensors_writer.can_hold(leaf.view._replace(dtype=leaf.dtype)):
            self._omissions.leave(name, f"a tensor of {leaf.dtype}, which safetensors lacks")
        elif name in self._named:
            raise ConversionError(
                f"two entries would both be named {name!r}. Pick one with --select, or write a .pt."
            )
        else:
            self._named[name] = leaf

    def write(self, sink: Sink) -> None:
        sink.write(self._header)
        reader = StorageReader()
        for block in self.blocks:
            for chunk in block.chunks(reader):
                sink.write(chunk)


class ZipPlan:
    """torch's zip, which keeps ties and views, and names only what `weights_only=True` allows."""

    def __init__(self, tree: Any, compact: bool, omissions: Omissions) -> None:
        self.leaves, self.warnings = instances_in(tree, Leaf, _contents), list[str]()
        # Plain values alone are worth writing, unless they are only what remains.
        is_bare = bool(omissions.left_out) or tree in (GONE, None, {}, [], ())
        self.is_empty = is_bare and not self.leaves
        self._tree, self._places = tree, _places(list(dict.fromkeys(self.leaves)), compact)
        self.blocks = list(dict.fromkeys(block for block, _ in self._places.values()))

    def write(self, sink: Sink) -> None:
        graph = Graph()
        try:
            _TreePickler(graph, self._places, self.blocks).dump(self._tree)
        except RecursionError:
            raise ConversionError("it is nested too deeply. Pick a part with --select.") from None
        storages, reader = Pieces(sizes=[block.size for block in self.blocks]), StorageReader()
        archive = Archive(graph, storages, _ALIGNMENT, byteorder=True, in_order=False)
        archive.write(sink, True, None, (block.chunks(reader) for block in self.blocks))


def _contents(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Opens a container of the tree, with a state dict's versions."""
    if not hasattr(value, "_metadata"):
        return all_items(value)
    return [*value.items(), ("_metadata", value._metadata)]


def _places(leaves: list[Leaf], compact: bool) -> dict[Leaf, tuple[Block, View]]:
    """Each leaf as a view of a block, such that leaves that share memory still do.

    Leaves can go on sharing only bytes that change in the same way. So a storage has a row in the
    table for each such way, and if there are several, each keeps only what its own leaves reach.
    """
    rows: dict[tuple[Storage, object], int] = {}
    table = Table(views=[leaf.view for leaf in leaves], tensor_views=list(range(len(leaves))))
    for leaf in leaves:
        changes = leaf.dtype != leaf.view.dtype or leaf.storage.is_swapped
        way = (leaf.view.dtype, leaf.dtype) if changes else None
        table.tensor_storages.append(rows.setdefault((leaf.storage, way), len(rows)))
    storages = [storage for storage, _ in rows]
    table.sizes, table.locations = [storage.size for storage in storages], ["cpu"] * len(rows)
    ways = collections.Counter(storages)
    whole = {row for row, storage in enumerate(storages) if ways[storage] == 1 and not compact}
    table, boxes = compacted(table, whole)

    tenants: dict[int, dict[Leaf, View]] = {}
    for leaf, number, view in zip(leaves, table.tensor_storages, table.tensor_views):
        tenants.setdefault(number, {})[leaf] = table.views[view]._replace(dtype=leaf.dtype)
    places = {}
    # The blocks of one storage come in a row, so that a compressed one is unpacked only once.
    for number in sorted(tenants, key=lambda number: boxes[number].storage):
        views = tenants[number]
        dtypes = {(leaf.view.dtype, leaf.dtype) for leaf in views}
        source, target = dtypes.pop() if len(dtypes) == 1 else (torch.uint8, torch.uint8)
        box = boxes[number]
        box = box._replace(run=box.run - box.run % source.itemsize)  # a storage may end mid-element
        block = Block(storages[box.storage], box, source, target, [leaf.name for leaf in views])
        places.update({leaf: (block, view) for leaf, view in views.items()})
    return places


class _TreePickler(pickle.Pickler):
    def __init__(
        self, graph: Graph, places: dict[Leaf, tuple[Block, View]], blocks: list[Block]
    ) -> None:
        super().__init__(graph, 2)
        self._places = places
        self._keys = {block: str(key) for key, block in enumerate(blocks)}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Block:
            return None
        return identifier(self._keys[value], value.target, "cpu", value.size)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Leaf:
            return NotImplemented
        block, view = self._places[value]
        is_typed = view.dtype == block.target and view.dtype in CLASSES
        place = block, view.offset, view.size, view.stride
        return rebuilding(place, None if is_typed else view.dtype, view.flags)
