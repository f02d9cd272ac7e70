"""Reading a record."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import importlib
import itertools
import pickle
import struct
from collections.abc import Sequence
from typing import Any

from ..._wire.tensors import numbered
from ...errors import cut_short, damaged
from ...reading.contents import Contents, LoadOptions
from ...tensors.table import Allocation, Table
from ...transfer import buffers
from ...transfer.engine import Pieces
from ...transfer.media import MemorySource, Source
from ...transfer.spans import Spans
from ...unpickling.cutting import cut_to_selection
from ...unpickling.foreign import Foreign, is_plainly_native
from ...unpickling.opcodes.outline import Outline
from ...unpickling.unpickler import unpickler_for
from ..reader import Reader, require_trust
from . import envelope
from .layout import BODY_START, ENVELOPE_OPENINGS, SIGNATURE, Header, Index, lay_out


def open_record(source: Source, head: bytes) -> RecordReader:
    """`head` is the source's first `OPENING_BYTES`. An envelope is read whole, into memory."""
    if head in ENVELOPE_OPENINGS:
        source = MemorySource(envelope.read(source, ENVELOPE_OPENINGS.index(head)), source.name)
    return RecordReader(source)


def unwrap(label: str, parts: Sequence[Any], options: LoadOptions) -> Any:
    """Opens the parts of an envelope that another unpickler has read."""
    return loads(envelope.joined(label, parts, "the pickle"), options)


def loads(data: bytes | bytearray, options: LoadOptions) -> Any:
    return RecordReader(MemorySource(data, "the pickle")).load(options)


def unpack(header: bytes, body: bytes, out_of_band: Sequence[Any], options: LoadOptions) -> Any:
    """Opens the parts of a record that another unpickler has read."""
    source = MemorySource(body, "the pickle")
    reader = RecordReader(source, Header.parse(header, source.name))
    return reader.load(dataclasses.replace(options, buffers=out_of_band))


def _parse(table: bytes, header: Header, name: str) -> tuple[Index, list[int], list[int]]:
    """The index, and the size and offset of each storage's data."""
    index = Index.parse(table, header, name)
    sizes = index.inline_sizes()
    offsets, data_bytes = lay_out(sizes, BODY_START + header.table_bytes + header.graph_bytes)
    if data_bytes != header.data_bytes:
        raise damaged(name, "its table and its header disagree on the size of the data")
    return index, sizes, offsets


# Small messages tend to repeat their shapes, and checking a table costs more than their data.
_SMALL_TABLE_BYTES = 1024
_parse_repeated = functools.lru_cache(maxsize=64)(_parse)


@functools.lru_cache(maxsize=64)
def _parse_header(fields: bytes, name: str) -> tuple[Header, bytes]:
    """The header, and the first bytes of a record that has it."""
    header = Header.parse(fields, name)
    return header, header.opening()


def _needed_by(graph: bytes, table: Table) -> Table:
    """The table with the storages that a selected part does not use sent to the meta device."""
    if (outline := Outline.of(graph)) is None:
        return table
    needed = set()
    for call in outline.calls:
        callee = outline.callee(call)
        match callee, callee and outline.literal(outline.parts[call][1]):
            case ("fastmove._wire.tensors", "tensor_number"), (int(row),):
                needed.add(table.tensor_storages[row])
            case ("fastmove._wire.tensors", "storage_number"), (int(number),):
                needed.add(number)
    return table.with_only(needed)


class RecordReader(Reader):
    """Reads exactly one record, and forward only, so that the source may be a pipe. Nothing is
    allocated before the sizes have been checked."""

    format = "fastmove record"

    def __init__(self, source: Source, header: Header | None = None) -> None:
        """With a `header`, the source holds only the body."""
        super().__init__(source)
        self.header = header or self._read_opening()
        self._whole = header is None
        header = self.header
        needed = header.body_bytes + (header.buffers + 3 if self._whole else 0)
        if source.size is not None and needed > source.size - source.position:
            raise cut_short(self.name, "the record", needed, source.size - source.position)
        table = bytes(self._read(header.table_bytes, "its table"))
        parse = _parse_repeated if len(table) <= _SMALL_TABLE_BYTES else _parse
        self.index, self._sizes, self._offsets = parse(table, header, self.name)
        self.graph = self._read(header.graph_bytes, "its graph")

    def _read(self, size: int, part: str) -> bytes | memoryview:
        data = self.source.read(size)
        if len(data) < size:
            raise cut_short(self.name, part, size, len(data))
        return data

    def _read_opening(self) -> Header:
        start = bytes(self._read(2 + len(SIGNATURE) + 1, "its header"))
        fields = bytes(self._read(start[-1], "its header"))
        header, opening = _parse_header(fields, self.name)
        if start + fields + self._read(9, "its header") != opening:
            raise damaged(self.name, "its first bytes contradict its header")
        return header

    def contents(self, options: LoadOptions) -> Contents:
        require_trust(self, options)
        supplied = list(itertools.islice(options.buffers or (), self.header.buffers))
        if len(supplied) < self.header.buffers:
            raise pickle.UnpicklingError(
                f"{self.name} refers to {self.header.buffers} out-of-band buffers and "
                f"{len(supplied)} were given. Pass all of them, in order, as `buffers`."
            )
        split = len(supplied) - len(self.index.outside)
        views = [buffers.as_bytes_view(buffer) for buffer in supplied[split:]]
        if views:
            buffers.check_not_moved(views)
        for storage, view in zip(self.index.outside, views):
            size = self.index.table.sizes[storage]
            if view.nbytes != size:
                cause = f"the buffer of storage {storage} has {view.nbytes:,} bytes, not {size:,}"
                raise damaged(self.name, cause)

        graph, unfollowed, table = self.graph, options.select, self.index.table
        if unfollowed:
            start = self.source.position
            self.source.seek(start + self.header.data_bytes)
            self._read_trailer(options.checksum)  # or damage might look like a missing key
            self.source.seek(start)
            graph, unfollowed = cut_to_selection(bytes(graph), options, self.name)
            table = _needed_by(graph, table)

        def build(allocation: Allocation, _: object) -> Any:
            token = numbered.set((allocation.tensors(), allocation))
            try:
                with options.placement:
                    return self._unpickle(graph, supplied[:split], options)
            finally:
                numbered.reset(token)

        read = functools.partial(self._read_data, views, options)
        return Contents(build, unfollowed, table, fixed=range(len(table.sizes)), read=read)

    def _read_data(self, views: list[memoryview], options: LoadOptions, pieces: Pieces) -> None:
        """Reads the rest of the record, with a piece for every storage. The checksums come last.
        `views` hold the storages that travel out of band."""
        header, outside = self.header, self.index.outside
        check = bool(header.checksummed) and options.checksum
        wanted = pieces.sizes
        others = pieces.select(outside) if outside else None
        pieces.offsets = self._offsets
        if outside:
            pieces.sizes = list(map(min, wanted, self._sizes))
        start = self.source.position
        try:
            crcs = self.source.move(pieces, header.data_bytes, check, options.progress)
        except EOFError as error:
            end = error.args[0] - start
            storage = max(bisect.bisect_right(self._offsets, end) - 1, 0)
            raise cut_short(
                self.name, f"its data, at storage {storage},", header.data_bytes, end
            ) from None
        if others:
            for storage, crc in zip(outside, buffers.fill(others, views, check)):
                crcs[storage] = crc

        stored = self._read_trailer(options.checksum)
        if stored is not None and crcs != stored:
            self._check_storages(crcs, stored, wanted, dict(zip(outside, views)))

    def _read_trailer(self, checksum: bool) -> list[int] | None:
        """Reads what follows the data, and checks the graph. Returns the storages' CRCs."""
        header = self.header
        trailer = self._read(header.checksum_bytes, "its checksums")
        if self._whole and self._read(header.buffers + 3, "its end") != header.ending:
            raise damaged(self.name, "it does not end as a record does")
        if not (header.checksummed and checksum):
            return None
        graph_crc, *crcs = struct.unpack(f"<{header.storages + 1}I", trailer)
        if buffers.crc_of(self.graph) != graph_crc:
            raise damaged(self.name, "its graph does not match its checksum")
        return crcs

    def _check_storages(
        self, crcs: list[int], stored: list[int], sizes: list[int], views: dict[int, memoryview]
    ) -> None:
        """Raises for the first storage whose CRC is wrong. One that was not read is passed over,
        and so is a buffer that still aliases its live tensor, which may rightly have changed."""
        for storage, size in enumerate(sizes):
            skipped = size == 0 and self.index.table.sizes[storage] > 0
            if crcs[storage] == stored[storage] or skipped:
                continue
            cause = f"storage {storage} ({size:,} bytes) does not match its checksum"
            if storage not in views:
                raise damaged(self.name, cause)
            if not buffers.is_live(views[storage]):
                raise damaged(self.name, f"{cause}, or its tensor changed before it was sent")

    def _unpickle(self, graph: Any, own_buffers: list[Any], options: LoadOptions) -> Any:
        is_stock = self.index.unpickler is None and options.find_class is None
        if is_stock and is_plainly_native(graph):
            return pickle.loads(graph, buffers=own_buffers, **options.keywords)
        # A caller that restricts classes must not be made to import a module that the data names.
        name = "pickle" if options.find_class else self.index.unpickler or "pickle"
        options = dataclasses.replace(options, pickle_module=importlib.import_module(name))
        foreign = Foreign()
        unpickler = unpickler_for(graph, options, foreign.find_class, buffers=own_buffers)
        return foreign.finished(unpickler.load())

    def skip_data(self) -> Spans:
        """Says where the storages lie, and leaves the source after the record."""
        start = self.source.position
        self.source.seek(start + self.header.data_bytes)
        crcs, offsets = self._read_trailer(True) or (), [start + at for at in self._offsets]
        origin = getattr(self.source, "origin", 0)
        where = f" of the record at byte {origin:,}" if origin else ""
        return Spans(self.source, offsets, self._sizes, lambda n: f"storage {n}{where}", crcs)
