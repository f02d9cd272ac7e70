"""Reading elements into memory of another dtype, a few megabytes at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from ..transfer import buffers
from ..transfer.engine import HOST, Pieces, Progress
from ..transfer.spans import BATCH_BYTES, Spans
from .selection import listed


class Cast(NamedTuple):
    """The bytes from `start` to `end` of a span, and where their elements go."""

    number: int
    start: int
    end: int
    source: torch.dtype
    target: torch.dtype
    address: int
    device: int


def convert(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Copies one flat tensor into another. Returns whether a finite value has become infinite."""
    step = BATCH_BYTES // max(source.element_size(), target.element_size())
    if source.numel() > step:
        return any([*map(convert, source.split(step), target.split(step))])
    target.copy_(source)
    if not (source.numel() and _may_overflow(source.dtype, target.dtype)) or target.is_meta:
        return False
    if target.element_size() > 1 and all(map(math.isfinite, target.aminmax())):  # the quick way
        return False
    return bool((source.double().isfinite() & ~target.double().isfinite()).any())


@functools.cache
def _may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    are_floats = source.is_floating_point and target.is_floating_point
    return are_floats and torch.finfo(source).max > torch.finfo(target).max


def overflow_message(names: Collection[str], dtype: torch.dtype) -> str:
    return (
        f"{listed(names)} had finite values that are too large for {dtype}, and are now infinite "
        "or NaN. Choose a dtype with a wider range."
    )


def read_casts(spans: Spans, casts: Iterable[Cast], checksum: bool, progress: Progress) -> set[int]:
    """Each span is read once, whole. The host converts, so a device needs no room and no kernel.
    Returns the spans in which a finite value has become infinite."""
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
                    address = outbox.room(address, count * new_width, cast.device)
                source = _elements(base + first - start, count, cast.source)
                if convert(source, _elements(address, count, cast.target)):
                    overflowed.add(number)
        active = [cast for cast in active if cast.end > end]
        done += len(data)
        if progress:
            progress(done)
    outbox.send()
    return overflowed


def _elements(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(buffers.view_of(address, count * dtype.itemsize), dtype=dtype)


class _Outbox:
    """Collects bytes for devices, so that they go in batches."""

    def __init__(self) -> None:
        self._buffer: memoryview | None = None
        self._pieces, self._used = Pieces(), 0
        self._views: list[memoryview] = []

    def room(self, address: int, size: int, device: int) -> int:
        """Where on the host to put the bytes that are meant for this address."""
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
