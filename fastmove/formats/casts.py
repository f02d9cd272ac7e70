"""Reading elements into memory of another dtype, a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..transfer import buffers
from ..transfer.engine import HOST, Pieces, Progress
from .spans import BATCH_BYTES, Spans


class Cast(NamedTuple):
    """The bytes from `start` to `end` of a span, and where their elements go."""

    number: int
    start: int
    end: int
    source: torch.dtype
    target: torch.dtype
    address: int
    device: int


def read_casts(spans: Spans, casts: Iterable[Cast], checksum: bool, progress: Progress) -> None:
    """Each span is read once, whole. The host converts, so a device needs no room and no kernel."""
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
                _elements(address, count, cast.target).copy_(source)
        active = [cast for cast in active if cast.end > end]
        done += len(data)
        if progress:
            progress(done)
    outbox.send()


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
