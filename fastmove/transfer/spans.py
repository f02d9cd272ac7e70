"""Numbered runs of bytes in a source, and their checksums: the data of every format."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from zlib_ng import zlib_ng

from ..errors import CorruptDataError, cut_short, damaged
from . import buffers, engine
from .checksum import combined, crc32
from .engine import HOST, NOWHERE, OVERFLOWED, Pieces, Progress
from .media import Source

BATCH_BYTES = 4 << 20
FILES_PER_JOB = 8  # that have to be open at once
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


class Request(NamedTuple):
    """What the engine is to read, and what turns its result into that of the pieces asked for."""

    pieces: Pieces
    finish: Callable[[list[int]], list[int]]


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
    ) -> set[int]:
        """Reads each span into its piece, which has the same size or else is empty. A deflated one
        cannot be converted. Returns the spans whose conversion has overflowed."""
        numbers, pieces = _in_order(numbers, pieces)
        checksum, overflowed = checksum and self.has_crcs(), set[int]()
        self.source.expect(map(self.extent, numbers))
        if not self.deflated:
            checks = self._move(numbers, [0] * len(numbers), pieces, checksum, progress)
            return self._accept(numbers, checks, checksum)
        done, indices = 0, range(len(numbers))
        for is_deflated, run in itertools.groupby(indices, lambda i: numbers[i] in self.deflated):
            part = pieces.select(chosen := list(run))
            own, report = [numbers[i] for i in chosen], counting_from(progress, done)
            if is_deflated:
                self._inflate_into(own, part, checksum, report)
            else:
                checks = self._move(own, [0] * len(own), part, checksum, report)
                overflowed |= self._accept(own, checks, checksum)
            done += sum(part.sizes)
        return overflowed

    def _inflate_into(
        self, numbers: list[int], pieces: Pieces, checksum: bool, progress: Progress
    ) -> None:
        done = 0
        for number, address, device in zip(numbers, pieces.addresses, pieces.devices):
            for _, start, data in self._inflated(number, checksum):
                if device != NOWHERE:
                    piece = Pieces([address + start], [len(data)], [device])
                    buffers.fill(piece, [data], checksum=False)
                if progress:
                    progress(done := done + len(data))

    def _accept(self, numbers: list[int], checks: list[int], checksum: bool) -> set[int]:
        """Raises for a wrong checksum. Returns the spans whose conversion has overflowed."""
        if checksum and checks != [self.crcs[number] for number in numbers]:
            for number, check in zip(numbers, checks):
                self._check(number, check % OVERFLOWED)
        if max(checks, default=0) < OVERFLOWED:
            return set()
        return {number for number, check in zip(numbers, checks) if check >= OVERFLOWED}

    def _move(
        self,
        numbers: list[int],
        starts: list[int],
        pieces: Pieces,
        checksum: bool,
        progress: Progress,
    ) -> list[int]:
        """Fills each piece from its span, beginning `starts` bytes into that span."""
        request = self._request(numbers, starts, pieces, checksum)
        return request.finish(move(self.source, request.pieces, checksum, progress))

    def _request(
        self, numbers: list[int], starts: list[int], pieces: Pieces, checksum: bool
    ) -> Request:
        pieces.offsets = [self.offsets[number] + start for number, start in zip(numbers, starts)]
        return Request(pieces, lambda checks: checks)

    def extent(self, number: int) -> tuple[int, int]:
        """The start and the end of all that has to be read for a span."""
        return self.offsets[number], self.offsets[number] + self.sizes[number]

    def locate(self, numbers: Iterable[int]) -> None:
        """Confirms the offsets of these spans. A zip's are only guesses until then."""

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
        checksum = checksum and self.has_crcs()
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
        read = self.checking(numbers)
        self.read(read.numbers, read.pieces, True, progress)
        self.locate(numbers)
        self._count_checksums(numbers, tally)
        return sum(read.pieces.sizes)

    def _count_checksums(self, numbers: Sequence[int], tally: Tally) -> None:
        crcs = [self.crcs[n] if self.crcs else None for n in numbers if self.sizes[n]]
        tally.checked += len(crcs) - crcs.count(None)
        tally.unchecked += crcs.count(None)

    def can_share_a_job(self) -> bool:
        return self.source.descriptor is not None and not self.deflated

    def checking(self, numbers: Iterable[int]) -> Read:
        """A read that keeps nothing, of those of the spans in which it can find damage."""
        crcs, deflated = self.crcs, self.deflated
        numbers = [n for n in numbers if (crcs and crcs[n] is not None) or n in deflated]
        sizes, count = list(map(self.sizes.__getitem__, numbers)), len(numbers)
        return Read(self, numbers, Pieces([0] * count, sizes, [NOWHERE] * count))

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

    def has_crcs(self) -> bool:
        return any(crc is not None for crc in self.crcs)

    def _check(self, number: int, crc: int) -> None:
        if self.crcs and self.crcs[number] not in (crc, None):
            raise damaged(self.source.name, f"{self.label(number)} does not match its checksum")


class Read(NamedTuple):
    """The arguments of `Spans.read`."""

    spans: Spans
    numbers: Sequence[int]
    pieces: Pieces


def read_all(reads: Sequence[Read], checksum: bool, progress: Progress = None) -> list[set[int]]:
    """Does each read, and returns their results. Local files share a job of the engine's, so that
    no thread or device waits at the end of one shard for the start of the next."""
    results, done = list[set[int]](), 0
    for start in range(0, len(reads), FILES_PER_JOB):
        group = reads[start : start + FILES_PER_JOB]
        if engine.FILE_BITS and len(group) > 1 and all(r.spans.can_share_a_job() for r in group):
            with contextlib.suppress(EOFError):  # one at a time, they find out which is cut short
                report = counting_from(progress, done)
                results += _read_together(group, engine.FILE_BITS, checksum, report)
        for index, (spans, numbers, pieces) in enumerate(group, start):
            if index == len(results):
                results.append(spans.read(numbers, pieces, checksum, counting_from(progress, done)))
            done += sum(pieces.sizes)
    return results


def _read_together(
    reads: Sequence[Read], bits: int, checksum: bool, progress: Progress
) -> list[set[int]]:
    files: list[Any] = [read.spans.source for read in reads]
    checksum = checksum and any(read.spans.has_crcs() for read in reads)
    ordered = [Read(spans, *_in_order(numbers, pieces)) for spans, numbers, pieces in reads]
    requests = [s._request(list(n), [0] * len(n), pieces, checksum) for s, n, pieces in ordered]
    whole = engine.joined([request.pieces for request in requests])
    starts = ((index << bits) + file.origin for index, file in enumerate(files))
    whole.offsets = [start + at for start, r in zip(starts, requests) for at in r.pieces.offsets]
    descriptors = [file.descriptor for file in files]
    checks = iter(
        engine.move(whole, descriptors, writing=False, checksum=checksum, progress=progress)
    )
    results = []
    for (spans, numbers, _), request in zip(ordered, requests):
        own = request.finish(list(itertools.islice(checks, len(request.pieces.sizes))))
        results.append(spans._accept(list(numbers), own, checksum and spans.has_crcs()))
    return results


def _in_order(numbers: Sequence[int], pieces: Pieces) -> tuple[list[int], Pieces]:
    """The numbers and the pieces of the spans that are not empty, in the file's order."""
    wanted = sorted(itertools.compress(itertools.count(), pieces.sizes), key=numbers.__getitem__)
    return [numbers[i] for i in wanted], pieces.select(wanted)


def regrouped(chunks: Iterable[bytes | memoryview], size: int) -> Iterator[memoryview]:
    """The chunks' bytes in parts of `size`, the last maybe shorter. All parts reuse one buffer."""
    buffer, used = memoryview(bytearray(size)), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while count := min(len(rest), size - used):
            buffer[used : used + count] = rest[:count]
            rest, used = rest[count:], (used + count) % size
            if not used:
                yield buffer
    if used:
        yield buffer[:used]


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
    """Adds `done` to what is reported, for a load's next step, which counts from zero again."""
    return progress and (lambda more: progress(done + more))
