"""Reading a record."""

from __future__ import annotations

import bisect
import functools
import importlib
import io
import itertools
import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._wire.tensors import numbered
from ...errors import cut_short, damaged
from ...tensors.placement import MapLocation, placement_for
from ...tensors.table import Contents
from ...transfer import buffers
from ...transfer.engine import Pieces, Progress
from ...transfer.media import MemorySource, Source
from .layout import BODY_START, SIGNATURE, Header, Index, lay_out


@dataclass
class ReadOptions:
    map_location: MapLocation = None
    buffers: Iterable[Any] | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # for the unpickler
    find_class: Callable[[str, str], Any] | None = None
    checksum: bool = True
    progress: Progress = None


def read(source: Source, options: ReadOptions) -> Any:
    """Consumes exactly one record."""
    reader = Reader(source)
    return reader.load(options, itertools.islice(options.buffers or (), reader.header.buffers))


def unpack(header: bytes, body: bytes, out_of_band: Sequence[Any], options: ReadOptions) -> Any:
    """Opens the parts of a record that another unpickler has read."""
    source = MemorySource(body, "the pickle")
    return Reader(source, Header.parse(header, source.name)).load(options, out_of_band)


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


class Reader:
    """Reads and checks all that precedes the data. Nothing is allocated on a size's say-so."""

    def __init__(self, source: Source, header: Header | None = None) -> None:
        """With a `header`, the source holds only the body."""
        self._source = source
        self._name = source.name
        self.header = header or self._read_opening()
        self._whole = header is None
        header = self.header
        needed = header.body_bytes + (header.buffers + 3 if self._whole else 0)
        if source.size is not None and needed > source.size - source.position:
            raise cut_short(self._name, "the record", needed, source.size - source.position)
        table = bytes(self._read(header.table_bytes, "its table"))
        parse = _parse_repeated if len(table) <= _SMALL_TABLE_BYTES else _parse
        self.index, self._sizes, self._offsets = parse(table, header, self._name)
        self.graph = self._read(header.graph_bytes, "its graph")

    def _read(self, size: int, part: str) -> bytes | memoryview:
        data = self._source.read(size)
        if len(data) < size:
            raise cut_short(self._name, part, size, len(data))
        return data

    def _read_opening(self) -> Header:
        start = bytes(self._read(2 + len(SIGNATURE) + 1, "its header"))
        fields = bytes(self._read(start[-1], "its header"))
        header = Header.parse(fields, self._name)
        if start + fields + self._read(9, "its header") != header.opening():
            raise damaged(self._name, "its first bytes contradict its header")
        return header

    def load(self, options: ReadOptions, out_of_band: Iterable[Any]) -> Any:
        supplied = list(out_of_band)
        if len(supplied) < self.header.buffers:
            raise pickle.UnpicklingError(
                f"{self._name} refers to {self.header.buffers} out-of-band buffers and "
                f"{len(supplied)} were given. Pass all of them, in order, as `buffers`."
            )
        split = len(supplied) - len(self.index.outside)
        views = [buffers.as_bytes_view(buffer) for buffer in supplied[split:]]
        buffers.check_not_moved(views)
        for storage, view in zip(self.index.outside, views):
            size = self.index.table.sizes[storage]
            if view.nbytes != size:
                cause = f"the buffer of storage {storage} has {view.nbytes:,} bytes, not {size:,}"
                raise damaged(self._name, cause)

        with placement_for(options.map_location) as placement:
            contents = Contents(self.index.table, placement, lambda p: self.fill(p, views, options))
            token = numbered.set((contents.tensors(), contents))
            try:
                return self._unpickle(options, supplied[:split])
            finally:
                numbered.reset(token)

    def fill(self, pieces: Pieces, views: Sequence[memoryview], options: ReadOptions) -> None:
        """Reads the rest of the record, and checks it. Empty pieces are passed over."""
        header, outside = self.header, self.index.outside
        check = bool(header.checksummed) and options.checksum
        wanted = pieces.sizes
        others = pieces.select(outside)
        pieces.offsets = self._offsets
        if outside:
            pieces.sizes = list(map(min, wanted, self._sizes))
        start = self._source.position
        try:
            crcs = self._source.move(pieces, header.data_bytes, check, options.progress)
        except EOFError as error:
            end = error.args[0] - start
            storage = max(bisect.bisect_right(self._offsets, end) - 1, 0)
            raise cut_short(
                self._name, f"its data, at storage {storage},", header.data_bytes, end
            ) from None
        if views:
            for storage, crc in zip(outside, buffers.fill(others, views, check)):
                crcs[storage] = crc

        stored = self.read_trailer(options.checksum)
        if stored is not None and crcs != stored:
            self._blame(crcs, stored, wanted, dict(zip(outside, views)))

    def read_trailer(self, checksum: bool = True) -> list[int] | None:
        """Reads what follows the data, and checks the graph. Returns the storages' CRCs."""
        header = self.header
        trailer = self._read(header.checksum_bytes, "its checksums")
        if self._whole and self._read(header.buffers + 3, "its end") != header.ending:
            raise damaged(self._name, "it does not end as a record does")
        if not (header.checksummed and checksum):
            return None
        graph_crc, *crcs = struct.unpack(f"<{header.storages + 1}I", trailer)
        if buffers.crc_of(self.graph) != graph_crc:
            raise damaged(self._name, "its graph does not match its checksum")
        return crcs

    def _blame(
        self, crcs: list[int], stored: list[int], sizes: list[int], views: dict[int, memoryview]
    ) -> None:
        for storage, size in enumerate(sizes):
            skipped = size == 0 and self.index.table.sizes[storage] > 0
            if crcs[storage] == stored[storage] or skipped:
                continue
            cause = f"storage {storage} ({size:,} bytes) does not match its checksum"
            if storage not in views:
                raise damaged(self._name, cause)
            if not buffers.is_live(views[storage]):
                raise damaged(self._name, f"{cause}, or its tensor changed before it was sent")

    def _unpickle(self, options: ReadOptions, own_buffers: list[Any]) -> Any:
        keywords = {**options.keywords, "buffers": own_buffers}
        if self.index.unpickler is None and options.find_class is None:
            return pickle.loads(self.graph, **keywords)
        find_class = options.find_class
        # A caller that restricts classes must not be made to import a module that the data names.
        module = pickle if find_class else importlib.import_module(self.index.unpickler or "pickle")
        methods = {"find_class": staticmethod(find_class)} if find_class else {}
        unpickler = type("Unpickler", (module.Unpickler,), methods)
        return unpickler(io.BytesIO(self.graph), **keywords).load()
