"""Copies of device storages that are made while the caller does something else."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch

from . import buffers, engine, hold_storages, settings
from .checksum import crc32
from .engine import HOST, Pieces
from .extension import core

BATCHED_BYTES = 64 << 10  # less than this is turned into `bytes` sooner by itself than in a job


def padded(size: int) -> int:
    """The room that so many bytes take in a download."""
    return size + -size % 64


class Download:
    """One block with a copy of each piece, which is handed out once, by its storage.

    The copies are queued to pinned memory, and the current streams wait for them. If nothing can
    be pinned, they are made at once.
    """

    def __init__(self, storages: list[torch.UntypedStorage], pieces: Pieces) -> None:
        pieces.offsets = list(accumulate(map(padded, pieces.sizes), initial=0))
        size = 1 << (pieces.offsets.pop() - 1).bit_length()  # so that the pool has such a block
        columns = pieces.addresses, pieces.sizes, pieces.devices, pieces.offsets
        streams, options = engine.current_streams(pieces.devices), settings.current.options
        capture = core.Capture(*columns, size, streams, options, 0, None)
        block = capture if capture.address else core.Lease(size, options)
        if block is not capture:
            engine.move(pieces, None, block.address, writing=True, checksum=False)
        self._block = buffers.memory_at(block.address, size, block)
        self._running = capture if block is capture else None
        self._sources = pieces.origins  # declared after the block, which waits before they go
        self._may_lend = True
        self._places = dict(zip(storages, zip(pieces.offsets, pieces.sizes)))
        self._copies: dict[torch.UntypedStorage, tuple[bytes, int]] = {}
        self._thread: threading.Thread | None = None

    def _wait(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
            self._thread = None
        if self._running:
            self._running.wait()
            for origins in self._sources:
                origins.check()
            # Whoever keeps a part may read it in a forked child.
            self._may_lend, self._running = self._running.pass_to_children(), None

    def take(self, storage: torch.UntypedStorage) -> tuple[bytes, int]:
        """The contents and CRC."""
        self._wait()
        if storage in self._places:
            at, size = self._places[storage]
            if size < BATCHED_BYTES:
                del self._places[storage]
                data = self._block[at : at + size].tobytes()
                return data, crc32(data)
            self.unpin()
        return self._copies.pop(storage)

    def parts(self, storage: torch.UntypedStorage, size: int, step: int) -> Iterator[Any]:
        """The contents, as writable buffers that keep their memory alive."""
        self._wait()
        if storage in self._places:
            at, found = self._places.pop(storage)
            contents: bytes | memoryview = self._block[at : at + found]
        else:
            contents = self._copies.pop(storage)[0]
        if len(contents) != size:
            raise hold_storages.moved()
        parts = buffers.parts_of(contents, step)
        return parts if self._may_lend else map(bytearray, parts)

    def unpin(self) -> None:
        """Turns what has not been handed out into `bytes`, in one job, and lets go of the block."""
        if self._places:
            self._wait()
        if places := self._places:
            start = buffers.address_of(self._block)
            addresses = [start + at for at, _ in places.values()]
            pieces = Pieces(addresses, [size for _, size in places.values()], [HOST] * len(places))
            self._copies, self._places = dict(zip(places, buffers.bytes_of(pieces))), {}
        self._block = memoryview(b"")

    def unpin_in_background(self) -> None:
        """Runs `unpin` on a thread. An error there is dropped: the work stays undone, so the
        caller who needs it does it again, and gets the error."""

        def attempt() -> None:
            with contextlib.suppress(Exception):
                self.unpin()

        self._thread = threading.Thread(target=attempt, name="fastmove-download")
        try:
            self._thread.start()
        except RuntimeError:  # no more threads, or Python is exiting
            self._thread = None


def slices_of(storage: torch.UntypedStorage, size: int, length: int, step: int) -> Iterator[Any]:
    """A large storage's `parts`. The next `length` bytes are on their way while those are used."""

    def start(at: int) -> Download:
        pieces = engine.outgoing([storage], sizes=[size])
        pieces.addresses, pieces.sizes = [pieces.addresses[0] + at], [min(length, size - at)]
        return Download([storage], pieces)

    following = start(0)
    for at in range(0, size, length):
        current = following
        if at + length < size:
            following = start(at + length)
        yield from current.parts(storage, min(length, size - at), step)
