"""Moving pieces of host memory on the calling thread. csrc/plan.h explains gaps and seals."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._compat import _system
from .memory import Lease, view

_STEP_BYTES = 1 << 20  # so that bytes are checksummed while they are in cache
_NOWHERE = -2
_POLL_S = 0.05
_SEAL_BYTES = 4
_READ_THROUGH_BYTES = 8192  # a shorter gap is read, since a stream's seek may be dear

Call = Callable[[int, int, int], int]  # moves so many bytes between an offset and an address
Crc = Callable[[memoryview, int], int]


def move(
    writing: bool,
    addresses: Sequence[int],
    sizes: Sequence[int],
    devices: Sequence[int],
    offsets: Sequence[int],
    streams: dict[int, int],
    medium: int | Call | None,
    base: int,
    length: int | None,
    gap_contents: int,
    seal_distance: int,
    crc: Crc | None,
    options: Any,
    progress: Callable[[int], object] | None,
    uncached: bool,
    is_private: bool,
    conversions: Sequence[int],
) -> list[int]:
    """Writes or reads the pieces in order, and returns their CRCs, or zeros without `crc`."""
    columns = zip(addresses, sizes, devices, strict=True)
    if any(size and not address and device != _NOWHERE for address, size, device in columns):
        raise ValueError("a storage has a size but no memory")
    crcs = [0] * len(sizes)
    with _as_call(medium, writing) as call:
        step = min(options.chunk_bytes, _STEP_BYTES)
        cursor = _Cursor(call, writing, base, step, gap_contents, progress)
        for i, (address, size, offset) in enumerate(zip(addresses, sizes, offsets, strict=True)):
            if not size:
                continue
            gap = base + offset - cursor.position
            if length is not None or (
                callable(medium) and 0 <= gap <= _READ_THROUGH_BYTES and cursor.done
            ):
                cursor.gap(gap)
            else:
                cursor.jump(base + offset)
            if address and options.huge_pages and not writing:
                _system.advise_huge_pages(address, size)
            crcs[i] = cursor.move(address, size, crc)
            if seal_distance >= 0:
                cursor.gap(seal_distance)
                cursor.seal(crcs[i])
        if length is not None:
            cursor.gap(base + length - cursor.position)
        cursor.flush()
    return crcs


class _Cursor:
    """A position in a medium, which is memory if there is no `call`.

    What is written to a file or a stream is first copied to a buffer. That saves calls, and the
    checksum is of the very bytes that are written, even if another thread changes the tensor.
    """

    def __init__(
        self,
        call: Call | None,
        writing: bool,
        position: int,
        step: int,
        gap_contents: int,
        progress: Callable[[int], object] | None,
    ) -> None:
        self._call, self._writing, self.position, self._step = call, writing, position, step
        self._gap_contents, self._progress = gap_contents, progress
        self._buffer = Lease(step if call else 0, None)
        self._buffered = self.done = 0
        self._polled = time.monotonic()

    def move(self, address: int, size: int, crc: Crc | None = None) -> int:
        """An address of zero stands for zeros, or for bytes that are read and dropped."""
        total, one_step = 0, self._write if self._writing else self._read
        while size:
            count = min(size, self._step - self._buffered)
            arrived = one_step(address, count)
            if crc:
                total = crc(view(arrived, count), total)
            address, size = address and address + count, size - count
            self.position += count
            self.done += count
            if self._buffered == self._step:
                self.flush()
            if self._progress and time.monotonic() - self._polled >= _POLL_S:
                self._progress(self.done)
                self._polled = time.monotonic()
        return total

    def _write(self, address: int, size: int) -> int:
        to = self.position
        if self._call:
            to = self._buffer.address + self._buffered
            self._buffered += size
        if not address:
            ctypes.memset(to, 0, size)
        elif address != to:
            ctypes.memmove(to, address, size)
        return to

    def _read(self, address: int, size: int) -> int:
        if self._call:
            count = self._call(self.position, address or self._buffer.address, size)
            if count < size:
                raise EOFError(self.position + count)
        elif address and address != self.position:
            ctypes.memmove(address, self.position, size)
        return address or (self._buffer.address if self._call else self.position)

    def flush(self) -> None:
        if self._call and self._buffered:
            self._call(self.position - self._buffered, self._buffer.address, self._buffered)
            self._buffered = 0

    def jump(self, position: int) -> None:
        self.flush()
        self.position = position

    def gap(self, size: int) -> None:
        if size < 0:
            raise ValueError("pieces overlap or are out of order")
        self.move(self._gap_contents, size)
        if self._gap_contents:
            self._gap_contents += size

    def seal(self, crc: int) -> None:
        seal = ctypes.c_uint32.__ctype_le__(crc)
        self.move(ctypes.addressof(seal), _SEAL_BYTES)
        if self._gap_contents:
            self._gap_contents += _SEAL_BYTES


@contextlib.contextmanager
def _as_call(medium: int | Call | None, writing: bool) -> Iterator[Call | None]:
    """A descriptor gets its position back, which the file object that owns it has remembered."""
    if not isinstance(medium, int):
        yield medium
        return
    with io.FileIO(medium, "w" if writing else "r", closefd=False) as file:
        position = file.tell()
        try:
            yield functools.partial(_through, file, file.write if writing else file.readinto)
        finally:
            file.seek(position)


def _through(file: io.FileIO, method: Any, offset: int, address: int, size: int) -> int:
    file.seek(offset)
    done = 0
    while done < size and (count := method(view(address + done, size - done))):
        done += count
    if done < size and file.writable():
        raise OSError("the file took no more data")
    return done
