"""The steps of every load: allocate, read and build, from a reader's contents.

`select`, `dtype`, `mmap` and the placeholders of `load_into` are applied here, for all formats.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..errors import warn
from ..pickling.explain import path_to
from ..tensors.table import Allocation, Table
from ..transfer.engine import CPU
from ..transfer.spans import Spans, counting_from
from . import dtypes
from .casts import Cast, overflow_message, read_casts
from .contents import Contents, LoadOptions, OldDtypes
from .deferred import Stored
from .selection import indexed

_NOTHING = contextlib.nullcontext()


def load(contents: Contents, options: LoadOptions, name: str) -> Any:
    """The saved object, or the part of it that `select` leads to. `name` is the file's."""
    with _noting_storages(options) if options.dtype else _NOTHING as allocated:
        table, old_dtypes = _table_for(contents, options)
        with options.placement:
            allocation = _allocate(table, contents, old_dtypes, options)
            overflowed = _read(contents, allocation, old_dtypes, options)
        result = contents.build(allocation, old_dtypes)
    del allocation  # so that a storage which is converted below is freed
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


def fetched(table: Table, spans: Spans, numbers: Sequence[int], options: LoadOptions) -> Allocation:
    """Allocates and reads storages that the scan missed, and that turn up while the graph runs."""
    contents = Contents(lambda *_: None, (), table, spans, numbers)
    allocation = _allocate(table, contents, {}, options)
    _read(contents, allocation, {}, options)
    return allocation


@contextlib.contextmanager
def _noting_storages(options: LoadOptions) -> Iterator[set[int]]:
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


def _allocate(
    table: Table, contents: Contents, old_dtypes: OldDtypes, options: LoadOptions
) -> Allocation:
    """`table` is from `_table_for`. What that has sent to the meta device is noted as deferred."""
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
    return allocation


def _read(
    contents: Contents, allocation: Allocation, old_dtypes: OldDtypes, options: LoadOptions
) -> list[object]:
    """Fills the storages. Returns those in which a conversion made a finite value infinite."""
    pieces, spans, numbers = allocation.destinations, contents.spans, contents.numbers
    casts: dict[int, Cast] = {}
    if old_dtypes and options.dtype:
        pieces.sizes = list(pieces.sizes)
        for i, old in old_dtypes.items():
            if end := pieces.sizes[i] // options.dtype.itemsize * old.itemsize:
                where = pieces.addresses[i], pieces.devices[i]
                casts[i] = Cast(numbers[i], 0, end, old, options.dtype, *where)
            pieces.sizes[i] = 0  # so that the plain read passes over it
    overflowed = set()
    if contents.read:
        contents.read(pieces)
    elif spans:
        spans.read(numbers, pieces, options.checksum and not options.mmap, options.progress)
        if casts:
            progress = counting_from(options.progress, sum(pieces.sizes))
            overflowed = read_casts(spans, casts.values(), options.checksum, progress)
    allocation.finish()
    if options.placement.allocated is not None:
        for i in range(len(pieces.sizes)):
            options.placement.note(allocation.storage(i))
    return [allocation.storage(i) for i, cast in casts.items() if cast.number in overflowed]
