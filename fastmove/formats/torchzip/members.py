"""Finding the members of a zip from any writer. Nothing in it is believed before it is checked."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

from ...errors import CorruptDataError, cut_short, damaged
from ...transfer.media import Source
from ...transfer.spans import read_at
from ...unpickling.limits import UNPACKED_BYTES
from . import layout
from .layout import CENTRAL, CENTRAL_MAGIC, END, END_64, LOCAL, LOCATOR, MAX_32
from .member_data import MemberSpans

MAX_DIRECTORY_BYTES = 1 << 30

_STORED, _DEFLATED = 0, 8
_NEAR_BYTES = 2048
_DESCRIBED = 1 << 3  # a descriptor follows its data
_UNREADABLE_FLAGS = 0x2061  # encryption and patches
_FOLDER = 0x10
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHHH2xB3xI")  # with the disk and the first attributes
_FIELDS = 7  # the offset of a local header, the name, stored size, size, CRC, method and flags


class Members:
    """A zip's members by number, in the order of their data. Names leave out the top folder.

    Messages call them records, as torch's own do.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        self._size = source.measure()
        source.keep_from(self._size - _NEAR_BYTES)
        count, size, start = self._read_end()
        source.keep_from(start - _NEAR_BYTES)  # with the small members that come last
        fields = self._parse_directory(read_at(self.source, start, size), count)
        folder = fields[1].partition(b"/")[0] + b"/"
        columns = [fields[i::_FIELDS] for i in range(_FIELDS)]
        if columns[0] != sorted(columns[0]):
            columns = list(map(list, zip(*sorted(zip(*columns)))))
        starts, names, self._stored, sizes, crcs, methods, flags = columns
        if not (min(names).startswith(folder) and max(names).startswith(folder)):
            raise CorruptDataError(
                f"{self.name} is a zip but not a torch checkpoint, whose records all lie in one "
                "top folder. If it contains a checkpoint, unzip it first."
            )
        try:
            self.names = list(map(bytes.decode, map(itemgetter(slice(len(folder), None)), names)))
        except UnicodeDecodeError:
            raise damaged(self.name, "the name of one of its records is not UTF-8") from None
        self.numbers = dict(zip(self.names, range(count)))
        if len(self.numbers) != count:
            raise damaged(self.name, "two of its records have the same name")
        if any(methods) and sum(sizes) > UNPACKED_BYTES.limit(self._size):
            raise CorruptDataError(
                f"{self.name} would unpack to {sum(sizes):,} bytes, over {UNPACKED_BYTES.per_byte} "
                "times its size. If you trust it, zip it again without compression."
            )
        labels = self.names  # not through `self`: a cycle would keep the file's bytes alive
        self.spans = MemberSpans(
            source,
            self._likely_offsets(starts, start, flags),
            sizes,
            lambda number: f"record {labels[number]}",
            [crc or None for crc in crcs],  # torch writes zeros when told not to compute them
            dict(compress(enumerate(self._stored), methods)),
            borders=[*starts, start],
        )

    def _read_end(self) -> tuple[int, int, int]:
        for reach in (256, 0xFFFF + END.size + LOCATOR.size):  # it may end in a long comment
            start = max(self._size - reach, 0)
            tail = read_at(self.source, start, self._size - start)
            at = tail.rfind(layout.END_MAGIC, 0, max(len(tail) - END.size + 4, 0))
            if at >= LOCATOR.size:
                break
        if at < 0:
            raise CorruptDataError(
                f"{self.name} is cut short: it starts as a zip, but its {self._size:,} bytes do "
                "not end in a directory. Check that it was written and copied completely."
            )
        _, here, count, size, offset, _ = END.unpack_from(tail, at)
        disks, limit = tail[at + 4 : at + 8].strip(b"\xff"), start + at
        if at >= LOCATOR.size and tail.startswith(layout.LOCATOR_MAGIC, at - LOCATOR.size):
            _, limit, total_disks = LOCATOR.unpack_from(tail, at - LOCATOR.size)
            if limit + END_64.size > self._size or total_disks != 1:
                raise damaged(self.name, "its zip64 locator is wrong")
            end_64 = read_at(self.source, limit, END_64.size)
            magic, own_size, _, _, here, count, size, offset = END_64.unpack(end_64)
            disks = end_64[16:24]
            if magic != layout.END_64_MAGIC or own_size < END_64.size - 12:
                raise damaged(self.name, "its zip64 end record is wrong")
        if count > layout.MAX_MEMBERS or size > MAX_DIRECTORY_BYTES:
            raise damaged(
                self.name,
                f"its directory claims {count:,} records in {size:,} bytes, and the limits are "
                f"{layout.MAX_MEMBERS:,} and {MAX_DIRECTORY_BYTES:,}",
            )
        if any(disks) or here != count or not 0 < count * CENTRAL.size <= size <= limit - offset:
            raise damaged(self.name, "its end record does not describe a directory in this file")
        return count, size, offset

    def _parse_directory(self, directory: bytes, count: int) -> list[Any]:
        """The fields of all entries in one list. An object for each entry would set off the
        garbage collector."""
        fields: list[Any] = []
        at, unpack, fixed = 0, _CENTRAL.unpack_from, _CENTRAL.size
        try:
            for _ in range(count):
                (
                    magic,
                    flags,
                    method,
                    crc,
                    stored,
                    size,
                    named,
                    extra,
                    comment,
                    disk,
                    mode,
                    start,
                ) = unpack(directory, at)
                # torch reads nothing of a member that is marked as a folder.
                if magic != CENTRAL_MAGIC or disk or (mode & _FOLDER and size):
                    raise struct.error
                at += fixed + named
                name = directory[at - named : at]
                if extra and MAX_32 in (size, stored, start):
                    size, stored, start = _widen(directory[at : at + extra], size, stored, start)
                at += extra + comment
                if method or stored != size or flags & _UNREADABLE_FLAGS:
                    self._check_compression(name, flags, method, stored, size)
                fields += start, name, stored, size, crc, method, flags
            if at > len(directory):
                raise struct.error
        except struct.error:
            raise damaged(
                self.name, f"entry {len(fields) // _FIELDS} of its directory is malformed"
            ) from None
        return fields

    def _check_compression(
        self, name: bytes, flags: int, method: int, stored: int, size: int
    ) -> None:
        if flags & _UNREADABLE_FLAGS or method not in (_STORED, _DEFLATED):
            raise damaged(self.name, f"record {name!r} is encrypted, or packed in an unknown way")
        if method == _STORED or size > 1032 * stored:  # the most that deflate can do
            raise damaged(self.name, f"record {name!r} cannot hold {size:,} bytes in {stored:,}")

    def _likely_offsets(self, starts: Sequence[int], end: int, flags: Sequence[int]) -> list[int]:
        """Where each member's data starts, if it ends where the next member begins. Members that
        overlap are refused, so the file's size bounds what a load allocates."""
        offsets, header = [], LOCAL.size
        for name, start, limit, stored, own in zip(
            self.names, starts, [*starts[1:], end], self._stored, flags
        ):
            first = start + header
            if first + stored > limit:
                if first > limit:
                    raise damaged(
                        self.name, f"record {name} overlaps another, or lies outside the file"
                    )
                raise cut_short(self.name, f"record {name}", stored, limit - first)
            offset = limit - stored
            if own & _DESCRIBED:
                offset -= 16 if start < MAX_32 and stored < MAX_32 else 24
            offsets.append(offset if offset > first else first)
        return offsets


def _widen(extra: bytes, *fields: int) -> list[int]:
    """Takes the fields that overflowed from the zip64 part of an extra field."""
    at = 0
    while (header := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + header[1]
    wide = iter(struct.unpack_from(f"<{fields.count(MAX_32)}Q", extra[at + 4 : at + 4 + header[1]]))
    return [next(wide) if field == MAX_32 else field for field in fields]
