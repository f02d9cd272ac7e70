"""The steps of every load: allocate, read and build, from a reader's contents.

`select`, `dtype`, `mmap` and the placeholders of `load_into` are applied here, for all formats.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import warn
from ..pickling.explain import path_to
from ..tensors.table import Allocation, Table
from ..transfer.engine import CPU
from ..transfer.spans import Spans
from . import dtypes
from .casts import ConvertingRead, overflow_message, read_converting
from .contents import Contents, LoadOptions, OldDtypes
from .deferred import Stored
from .selection import indexed

_NOTHING = contextlib.nullcontext()


class Load(NamedTuple):
    contents: Contents
    options: LoadOptions
    name: str  # the file's


def load(contents: Contents, options: LoadOptions, name: str) -> Any:
    """The saved object, or the part of it that `select` leads to."""
    return load_all([Load(contents, options, name)], options)[0]


def load_all(loads: Sequence[Load], shared: LoadOptions) -> list[Any]:
    """Does several loads at once, as for a folder's shards, so that their data is read in one pass.
    All have the `shared` placement, progress and `checksum`."""
    with noting_storages(shared) if shared.dtype else _NOTHING as allocated:
        results, overflows = _read_and_build(loads, shared)
    return [_finish(*each, allocated) for each in zip(loads, results, overflows)]


def load_parts(root: Any, parts: Sequence[Contents], options: LoadOptions) -> None:
    """Fills the holes of an object that is built already, and then applies `dtype` to all of it."""
    _, overflows = _read_and_build([Load(part, options, "") for part in parts], options)
    whole = Load(Contents(lambda *_: root, ()), options, "")
    _finish(whole, root, [each for own in overflows for each in own], options.placement.allocated)


def _read_and_build(
    loads: Sequence[Load], shared: LoadOptions
) -> tuple[list[Any], list[list[object]]]:
    """Returns the objects, and what has overflowed in each. The allocations end with this call, so
    that a storage is freed as soon as `_finish` has converted it."""
    with shared.placement:
        rooms = [_allocate(contents, options) for contents, options, _ in loads]
        overflows = _read(rooms, shared)
    return [room.contents.build(room.allocation, room.old_dtypes) for room in rooms], overflows


def _finish(load: Load, result: Any, overflowed: list[object], allocated: set[int] | None) -> Any:
    """Applies to the built object what is left of `select` and `dtype`."""
    contents, options, name = load
    depth = len(options.select)
    result = indexed(result, options, range(depth - len(contents.unfollowed), depth), name)
    if options.dtype:
        # The read has converted what the table could vouch for. This converts the rest.
        ours = None if contents.is_all_new or options.weights_only else allocated
        overflowed += dtypes.convert_in_place(result, options.dtype, ours)
        if overflowed:
            paths = (path_to(result, part) or "a tensor" for part in overflowed)
            warn(overflow_message(paths, len(overflowed), options.dtype))
    return result


def read_late(
    table: Table, spans: Spans, numbers: Sequence[int], options: LoadOptions
) -> Allocation:
    """Allocates and reads storages that the scan missed, and that turn up while the graph runs."""
    options = dataclasses.replace(options, dtype=None, deferred=None)
    room = _allocate(Contents(lambda *_: None, (), table, spans, numbers), options)
    _read([room], options)
    return room.allocation


@contextlib.contextmanager
def noting_storages(options: LoadOptions) -> Iterator[set[int]]:
    """Collects the keys of the storages that the load allocates, which alone it may convert."""
    options.placement.allocated = allocated = set[int]()
    try:
        yield allocated
    finally:
        options.placement.allocated = None


def _table_for(contents: Contents, options: LoadOptions) -> tuple[Table, OldDtypes]:
    """What is to be allocated: in the new dtype, or for `load_into` only what cannot wait."""
    table, old_dtypes = contents.table, dict[int, torch.dtype]()
    if options.dtype:
        table, old_dtypes = dtypes.retyped(table, options.dtype, contents.fixed)
    elif options.deferred is not None and not contents.unfollowed:
        table = table.with_only(contents.fixed)
    return table if contents.takes_tensors else Table(table.sizes, table.locations), old_dtypes


class _Room(NamedTuple):
    """The memory that a load is about to fill."""

    contents: Contents
    allocation: Allocation
    old_dtypes: OldDtypes
    dtype: torch.dtype | None


def _allocate(contents: Contents, options: LoadOptions) -> _Room:
    """Allocates the storages or maps them, and notes in `deferred` those that stay in the file."""
    table, old_dtypes = _table_for(contents, options)
    placement, spans, numbers = options.placement, contents.spans, contents.numbers
    mapped = {}
    if options.mmap and spans:
        devices = {name: placement.route(name).device for name in set(table.locations)}
        on_host = [i for i, name in enumerate(table.locations) if devices[name] == CPU]
        on_host = [i for i in on_host if i not in old_dtypes]
        storages = spans.mapped([numbers[i] for i in on_host])
        mapped = {i: storage for i, storage in zip(on_host, storages) if storage is not None}
    allocation = Allocation(table, placement, mapped)
    if options.deferred is not None and spans:
        for i, (now, saved) in enumerate(zip(table.locations, contents.table.locations)):
            if now != saved:  # it is on the meta device, and its bytes stay in the file
                options.deferred[allocation.storage(i)] = Stored(spans, numbers[i], saved)
    return _Room(contents, allocation, old_dtypes, options.dtype)


def _read(rooms: list[_Room], options: LoadOptions) -> list[list[object]]:
    """Fills the storages. Returns those in which a conversion made a finite value infinite."""
    reads = {}
    for index, (contents, allocation, old_dtypes, dtype) in enumerate(rooms):
        if contents.read:
            contents.read(allocation.destinations)
        elif contents.spans:
            reads[index] = ConvertingRead(contents.spans, contents.numbers, allocation.destinations)
            if dtype:
                for i, old in old_dtypes.items():
                    reads[index].convert(i, old, dtype)
    # A mapped load checks no data, unless a conversion has to read it anyway.
    checksum = options.checksum and bool(options.dtype or not options.mmap)
    found = dict(zip(reads, read_converting(list(reads.values()), checksum, options.progress)))
    overflows: list[list[object]] = []
    for index, (contents, allocation, _, _) in enumerate(rooms):
        allocation.finish()
        if options.placement.allocated is not None and not options.weights_only:
            for i in range(len(contents.table.sizes)):
                options.placement.note(allocation.storage(i))
        numbers = enumerate(contents.numbers if found.get(index) else ())
        overflows.append([allocation.storage(i) for i, number in numbers if number in found[index]])
    return overflows
