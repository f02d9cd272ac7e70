"""A record for protocols 0 to 3, which lack the opcodes that a record is made of.

The envelope is a pickle of `fastmove._record.unwrap(label, *slices, crc)`. The label gives the
record's size, from which every opcode follows. So damage never makes a reader wait for more.
"""

from __future__ import annotations

import binascii
import pickle
import struct
from collections.abc import Sequence
from typing import Any

from ...errors import cut_short, damaged
from ...transfer.checksum import crc32
from ...transfer.media import Sink, Source
from .layout import ENVELOPE_OPENINGS, check_version

_VERSION = 1
_SLICE_BYTES = 3 << 18  # of the record. In base64 that is 1 MiB.
_LABEL_BYTES = 28
_ENDING = b"V%08x\n" + pickle.TUPLE + pickle.REDUCE + pickle.STOP


def _label(size: int) -> bytes:
    fields = b"%04x%016x" % (_VERSION, size)
    return fields + b"%08x" % crc32(fields)


def _size_in(label: bytes, name: str) -> int:
    """Every version's label has this length, starts with its number and ends with its CRC."""
    fields = label[:-8]
    if label[-8:] != b"%08x" % crc32(fields) or not set(fields) <= set(b"0123456789abcdef"):
        raise damaged(name, "its header does not match its checksum")
    check_version(int(fields[:4], 16), _VERSION, name)
    return int(fields[4:], 16)


def _framing(protocol: int, size: int) -> tuple[bytes, int, bytes]:
    """What precedes a slice of this size, its length in the pickle, and what follows."""
    if protocol == 3:
        return struct.pack("<cI", pickle.BINBYTES, size), size, b""
    length = (size + 2) // 3 * 4
    if protocol == 0:
        return pickle.UNICODE, length, b"\n"
    return struct.pack("<cI", pickle.BINUNICODE, length), length, b""


class EnvelopeFile:
    """The file to which one record of a known size is written."""

    def __init__(self, sink: Sink, protocol: int, size: int) -> None:
        self._sink, self._protocol, self._missing = sink, protocol, size
        self._pending, self._crc = bytearray(), 0
        sink.write(ENVELOPE_OPENINGS[protocol] + _label(size) + b"\n")

    def write(self, data: bytes) -> None:
        self._pending += data
        while 0 < (size := min(self._missing, _SLICE_BYTES)) <= len(self._pending):
            before, _, after = _framing(self._protocol, size)
            part = bytes(memoryview(self._pending)[:size])
            del self._pending[:size]
            part = part if self._protocol == 3 else binascii.b2a_base64(part, newline=False)
            self._crc, self._missing = crc32(part, self._crc), self._missing - size
            self._sink.write(
                before + part + after + (b"" if self._missing else _ENDING % self._crc)
            )


def _decoded(text: bytes | memoryview, name: str) -> bytes:
    try:
        return binascii.a2b_base64(text)
    except binascii.Error:
        raise damaged(name, "its data is not base64") from None


def read(source: Source, protocol: int) -> bytearray:
    """The record in the envelope that comes next, of which no more and no less is consumed."""

    def take(length: int) -> bytes | memoryview:
        if len(data := source.read(length)) < length:
            raise cut_short(source.name, "the next part of its record", length, len(data))
        return data

    def expect(data: bytes, cause: str = "its opcodes contradict its header") -> None:
        if take(len(data)) != data:
            raise damaged(source.name, cause)

    expect(ENVELOPE_OPENINGS[protocol])
    size = _size_in(bytes(take(_LABEL_BYTES)), source.name)
    expect(b"\n")
    record, crc = bytearray(), 0
    for start in range(0, size, _SLICE_BYTES):
        before, length, after = _framing(protocol, min(size - start, _SLICE_BYTES))
        expect(before)
        crc = crc32(part := take(length), crc)
        expect(after)
        record += part if protocol == 3 else _decoded(part, source.name)
    expect(_ENDING % crc, "its record does not match its checksum")
    return record


def joined(label: str, parts: Sequence[Any], name: str) -> bytearray:
    """The record, from the arguments that another unpickler has read."""
    _size_in(ascii(label)[1:-1].encode(), name)
    record, crc = bytearray(), 0
    for part in parts[:-1]:
        data = part if type(part) is bytes else str(part).encode("ascii", "replace")
        crc = crc32(data, crc)
        record += data if data is part else _decoded(data, name)
    if list(parts[-1:]) != [f"{crc:08x}"]:
        raise damaged(name, "its record does not match its checksum")
    return record
