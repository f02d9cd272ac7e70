"""torch's formats from before the zip. fastmove reads the later, and leaves the tar to torch."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
from collections.abc import Callable
from typing import Any

from .._wire.tensors import typed_storage
from ..errors import CorruptDataError, cut_short, damaged, text_ids
from ..reading.contents import Contents, LoadOptions
from ..tensors.table import Table
from ..transfer.media import Source
from ..transfer.spans import Spans, read_at
from ..unpickling.opcodes.decoding import check_depth
from ..unpickling.opcodes.scan import Scan, StorageId, scan
from ..unpickling.opcodes.symbols import Machine, made_by
from ..unpickling.trust import PROTOCOL, TRUST, is_restrictable
from . import through_torch
from .keyed import KeyedReader
from .reader import Reader

_COUNT_BYTES = 8
_MAGIC = 0x1950A86A20F9469CFC6C
# The magic number is in binary from protocol 2 on, in a frame from 4 on, and in digits before.
_OPENING = re.compile(
    rb"\x80.(.{9})?\x8a\x0a%b|L%dL?\n\." % (re.escape(_MAGIC.to_bytes(10, "little")), _MAGIC),
    re.DOTALL,
)


def is_legacy(head: bytes) -> bool:
    return bool(_OPENING.match(head))


class LegacyReader(KeyedReader):
    """A legacy file has five pickles: a magic number, a version, facts about the system, the graph,
    and the keys of the storages. Then comes each storage, after the count of its elements."""

    format = "torch legacy"
    end: int | None = None  # of the object, once it is located

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._pickles, self._found = _five_pickles(source)
        self.graph = self._pickles[3]
        self._order = _keys_in(self._pickles[4])
        self._numbers = {key: number for number, key in enumerate(self._order)}
        table = self._found.table
        if not self._numbers.keys() >= set(self._found.keys):  # torch would leave it unfilled
            raise damaged(self.name, "it has no data for one of its storages")
        stored = (0 if at == "meta" else size for size, at in zip(table.sizes, table.locations))
        self._stored = dict(zip(self._found.keys, stored))
        self._start = sum(map(len, self._pickles))
        needed = sum(self._stored.values()) + _COUNT_BYTES * len(self._stored)
        if needed > (remaining := source.measure() - self._start):
            raise cut_short(self.name, "its data", needed, remaining)
        if (overrun := table.first_overrun()) is not None:
            key = self._found.keys[overrun]
            raise damaged(self.name, f"a tensor reaches past the end of storage {key}")

    def scanned(self) -> Scan:
        return self._found

    def contents(self, options: LoadOptions) -> Contents:
        if options.weights_only and not is_restrictable(self._pickles[0]):
            raise pickle.UnpicklingError(
                f"Weights only load failed for {self.name}: {PROTOCOL}\n{TRUST}"
            )
        for graph in self._pickles[:3]:
            through_torch.check_limits(graph, self.source, options)
        if through_torch.skips_data():
            through_torch.check_limits(self.graph, self.source, options)
            return through_torch.placed(self.source, options, self.graph)
        # Only torch knows which versions it takes, and whether it takes the format at all under
        # `weights_only`. So it is given this file with None in place of the graph.
        hollow = b"".join(self._pickles[:3]) + pickle.dumps(None, 2) + pickle.dumps([], 2)
        through_torch.load(Source(io.BytesIO(hollow), self.name), "cpu", options)
        self.locate()
        return super().contents(options)

    def persistent_load(
        self, storage_for: Callable[[Any], Any], options: LoadOptions, identifier: Any
    ) -> Any:
        """An id may also hold a module's class, or end with a range within its storage."""
        if type(identifier) is not tuple or len(identifier) != 6:
            is_class = type(identifier) is tuple and identifier[:1] == ("module",)
            return identifier[1] if is_class else storage_for(identifier)
        typed = storage_for(identifier[:5])
        if identifier[5] is None:
            return typed
        if options.deferred:
            options.deferred.materialize([(typed, None)], options.placement, options.checksum)
        (_, offset, count), width = identifier[5], typed.dtype.itemsize
        part = typed._untyped_storage[offset * width : (offset + count) * width]
        return typed_storage(options.placement.note(part), typed.dtype)

    def finish(self) -> None:
        if self.end is not None:  # the next object of a stream starts there
            self.source.seek(self.end)

    def span_of(self, key: str) -> int | None:
        return self._numbers.get(key)

    def locate(self) -> None:
        """Sets `spans`, after checking the count that precedes each storage."""
        order, found = self._order, self._found
        if sorted(order) != sorted(found.keys):
            raise damaged(self.name, "its list of storages and its pickle disagree")
        rows = dict(zip(found.keys, zip(found.table.sizes, found.dtypes)))
        offsets, position = [], self._start
        for key in order:
            count = int.from_bytes(read_at(self.source, position, _COUNT_BYTES), "little")
            if count * rows[key][1].itemsize != rows[key][0]:
                raise damaged(self.name, f"storage {key} does not have the size in its pickle")
            offsets.append(position + _COUNT_BYTES)
            position += _COUNT_BYTES + self._stored[key]
        sizes, self.end = [rows[key][0] for key in order], position
        self.spans = Spans(self.source, offsets, sizes, lambda number: f"storage {order[number]}")


def _five_pickles(source: Source) -> tuple[list[bytes], Scan]:
    """The pickles that begin the file, and the scan of the graph among them. Nothing gives their
    length, so ever more of the file is tried."""
    wanted = 1 << 16
    while True:
        source.seek(0)
        rest = bytes(source.read(wanted))
        pickles, scans = list[bytes](), list[Scan]()
        is_binary = rest.startswith(pickle.PROTO)
        while len(pickles) < 5:
            found = scan(rest, is_legacy=True) if is_binary else _scan_text(rest, source.name)
            if not found.end:
                break
            pickles.append(rest[: found.end])
            scans.append(found)
            rest = rest[found.end :]
        if len(pickles) == 5:
            return pickles, scans[3]
        if wanted >= source.measure():
            check_depth(rest)
            raise CorruptDataError(f"{source.name} is cut short or damaged before its data starts.")
        wanted *= 8


def _keys_in(data: bytes) -> list[str]:
    """The texts in a pickled list, or none if it is anything else."""
    with contextlib.suppress(ValueError, EOFError, TypeError):
        return [key for key in Machine(io.BytesIO(data), len(data)).run() if type(key) is str]
    return []


class _StorageIds(Machine):
    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(io.BytesIO(data), len(data))
        self.found: dict[str, StorageId] = {}
        self._name = name

    def persistent(self, identifier: Any) -> Any:
        if type(identifier) is str:
            raise text_ids(self._name)
        if identifier[0] == "storage":
            saved = StorageId.parse(identifier[:5])
            if not 0 <= saved.size < 1 << 63:
                raise ValueError
            self.found.setdefault(saved.key, saved)
        return made_by(None)


def _scan_text(data: bytes, name: str) -> Scan:
    """The end and the storages of a pickle from before protocol 2, which `scan` may not follow."""
    machine = _StorageIds(data, name)
    try:
        machine.run()
    except (ValueError, EOFError):
        return Scan(0)
    ids = machine.found.values()
    table = Table([saved.size for saved in ids], [saved.location for saved in ids])
    dtypes = [saved.dtype for saved in ids]
    return Scan(machine.file.tell(), keys=list(machine.found), dtypes=dtypes, table=table)


class TarReader(Reader):
    format = "torch tar"

    def contents(self, options: LoadOptions) -> Contents:
        return through_torch.placed(self.source, options)
