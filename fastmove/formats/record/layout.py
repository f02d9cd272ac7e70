"""The parts of a record, and where they lie."""

from __future__ import annotations

import functools
import itertools
import json
import operator
import pickle
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...errors import CorruptDataError, damaged
from ...tensors.table import Table
from ...tensors.views import View
from ...transfer.checksum import crc32

VERSION = 1
# After PROTO and its number: GLOBAL, MARK, and the opcode of the header's bytes.
SIGNATURE = b"cfastmove._record\nunpack\n(C"

OPENING_BYTES = 2 + len(SIGNATURE)  # enough to tell a record by

# How the envelope around a record begins, by protocol.
ENVELOPE_OPENINGS = (
    b"cfastmove._record\nunwrap\n(N0V",  # a value and its POP stand in for PROTO
    b"cfastmove._record\nunwrap\n()0V",
    b"\x80\2cfastmove._record\nunwrap\n(V",
    b"\x80\3cfastmove._record\nunwrap\n(V",
)
_OPENINGS = (*ENVELOPE_OPENINGS, b"\x80\4" + SIGNATURE, b"\x80\5" + SIGNATURE)

_FIELDS = struct.Struct("<HBBIIQQQI")
_CRC = struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CRC.size
_BODY = struct.Struct("<cQ")  # BINBYTES8 and its length
BODY_START = 2 + len(SIGNATURE) + 1 + _HEADER_BYTES + _BODY.size
_ALIGNMENT = 64
_FEW_ROWS = 64
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def is_record(head: bytes) -> bool:
    """Whether a record, or the envelope around one, begins with these bytes."""
    is_bare = head[:1] == pickle.PROTO and head[2:OPENING_BYTES] == SIGNATURE
    return is_bare or head.startswith(ENVELOPE_OPENINGS)


def may_be_record(head: bytes) -> bool:
    """For a head that may be too short to tell. The record may be in an envelope."""
    if head[:1] == pickle.PROTO:  # whose number may be damaged
        return any(opening[2:].startswith(head[2:]) for opening in _OPENINGS[2:])
    return any(opening.startswith(head) for opening in _OPENINGS)


def resembles_record(head: bytes) -> bool:
    """Whether few bytes, if any, differ from those of a record or an envelope."""
    if head[:2] in (b"N.", b").", b"].", b"}."):  # a whole pickle, which an envelope may follow
        return False
    return any(sum(map(operator.ne, head, opening)) <= 4 for opening in _OPENINGS)


def check_version(version: int, newest: int, name: str) -> None:
    if version > newest:
        raise CorruptDataError(
            f"{name} has format version {version}, and this fastmove reads up to {newest}. "
            "Upgrade fastmove."
        )
    if version < 1:
        raise damaged(name, f"it has format version {version}")


class Header(NamedTuple):
    version: int
    protocol: int
    checksummed: int
    storages: int
    buffers: int
    table_bytes: int
    graph_bytes: int
    data_bytes: int
    table_crc: int

    @property
    def checksum_bytes(self) -> int:
        return _CRC.size * (self.storages + 1) if self.checksummed else 0

    @property
    def body_bytes(self) -> int:
        return self.table_bytes + self.graph_bytes + self.data_bytes + self.checksum_bytes

    @property
    def ending(self) -> bytes:
        return pickle.NEXT_BUFFER * self.buffers + pickle.TUPLE + pickle.REDUCE + pickle.STOP

    def opening(self) -> bytes:
        fields = _FIELDS.pack(*self)
        start = pickle.PROTO + bytes([self.protocol]) + SIGNATURE + bytes([_HEADER_BYTES])
        body = _BODY.pack(pickle.BINBYTES8, self.body_bytes)
        return start + fields + _CRC.pack(crc32(fields)) + body

    @staticmethod
    def parse(data: bytes | memoryview, name: str) -> Header:
        """Every version starts with its number and ends with a CRC, whatever lies between."""
        if len(data) < 2 + _CRC.size or _CRC.pack(crc32(data[:-4])) != data[-4:]:
            raise damaged(name, "its header does not match its checksum")
        check_version(int.from_bytes(data[:2], "little"), VERSION, name)
        if len(data) != _HEADER_BYTES:
            raise damaged(name, "its header is malformed")
        header = Header(*_FIELDS.unpack_from(data))
        if header.body_bytes >= 1 << 63 or max(header.storages, header.buffers) > 1 << 28:
            raise damaged(name, "its header gives impossible sizes")
        return header


def lay_out(sizes: Iterable[int], start: int) -> tuple[list[int], int]:
    """Offsets from the start of the data, which is `start` bytes into the record, and its size."""
    padded = [size + -size % _ALIGNMENT for size in sizes]
    offsets = list(itertools.accumulate(padded, initial=-start % _ALIGNMENT))
    return offsets, offsets.pop()


class Index(NamedTuple):
    """A record's table, as JSON."""

    table: Table
    outside: list[int]  # the storages that travel out of band, after the graph's own buffers
    unpickler: str | None  # the module whose Unpickler the graph needs, such as dill's

    def encode(self) -> bytes:
        table = self.table
        runs = [(name, len(list(run))) for name, run in itertools.groupby(table.locations)]
        views = [view.encode() for view in table.views]
        columns = table.sizes, runs, views, table.tensor_storages, table.tensor_views
        return _to_json((*columns, self.outside, self.unpickler)).encode()

    @staticmethod
    def parse(data: bytes | memoryview, header: Header, name: str) -> Index:
        if crc32(data) != header.table_crc:
            raise damaged(name, "its table of tensors does not match its checksum")
        try:
            sizes, runs, views, storages, view_numbers, outside, unpickler = json.loads(bytes(data))
            counts = [count for _, count in runs]
            if not (
                _are_below(sizes, 1 << 62)
                and _are_below(counts, len(sizes) + 1)
                and len(sizes) == sum(counts) == header.storages
                and all(type(location) is str for location, _ in runs)
                and _are_below(storages, len(sizes))
                and _are_below(view_numbers, len(views))
                and len(storages) == len(view_numbers)
                and _are_below(outside, len(sizes))
                and len(set(outside)) == len(outside) <= header.buffers
                and (unpickler is None or type(unpickler) is str)
            ):
                raise ValueError("its columns disagree")
            locations = [location for location, count in runs for _ in range(count)]
            table = Table(
                sizes, locations, [View.decode(*v) for v in views], storages, view_numbers
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(name, f"its table of tensors is malformed ({error})") from None
        if (overrun := table.first_overrun()) is not None:
            raise damaged(name, f"a tensor reaches past the end of storage {overrun}")
        return Index(table, outside, unpickler)

    def inline_sizes(self) -> list[int]:
        """The bytes that each storage has in the record itself."""
        sizes, locations = self.table.sizes, self.table.locations
        if not self.outside and "meta" not in locations:
            return sizes
        outside = set(self.outside)
        return [0 if i in outside or locations[i] == "meta" else n for i, n in enumerate(sizes)]


class Layout(NamedTuple):
    """All of a record that follows from its sizes alone."""

    header: Header
    head: bytes  # the opening and the table
    offsets: list[int]  # of the storages, from the start of the data
    ending: bytes
    size: int

    @staticmethod
    def of(index: Index, protocol: int, checksum: bool, buffers: int, graph_bytes: int) -> Layout:
        table = index.table
        if len(table.sizes) + len(table.tensor_views) > _FEW_ROWS or index.outside:
            return _layout(index, protocol, checksum, buffers, graph_bytes)
        columns = tuple(map(tuple, vars(table).values()))
        return _repeated_layout(columns, index.unpickler, protocol, checksum, buffers, graph_bytes)


def _layout(index: Index, protocol: int, checksum: bool, buffers: int, graph_bytes: int) -> Layout:
    table = index.encode()
    offsets, data_bytes = lay_out(index.inline_sizes(), BODY_START + len(table) + graph_bytes)
    header = Header(
        *(VERSION, protocol, checksum, len(offsets), buffers),
        *(len(table), graph_bytes, data_bytes, crc32(table)),
    )
    size = BODY_START + header.body_bytes + len(header.ending)
    return Layout(header, header.opening() + table, offsets, header.ending, size)


# Small messages tend to repeat their shapes, and encoding a table costs more than their data.
@functools.lru_cache(maxsize=64)
def _repeated_layout(columns: tuple[Any, ...], unpickler: str | None, *rest: Any) -> Layout:
    return _layout(Index(Table(*map(list, columns)), [], unpickler), *rest)


def _are_below(numbers: Any, limit: int) -> bool:
    if type(numbers) is not list or not {int}.issuperset(map(type, numbers)):
        return False
    return not numbers or (min(numbers) >= 0 and max(numbers) < limit)
