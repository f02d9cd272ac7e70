"""Writing a record."""

from __future__ import annotations

import itertools
import pickle
import struct
from collections.abc import Callable
from typing import Any

from ...graph.split import Splitter
from ...transfer import buffers
from ...transfer.checksum import combined, crc32
from ...transfer.engine import Pieces
from ...transfer.media import BytesSink, Sink
from .layout import BODY_START, VERSION, Header, Index, lay_out

_SMALL_BYTES = 64 << 10  # a record that is cheaper to write with one call


class _Record:
    """An object that has been split, and is ready to be written."""

    def __init__(
        self,
        obj: object,
        protocol: int,
        pickle_module: Any,
        checksum: bool,
        buffer_callback: Callable[[pickle.PickleBuffer], Any] | None,
    ) -> None:
        self._buffer_callback = buffer_callback
        self._buffer_count = 0
        splitter = Splitter(protocol, pickle_module)
        frames = splitter.split(
            obj, **({"buffer_callback": self._offer} if buffer_callback else {})
        )
        table, self._data = splitter.table, splitter.pieces()
        self._outside: dict[int, int] = {}  # the CRC of each storage that travels out of band
        if buffer_callback:
            self._send_out_of_band(checksum)

        self._graph = Pieces()
        for frame in frames:
            self._graph.add_buffer(frame)
        *self._graph.offsets, graph_bytes = itertools.accumulate(self._graph.sizes, initial=0)
        unpickler = getattr(pickle_module, "Unpickler", pickle.Unpickler)
        needs = None if unpickler in (pickle.Unpickler, pickle._Unpickler) else unpickler.__module__
        self._table = Index(table, list(self._outside), needs).encode()
        start = BODY_START + len(self._table) + graph_bytes
        offsets, data_bytes = lay_out(self._data.sizes, start)
        self._data.offsets = [graph_bytes + offset for offset in offsets]
        self.header = Header(
            *(VERSION, protocol, checksum, len(table.sizes), self._buffer_count),
            *(len(self._table), graph_bytes, data_bytes, crc32(self._table)),
        )
        self.size = BODY_START + self.header.body_bytes + len(self.header.ending)

    def _offer(self, buffer: pickle.PickleBuffer) -> bool:
        assert self._buffer_callback
        in_band = bool(self._buffer_callback(buffer))
        self._buffer_count += not in_band
        return in_band

    def _send_out_of_band(self, checksum: bool) -> None:
        data = self._data
        views, crcs = buffers.expose(data, checksum)
        self._data = Pieces()
        for index, view in enumerate(views):
            if view.nbytes and not self._offer(pickle.PickleBuffer(view)):
                self._outside[index] = crcs[index]
                view = memoryview(b"")
            self._data.add_buffer(view)

    def write(self, sink: Sink | BytesSink) -> None:
        header = self.header
        sink.write(header.opening() + self._table)
        length = header.graph_bytes + header.data_bytes
        crcs = sink.move(self._graph + self._data, length, checksum=bool(header.checksummed))
        trailer = b""
        if header.checksummed:
            frames = len(self._graph.sizes)
            graph_crc = combined(crcs[:frames], self._graph.sizes)
            crcs = crcs[frames:]
            for index, crc in self._outside.items():
                crcs[index] = crc
            trailer = struct.pack(f"<{len(crcs) + 1}I", graph_crc, *crcs)
        sink.write(trailer + header.ending)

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
) -> bytes:
    return _Record(obj, protocol, pickle_module, checksum, buffer_callback).to_bytes()


def dump(
    obj: object, sink: Sink, protocol: int, pickle_module: Any, checksum: bool, buffer_callback: Any
) -> None:
    record = _Record(obj, protocol, pickle_module, checksum, buffer_callback)
    if record.size <= _SMALL_BYTES:
        sink.write(record.to_bytes())
    else:
        record.write(sink)
