"""Reading elements into memory of another dtype.

The engine converts whole spans among the common floats as it reads. torch converts all else, a few
megabytes at a time.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..errors import listed
from ..transfer import buffers
from ..transfer.engine import CONVERSIONS, HOST, Pieces, Progress
from ..transfer.spans import BATCH_BYTES, Read, Spans, counting_from, read_all

_MOST_NAMED = 10  # each name may take a search through the object


class Cast(NamedTuple):
    """The bytes from `start` to `end` of a span, and where their elements go."""

    number: int
    start: int
    end: int
    source: torch.dtype
    target: torch.dtype
    address: int
    device: int


def copy_overflows(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Copies one flat tensor into another. Returns whether a finite value did not fit."""
    step = BATCH_BYTES // max(source.element_size(), target.element_size())
    if source.numel() > step:
        return any([*map(copy_overflows, source.split(step), target.split(step))])
    target.copy_(source)
    return has_overflowed(source, target)


def has_overflowed(source: torch.Tensor, target: torch.Tensor) -> bool:
    if not (source.numel() and may_overflow(source.dtype, target.dtype)) or target.is_meta:
        return False
    if target.element_size() == 1:  # torch clips some of these types at their largest value
        wide = source.double()
        return bool((wide.isfinite() & (wide.abs() > torch.finfo(target.dtype).max)).any())
    if all(map(math.isfinite, target.aminmax())):  # which needs no temporary tensors
        return False
    return bool((source.double().isfinite() & ~target.double().isfinite()).any())


@functools.cache
def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    are_floats = source.is_floating_point and target.is_floating_point
    return are_floats and torch.finfo(source).max > torch.finfo(target).max


def overflow_message(names: Iterable[str], count: int, dtype: torch.dtype) -> str:
    """Only the first few of the `count` names are asked for."""
    some = list(itertools.islice(names, _MOST_NAMED))
    more = f" and {count - len(some):,} more" if count > len(some) else ""
    return (
        f"{listed(some)}{more} had finite values that are too large for {dtype}, and are now "
        "infinite, NaN or clipped. Choose a dtype with a wider range."
    )


class ConvertingRead:
    """A read in which some of the pieces get another dtype than their spans have."""

    def __init__(self, spans: Spans, numbers: Sequence[int], pieces: Pieces) -> None:
        self.plain = Read(spans, numbers, pieces)  # all that the engine does by itself
        self.casts: list[Cast] = []

    def convert(self, index: int, source: torch.dtype, target: torch.dtype) -> None:
        """Has a piece, which takes all of its span or is empty, converted as it is read. If the
        engine cannot do that, the piece is emptied and a `Cast` takes its place."""
        spans, numbers, pieces = self.plain
        if not pieces.conversions:
            pieces.sizes, pieces.conversions = list(pieces.sizes), [0] * len(pieces.sizes)
        number, size = numbers[index], pieces.sizes[index] // target.itemsize * source.itemsize
        conversion = CONVERSIONS.get((source, target))
        if conversion and size == spans.sizes[number] and number not in spans.deflated:
            pieces.sizes[index], pieces.conversions[index] = size, conversion
        elif size:
            where = pieces.addresses[index], pieces.devices[index]
            self.casts.append(Cast(number, 0, size, source, target, *where))
            pieces.sizes[index] = 0


def read_converting(
    reads: list[ConvertingRead], checksum: bool, progress: Progress
) -> list[set[int]]:
    """Returns, for each read, the spans in which a finite value has become infinite."""
    overflows, done = read_all([read.plain for read in reads], checksum, progress), 0
    if any(read.casts for read in reads):
        done = sum(sum(read.plain.pieces.sizes) for read in reads)
    for read, overflowed in zip(reads, overflows):
        spans = read.plain.spans
        overflowed |= _read_casts(spans, read.casts, checksum, counting_from(progress, done))
        done += sum(spans.sizes[number] for number in {cast.number for cast in read.casts})
    return overflows


def _read_casts(
    spans: Spans, casts: Iterable[Cast], checksum: bool, progress: Progress
) -> set[int]:
    """Streams each span once through a host buffer, and converts the ranges that the casts want.

    A cast is `waiting` until the stream reaches its start, and `active` until it passes its end.
    The host converts, so a device needs no room and no kernel. Returns the spans in which a finite
    value has become infinite.
    """
    overflowed = set()
    waiting: dict[int, list[Cast]] = {}
    for cast in sorted(casts, key=lambda cast: -cast.start):
        waiting.setdefault(cast.number, []).append(cast)
    outbox, active, done = _Outbox(), list[Cast](), 0
    for number, start, data in spans.parts(sorted(waiting), checksum) if waiting else ():
        end, base = start + len(data), buffers.address_of(data)
        while waiting[number] and waiting[number][-1].start < end:
            active.append(waiting[number].pop())
        for cast in active:
            width, new_width = cast.source.itemsize, cast.target.itemsize
            last, step = min(cast.end, end), BATCH_BYTES // new_width * width
            for first in range(max(cast.start, start), last, step):
                count = min(last - first, step) // width
                address = cast.address + (first - cast.start) // width * new_width
                if cast.device != HOST:
                    address = outbox.reserve(address, count * new_width, cast.device)
                source = _elements(base + first - start, count, cast.source)
                if copy_overflows(source, _elements(address, count, cast.target)):
                    overflowed.add(number)
        active = [cast for cast in active if cast.end > end]
        done += len(data)
        if progress:
            progress(done)
    outbox.send()
    return overflowed


def _elements(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(buffers.memory_at(address, count * dtype.itemsize), dtype=dtype)


class _Outbox:
    """Collects bytes for devices, so that they go in batches."""

    def __init__(self) -> None:
        self._buffer: memoryview | None = None
        self._pieces, self._used = Pieces(), 0
        self._views: list[memoryview] = []

    def reserve(self, address: int, size: int, device: int) -> int:
        """Returns a place on the host for bytes that `send` will copy to the device's `address`."""
        self._buffer = self._buffer or buffers.scratch(BATCH_BYTES)
        if self._used + size > BATCH_BYTES:
            self.send()
        self._views.append(self._buffer[self._used : self._used + size])
        self._used += size + -size % 16
        self._pieces.addresses.append(address)
        self._pieces.sizes.append(size)
        self._pieces.devices.append(device)
        return buffers.address_of(self._views[-1])

    def send(self) -> None:
        if self._views:
            buffers.fill(self._pieces, self._views, checksum=False)
        self._pieces, self._views, self._used = Pieces(), [], 0
