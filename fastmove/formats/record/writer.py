"""Writing a record."""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ...pickling.pickler import unpickling_module
from ...pickling.split import Splitter
from ...transfer import buffers, hold_storages
from ...transfer.checksum import combined, crc32
from ...transfer.engine import Pieces
from ...transfer.media import BytesSink, Sink
from .envelope import EnvelopeFile
from .layout import Index, Layout

T = TypeVar("T")

_SMALL_BYTES = 64 << 10  # a record that is cheaper to write with one call
_NO_FRAMES = Pieces()
_MAY_HOLD_WEIGHTS = re.compile(rb"c(?:fastmove|torch|numpy)[.\n]")  # a GLOBAL from there


class _Record:
    """An object that has been split, and is ready to be written."""

    def __init__(
        self,
        obj: object,
        protocol: int,
        pickle_module: Any,
        checksum: bool,
        buffer_callback: Callable[[pickle.PickleBuffer], Any] | None,
        compact: bool,
        fix_imports: bool = True,
    ) -> None:
        self._checksum = checksum
        self._buffer_callback = buffer_callback
        self._buffer_count = 0
        self._splitter = Splitter(protocol, pickle_module, compact)
        keywords: dict[str, Any] = {"buffer_callback": self._offer} if buffer_callback else {}
        if not fix_imports and protocol < 3:  # cloudpickle has no such keyword
            keywords["fix_imports"] = False
        self._graph = self._splitter.split(obj, **keywords)

    def plain_pickle(self) -> list[bytes] | None:
        """The graph, if it names nothing of torch's, NumPy's or fastmove's. Below protocol 4 such
        a graph is written as it is, since those protocols serve readers that lack fastmove."""
        return None if any(map(_MAY_HOLD_WEIGHTS.search, self._graph)) else self._graph

    def deliver(self, how: Callable[[_Record], T]) -> T:
        """Lays the record out and calls `how` to write it, while its storages stay in place."""

        def work() -> T:
            self._lay_out()
            return how(self)

        return hold_storages.holding(self._splitter.storages, work)

    def _lay_out(self) -> None:
        splitter, frames, checksum = self._splitter, self._graph, self._checksum
        table, self._data = splitter.table, splitter.pieces()
        self._outside: dict[int, int] = {}  # the CRC of each storage that travels out of band
        if self._buffer_callback:
            self._send_out_of_band(checksum)

        # A graph's frames join the transfer, unless it is short or some have to be converted.
        flat = frames.pieces()
        self._frames = flat or _NO_FRAMES
        self._frame_bytes = sum(self._frames.sizes)
        self._steps: Iterable[bytes]
        if len(frames) == 1:
            step_bytes, self._steps = len(frames[0]), frames
        else:
            step_bytes, self._steps = (0, ()) if flat else frames.stream()
        unpickler = unpickling_module(splitter.pickle_module).Unpickler
        needs = None if unpickler in (pickle.Unpickler, pickle._Unpickler) else unpickler.__module__
        index = Index(table, list(self._outside), needs)
        graph_bytes = step_bytes + self._frame_bytes
        self._layout = Layout.of(
            index, splitter.protocol, checksum, self._buffer_count, graph_bytes
        )
        self.size = self._layout.size

    def _offer(self, buffer: pickle.PickleBuffer) -> bool:
        """Calls the `buffer_callback`, and counts the buffers that it takes out of band."""
        assert self._buffer_callback
        in_band = bool(self._buffer_callback(buffer))
        self._buffer_count += not in_band
        return in_band

    def _send_out_of_band(self, checksum: bool) -> None:
        data = self._data
        views, crcs = buffers.expose(data, checksum)
        self._data = Pieces(origins=data.origins)
        for index, view in enumerate(views):
            if view.nbytes and not self._offer(pickle.PickleBuffer(view)):
                self._outside[index] = crcs[index]
                view = memoryview(b"")
            self._data.add_buffer(view)
        for origins in data.origins:  # the callback may have moved them
            origins.check()

    def write(self, sink: Sink | BytesSink) -> None:
        header, head, offsets, ending, _ = self._layout
        sink.write(head)
        graph_crc = 0
        for step in self._steps:
            sink.write(step)
            graph_crc = crc32(step, graph_crc) if header.checksummed else 0
        pieces, frames = self._data, self._frames
        pieces.offsets = offsets
        if frames.sizes:
            pieces.offsets = [self._frame_bytes + offset for offset in offsets]
            pieces = frames + pieces
        length = self._frame_bytes + header.data_bytes
        crcs = sink.move(pieces, length, checksum=bool(header.checksummed))
        trailer = b""
        if header.checksummed:
            graph_crc = combined(crcs, frames.sizes) if frames.sizes else graph_crc
            del crcs[: len(frames.sizes)]
            for index, crc in self._outside.items():
                crcs[index] = crc
            trailer = struct.pack(f"<{len(crcs) + 1}I", graph_crc, *crcs)
        sink.write(trailer + ending)

    def to_bytes(self) -> bytes:
        sink = BytesSink(self.size)
        self.write(sink)
        return sink.result()


def dumps(
    obj: object,
    protocol: int,
    pickle_module: Any,
    checksum: bool = True,
    buffer_callback: Any = None,
    compact: bool = False,
) -> bytes:
    return _Record(obj, protocol, pickle_module, checksum, buffer_callback, compact).deliver(
        _Record.to_bytes
    )


def dump(
    obj: object,
    sink: Sink,
    protocol: int,
    pickle_module: Any,
    checksum: bool,
    buffer_callback: Any,
    compact: bool,
    fix_imports: bool,
) -> None:
    def write(record: _Record) -> None:
        if protocol < 4:
            record.write(Sink(EnvelopeFile(sink, protocol, record.size)))
        elif record.size <= _SMALL_BYTES:
            sink.write(record.to_bytes())
        else:
            record.write(sink)

    record = _Record(obj, protocol, pickle_module, checksum, buffer_callback, compact, fix_imports)
    if protocol < 4 and (parts := record.plain_pickle()):
        for part in parts:
            sink.write(part)
    else:
        record.deliver(write)
