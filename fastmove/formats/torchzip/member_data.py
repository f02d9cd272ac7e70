"""The data of a zip's members.

Only a member's own header says where its data starts, and reading all headers first would be a pass
of its own through the file. But the data nearly always ends where the next member starts. So it is
read from there, together with the header, and read again if the header says otherwise.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...errors import cut_short, damaged, damaged_or_edited
from ...transfer import buffers
from ...transfer.engine import HOST, Pieces
from ...transfer.spans import Request, Spans, move, read_at
from .layout import LOCAL, LOCAL_MAGIC


@dataclass(eq=False)
class MemberSpans(Spans):
    offsets: list[int]
    borders: list[int] = field(default_factory=list)  # of each header, and then of the directory
    _located: set[int] = field(default_factory=set)

    def extent(self, number: int) -> tuple[int, int]:
        return self.borders[number], self.borders[number + 1]

    def locate(self, numbers: Iterable[int]) -> None:
        unsure = sorted(set(numbers) - self._located)
        if len(unsure) == 1:
            self._settle(unsure, read_at(self.source, self.borders[unsure[0]], LOCAL.size))
        elif unsure:
            self.source.expect((self.borders[n], self.borders[n] + LOCAL.size) for n in unsure)
            headers, pieces = self._headers(unsure)
            move(self.source, pieces, checksum=False)
            self._settle(unsure, headers)

    def _headers(self, numbers: list[int]) -> tuple[bytearray, Pieces]:
        count, headers = len(numbers), bytearray(LOCAL.size * len(numbers))
        first, starts = buffers.address_of(headers), [self.borders[n] for n in numbers]
        addresses = list(range(first, first + len(headers), LOCAL.size))
        return headers, Pieces(addresses, [LOCAL.size] * count, [HOST] * count, starts)

    def _request(
        self, numbers: list[int], starts: list[int], pieces: Pieces, checksum: bool
    ) -> Request:
        plain = super()._request(numbers, starts, pieces, checksum)
        if self._located.issuperset(numbers):
            return plain
        headers, before = self._headers(numbers)
        if starts[0] and numbers[0] in self._located:  # the rest of a span: do not go back
            before.sizes[0] = 0
        both = before + pieces
        for column in (both.addresses, both.sizes, both.devices, both.offsets, both.conversions):
            half = len(column) // 2
            column[::2], column[1::2] = column[:half], column[half:]

        def finish(checks: list[int]) -> list[int]:
            if self._settle(numbers, headers):
                return checks[1::2]
            self.source.expect(map(self.extent, numbers))
            return self._move(numbers, starts, pieces, checksum, None)

        return Request(both, finish)

    def _check(self, number: int, crc: int) -> None:
        if self.crcs[number] not in (crc, None):
            if self.label(number).startswith("record data/") and number not in self.deflated:
                raise damaged_or_edited(self.source.name, self.label(number))
            super()._check(number, crc)

    def _settle(self, numbers: list[int], headers: bytes | bytearray) -> bool:
        """Takes the offsets from the headers. Returns whether all were as expected."""
        were_right, borders, offsets = True, self.borders, self.offsets
        for number, header in zip(numbers, LOCAL.iter_unpack(headers)):
            offset = borders[number] + LOCAL.size + header[6] + header[7]
            if (offset == offsets[number] and header[0] == LOCAL_MAGIC) or number in self._located:
                continue
            if header[0] != LOCAL_MAGIC:
                raise damaged(self.source.name, f"{self.label(number)} has no header")
            stored = self.deflated.get(number, self.sizes[number])
            if stored > (room := borders[number + 1] - offset):
                raise cut_short(self.source.name, self.label(number), stored, room)
            were_right, offsets[number] = False, offset
        self._located.update(numbers)
        return were_right
