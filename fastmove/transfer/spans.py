"""Numbered runs of bytes in a source, and their checksums: the data of every format."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from ..errors import CorruptDataError, cut_short, damaged
from . import buffers
from .checksum import combined, crc32
from .engine import HOST, Pieces, Progress
from .media import Source

BATCH_BYTES = 4 << 20
_INFLATE_BYTES = 1 << 20
_ALIGNMENT = 64


@dataclass
class Tally:
    checked: int = 0  # checksums that match
    unchecked: int = 0  # spans that have none, or whose bytes are not in the file


class Part(NamedTuple):
    number: int
    start: int  # within the span
    data: memoryview  # valid until the next part is asked for


@dataclass(eq=False)
class Spans:
    """The reader that makes these has checked that they lie within the source."""

    source: Source
    offsets: Sequence[int]
    sizes: Sequence[int]
    label: Callable[[int], str]  # names a span in an error
    crcs: Sequence[int | None] = ()  # empty if the format has none
    deflated: dict[int, int] = field(default_factory=dict)  # the size that these have in the file
    alignment: Callable[[int], int] = lambda number: 16  # that a span needs to be mapped

    def read(
        self, numbers: Sequence[int], pieces: Pieces, checksum: bool, progress: Progress = None
    ) -> None:
        """Reads each span into its piece, which has the same size or else is empty."""
        wanted = sorted(
            itertools.compress(itertools.count(), pieces.sizes), key=numbers.__getitem__
        )
        checksum = checksum and self._has_crcs()
        self.source.expect(self.extent(numbers[i]) for i in wanted)
        runs = itertools.groupby(wanted, lambda i: numbers[i] in self.deflated)
        for is_deflated, run in runs if self.deflated or not wanted else [(False, iter(wanted))]:
            indices = list(run)
            if not is_deflated:
                self._read_stored(
                    [numbers[i] for i in indices], pieces.select(indices), checksum, progress
                )
                continue
            for i in indices:
                for _, start, data in self._inflated(numbers[i], checksum):
                    piece = Pieces([pieces.addresses[i] + start], [len(data)], [pieces.devices[i]])
                    buffers.fill(piece, [data], checksum=False)

    def _read_stored(
        self, ordered: list[int], pieces: Pieces, checksum: bool, progress: Progress
    ) -> None:
        crcs = self._move(ordered, [0] * len(ordered), pieces, checksum, progress)
        if checksum and crcs != [self.crcs[number] for number in ordered]:
            for number, crc in zip(ordered, crcs):
                self._check(number, crc)

    def _move(
        self,
        numbers: list[int],
        starts: list[int],
        pieces: Pieces,
        checksum: bool,
        progress: Progress,
    ) -> list[int]:
        """Fills each piece from its span, so far into it."""
        pieces.offsets = [self.offsets[number] + start for number, start in zip(numbers, starts)]
        return move(self.source, pieces, checksum, progress)

    def extent(self, number: int) -> tuple[int, int]:
        """The start and the end of all that has to be read for a span."""
        return self.offsets[number], self.offsets[number] + self.sizes[number]

    def locate(self, numbers: Iterable[int]) -> None:
        """Makes sure of their offsets, in a format where these are at first only likely."""

    def contents(self, number: int, checksum: bool) -> bytes:
        if number in self.deflated:
            return b"".join(part.data for part in self._inflated(number, checksum))
        self.locate([number])
        data = read_at(self.source, self.offsets[number], self.sizes[number])
        if checksum:
            self._check(number, crc32(data))
        return data

    def parts(
        self, numbers: Iterable[int], checksum: bool, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[Part]:
        """The spans in order, through one buffer. Each is checked before its last part is given,
        and all parts but the last have a multiple of 64 bytes."""
        checksum = checksum and self._has_crcs()
        buffer, crc = buffers.scratch(batch_bytes), 0
        address, numbers = buffers.address_of(buffer), list(numbers)
        self.source.expect(map(self.extent, numbers))
        for batch in self._batches(numbers, batch_bytes):
            if isinstance(batch, int):
                yield from self._inflated(batch, checksum)
                continue
            ordered, starts, sizes, places = map(list, zip(*batch)) if batch else [[]] * 4
            pieces = Pieces([address + at for at in places], sizes, [HOST] * len(batch))
            crcs = self._move(ordered, starts, pieces, checksum, None)
            for (number, start, size, at), own in zip(batch, crcs):
                crc = combined((crc, own), (start, size)) if start else own
                if checksum and start + size == self.sizes[number]:
                    self._check(number, crc)
                yield Part(number, start, buffer[at : at + size])

    def _batches(
        self, numbers: Iterable[int], batch_bytes: int
    ) -> Iterator[int | list[tuple[int, int, int, int]]]:
        """The number of a deflated span, or else rows: number, start, size, place in the buffer."""
        rows: list[tuple[int, int, int, int]] = []
        used = 0
        for number in numbers:
            start, end = 0, self.sizes[number]
            if number in self.deflated:
                yield from (rows, number)
                rows, used, start = [], 0, end
            while start < end:
                size = min(end - start, batch_bytes - used)
                rows.append((number, start, size, used))
                start, used = start + size, used + size + -size % _ALIGNMENT
                if used == batch_bytes:
                    yield rows
                    rows, used = [], 0
        yield rows

    def _inflated(self, number: int, checksum: bool) -> Iterator[Part]:
        self.locate([number])
        inflater, size = zlib_ng.decompressobj(-15), self.sizes[number]
        at, end = self.offsets[number], self.offsets[number] + self.deflated[number]
        start, crc, held = 0, 0, b""
        broken = damaged(self.source.name, f"{self.label(number)} does not unpack")
        while size and not inflater.eof:
            packed = inflater.unconsumed_tail
            if not packed:
                packed = read_at(self.source, at, min(_INFLATE_BYTES, end - at))
                at += len(packed)
            try:
                data = inflater.decompress(packed, _INFLATE_BYTES)
            except zlib_ng.error:  # type: ignore[misc]
                raise broken from None
            held, crc = held + data, crc32(data, crc)
            if start + len(held) > size or not (packed or data or inflater.eof):
                raise broken
            if ready := (len(held) - 1 if held else 0) // _ALIGNMENT * _ALIGNMENT:
                yield Part(number, start, memoryview(held)[:ready])
                start, held = start + ready, held[ready:]
        if start + len(held) != size:
            raise broken
        if checksum:
            self._check(number, crc)
        if held:
            yield Part(number, start, memoryview(held))

    def verify(self, numbers: Sequence[int], tally: Tally, progress: Progress = None) -> int:
        """Returns the bytes read. Spans without a checksum are read only to see if they unpack."""
        with_crc = {n for n in numbers if self.crcs and self.crcs[n] is not None and self.sizes[n]}
        done = 0
        for part in self.parts((n for n in numbers if n in with_crc or n in self.deflated), True):
            done += len(part.data)
            if progress:
                progress(done)
        self.locate(numbers)
        tally.checked += len(with_crc)
        tally.unchecked += sum(1 for n in numbers if self.sizes[n] and n not in with_crc)
        return done

    def mapped(self, numbers: Iterable[int]) -> list[torch.UntypedStorage | None]:
        """Each span as a storage that maps the file, unless it is deflated or not aligned."""
        if (whole := self.source.mapped()) is None:
            return []
        self.locate(numbers := list(numbers))
        rows = ((n, self.offsets[n], self.sizes[n]) for n in numbers)
        return [
            None
            if at % self.alignment(n) or n in self.deflated or not size
            else whole[at : at + size]
            for n, at, size in rows
        ]

    def _has_crcs(self) -> bool:
        return any(crc is not None for crc in self.crcs)

    def _check(self, number: int, crc: int) -> None:
        if self.crcs and self.crcs[number] not in (crc, None):
            raise damaged(self.source.name, f"{self.label(number)} does not match its checksum")


def read_at(source: Source, offset: int, size: int) -> bytes:
    data = source.read_at(offset, size)
    if len(data) < size:
        raise cut_short(source.name, f"the part at byte {offset:,}", size, len(data))
    return data


def move(source: Source, pieces: Pieces, checksum: bool, progress: Progress = None) -> list[int]:
    try:
        return source.move(pieces, None, checksum, progress)
    except EOFError:
        raise CorruptDataError(f"{source.name} was cut short while it was being read.") from None


def counting_from(progress: Progress, done: int) -> Progress:
    """For the next step of a load, which counts from zero again."""
    return progress and (lambda more: progress(done + more))
