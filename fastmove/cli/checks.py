"""Comparing data with its checksums, a chunk at a time. A mismatch raises ValueError."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from zlib_ng import zlib_ng

from ..formats.listing.symbolic import STEP_BYTES, Blob
from ..formats.listing.tensors import Inline
from ..formats.record.layout import Index, lay_out
from ..formats.torchzip.members import Records
from ..transfer.checksum import crc32


@dataclass
class Tally:
    checked: int = 0  # checksums that match
    unchecked: int = 0  # parts that have none, or whose bytes are not in the file


def _crc(chunks: Iterable[bytes], size: int, part: str) -> int:
    crc = found = 0
    for chunk in chunks:
        crc = crc32(chunk, crc)
        found += len(chunk)
    if found != size:
        raise ValueError(f"{part} needs {size:,} bytes and has {found:,}")
    return crc


def _compare(crc: int, stored: int | None, part: str, tally: Tally) -> None:
    if stored is None:
        tally.unchecked += 1
    elif crc == stored:
        tally.checked += 1
    else:
        raise ValueError(f"{part} does not match its checksum")


def zip_records(records: Records, file: IO[bytes], tally: Tally) -> None:
    ends = [*records.offsets[1:], records.source.measure()]
    for number, (start, size, end) in enumerate(zip(records.offsets, records.sizes, ends)):
        part = f"record {records.names[number]}"
        if records.is_stored(number):
            chunks = Blob(file, start, size).chunks()
        else:
            chunks = _inflated(Blob(file, start, end - start), size, part)
        crc = _crc(chunks, size, part)
        if records.has_checksum(number):
            records.check(number, crc)
            tally.checked += 1
        elif size:
            tally.unchecked += 1


def _inflated(packed: Blob, size: int, part: str) -> Iterator[bytes]:
    inflater = zlib_ng.decompressobj(-15)
    try:
        for chunk in packed.chunks():
            while not inflater.eof and size >= 0:
                if not (data := inflater.decompress(chunk, STEP_BYTES)):
                    break
                chunk = inflater.unconsumed_tail
                size -= len(data)
                yield data
    except zlib_ng.error:  # type: ignore[misc]
        size = -1
    if size:
        raise ValueError(f"{part} does not unpack")


def record_data(
    index: Index, crcs: list[int] | None, file: IO[bytes], start: int, data_start: int, tally: Tally
) -> None:
    sizes = index.inline_sizes()
    offsets, _ = lay_out(sizes, data_start - start)
    tally.unchecked += len(index.outside)
    if crcs is None:
        tally.unchecked += 1 + sum(map(bool, sizes))
        return
    tally.checked += 1  # the graph
    for number, (offset, size) in enumerate(zip(offsets, sizes)):
        if size:
            part = f"storage {number}" + (f" of the record at byte {start:,}" if start else "")
            crc = _crc(Blob(file, data_start + offset, size).chunks(), size, part)
            _compare(crc, crcs[number], part, tally)


def inline(storages: list[Inline], out_of_band: int, tally: Tally) -> None:
    tally.unchecked += out_of_band
    for storage in storages:
        part = f"a storage of {storage.size:,} bytes"
        _compare(_crc(storage.chunks(), storage.size, part), storage.crc, part, tally)
