"""Writing the zip, in torch's exact layout.

`.format_version` promises that layout, and torch then computes offsets instead of reading them: the
order of the members, the shortest padding, and a data descriptor after each that is not empty.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterable
from itertools import chain, repeat

from ...pickling.graph import Graph
from ...transfer.checksum import combined, crc32
from ...transfer.engine import Pieces, Progress
from ...transfer.media import Sink
from ...transfer.spans import counting_from
from . import layout
from .layout import (
    CENTRAL,
    CENTRAL_MAGIC,
    DESCRIPTOR_MAGIC,
    END,
    END_64,
    LOCAL,
    LOCAL_MAGIC,
    LOCATOR,
    MAX_32,
)

_UTF8 = 1 << 11
_DESCRIBED = _UTF8 | 1 << 3
_DESCRIPTOR = struct.Struct("<4s4xII")  # the CRC is filled in later
_DESCRIPTOR_64 = struct.Struct("<4s4xQQ")
_EXTRA = struct.Struct("<2sH")
_MAX_ALIGNMENT = 1 << 16
_VERSION = b"3\n"
_REPORT_BYTES = 4 << 20

Steps = Iterable[bytes | memoryview]
# Around a member: its header, extra field and descriptor, the bytes before its data, and all.
_Frame = tuple[bytes, bytes, bytes, int, int]


def _zip64_extra(size: int, offset: int) -> bytes:
    fields = [size, size] * (size >= MAX_32) + [offset] * (offset >= MAX_32)
    return struct.pack(f"<HH{len(fields)}Q", 1, 8 * len(fields), *fields) if fields else b""


def checked_alignment(alignment: int) -> int:
    """The padding lies in a member's extra field, whose length has 16 bits."""
    if type(alignment) is not int or not 1 <= alignment <= _MAX_ALIGNMENT:
        raise ValueError(
            f"torch's storage_alignment is {alignment!r}, and a zip can align its members to "
            f"between 1 and {_MAX_ALIGNMENT:,} bytes. Set it to a number in that range."
        )
    return alignment


def _frame(name: bytes, size: int, start: int, alignment: int) -> _Frame:
    extra = _zip64_extra(size, start)
    descriptor = (_DESCRIPTOR_64 if extra else _DESCRIPTOR).pack(DESCRIPTOR_MAGIC, size, size)
    padding = -(start + LOCAL.size + len(name) + len(extra) + _EXTRA.size) % alignment
    extra += _EXTRA.pack(b"FB", padding) + b"Z" * padding
    if len(extra) >= _MAX_ALIGNMENT:
        raise ValueError(
            f"a zip has no room for the padding that aligns {name.decode()} to "
            f"{alignment:,} bytes. Set torch's storage_alignment to 32,768 or less."
        )
    flags, descriptor = (_DESCRIBED, descriptor) if size else (_UTF8, b"")
    header = LOCAL.pack(LOCAL_MAGIC, flags, 0, 0, 0, 0, len(name), len(extra))
    before = LOCAL.size + len(name) + len(extra)
    return header, extra, descriptor, before, before + size + len(descriptor)


def _sealed(descriptor: bytes, crc: int) -> bytes:
    """An empty member has no descriptor."""
    return descriptor and DESCRIPTOR_MAGIC + struct.pack("<I", crc) + descriptor[8:]


class Archive:
    """Every offset is known before any data moves, so members are written in parallel.

    Only the first, the graph, is written apart, because parts of it are converted on the way.
    """

    def __init__(
        self, graph: Graph, storages: Pieces, alignment: int, byteorder: bool, in_order: bool = True
    ) -> None:
        """`in_order` says that the graph first names the storages in the order of their keys.
        Otherwise torch cannot compute their offsets, and is not told that it may."""
        graph_bytes, self._steps = graph.stream()
        self._flat = graph.pieces()
        before = {
            **({".format_version": b"1"} if in_order else {}),
            ".storage_alignment": str(alignment).encode(),
            **({"byteorder": sys.byteorder.encode()} if byteorder else {}),
        }
        self._settings = list(before.values())
        head, tail = Pieces(), Pieces()
        for contents in before.values():
            head.add_buffer(contents)
        tail.add_buffer(_VERSION)
        self._pieces = head + storages + tail
        self._sizes = [graph_bytes, *self._pieces.sizes]
        self._names = [b"archive/" + name.encode() for name in ("data.pkl", *before)]
        self._names += [b"archive/data/%d" % key for key in range(len(storages.sizes))]
        self._names.append(b"archive/version")
        if len(self._names) > layout.MAX_MEMBERS:
            raise ValueError(f"a checkpoint holds {layout.MAX_MEMBERS:,} storages at most")
        self._lay_out(alignment)

    def _lay_out(self, alignment: int) -> None:
        gaps: list[bytes] = []
        starts, offsets = [], []
        frames: dict[tuple[int, int, int], _Frame] = {}  # most members have one of a few
        position = 0
        for name, size in zip(self._names, self._sizes):
            key = len(name), size, position % alignment if position < MAX_32 else position
            if key not in frames:
                frames[key] = _frame(name, size, position, alignment)
            header, extra, descriptor, before, length = frames[key]
            gaps += header, name, extra, descriptor
            starts.append(position)
            offsets.append(position + before)
            position += length
        self._pieces.offsets = [offset - starts[1] for offset in offsets[1:]]
        self._starts, self._frames = starts, gaps
        self.size = position  # without the directory

    def write(
        self,
        sink: Sink,
        checksum: bool,
        progress: Progress,
        storages: Iterable[Steps] | None = None,
    ) -> None:
        """If the storages are not in memory, their pieces have given only their sizes, and
        `storages` brings the bytes of each."""
        crcs = [self._write_member(sink, 0, self._flat or self._steps, checksum, progress)]
        if storages is None:
            crcs += sink.move(
                self._pieces,
                self.size - self._starts[1],
                checksum=checksum,
                gaps=b"".join(self._frames[4:]),
                seal_distance=len(DESCRIPTOR_MAGIC),
                progress=counting_from(progress, self._starts[1]),
            )
        else:
            members = chain(([text] for text in self._settings), storages, [[_VERSION]])
            for index, steps in enumerate(members, 1):
                report = counting_from(progress, self._starts[index])
                crcs.append(self._write_member(sink, index, steps, checksum, report))
        sink.write(self._directory(crcs))

    def _write_member(
        self, sink: Sink, index: int, data: Pieces | Steps, checksum: bool, progress: Progress
    ) -> int:
        """Writes one member by itself, and returns its CRC."""
        header, name, extra, descriptor = self._frames[4 * index : 4 * index + 4]
        sink.write(header + name + extra)
        crc = done = 0
        if isinstance(data, Pieces):
            crcs = sink.move(data, self._sizes[index], checksum=checksum, progress=progress)
            crc = combined(crcs, data.sizes)
        else:
            for step in data:
                sink.write(step)
                crc, done = crc32(step, crc) if checksum else 0, done + len(step)
                if progress and done % _REPORT_BYTES < len(step):
                    progress(done)
        sink.write(_sealed(descriptor, crc))
        return crc

    def _directory(self, crcs: list[int]) -> bytes:
        names, sizes, starts = self._names, self._sizes, self._starts
        extras = [b""] * len(names)
        if self.size >= MAX_32:
            extras = list(map(_zip64_extra, sizes, starts))
            sizes, starts = ([min(n, MAX_32) for n in column] for column in (sizes, starts))
        flags = [_DESCRIBED if size else _UTF8 for size in sizes]
        lengths = map(len, names), map(len, extras), repeat(0)
        columns = repeat(CENTRAL_MAGIC), flags, repeat(0), crcs, sizes, sizes, *lengths, starts
        parts = 3 * extras
        parts[::3], parts[1::3], parts[2::3] = map(CENTRAL.pack, *columns), names, extras
        directory = b"".join(parts)
        count, size = len(self._names), len(directory)
        short = min(count, 0xFFFF), min(count, 0xFFFF), min(size, MAX_32), min(self.size, MAX_32)
        return (
            directory
            + END_64.pack(
                layout.END_64_MAGIC, END_64.size - 12, 45, 45, count, count, size, self.size
            )
            + LOCATOR.pack(layout.LOCATOR_MAGIC, self.size + size, 1)
            + END.pack(layout.END_MAGIC, *short, 0)
        )
