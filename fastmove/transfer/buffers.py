"""Storages to and from Python buffers, one each."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from .._compat import _torch
from . import engine, hold_storages, settings
from .checksum import crc32
from .engine import HOST, Pieces
from .extension import core

# malloc reuses blocks up to this size. Those are seldom fresh pages, and without page faults to
# share out, one thread has filled them sooner than several.
SMALL_BYTES = 32 << 20
HUGE_PAGE_BYTES = 2 << 20
_THREADED_CRC_BYTES = 4 << 20


def new_bytes(size: int) -> tuple[bytes, int]:
    """An unfilled `bytes` and its address. Fill all of it before anyone else sees it."""
    return core.new_bytes(size, settings.current.options)


def memory_at(address: int, size: int, owner: object = None) -> memoryview:
    return memoryview(core.Span(address, size, owner)).cast("B")


def scratch(size: int) -> memoryview:
    """Host memory from the pool, which returns to it with the last view."""
    lease = core.Lease(size, settings.current.options)
    return memory_at(lease.address, size, lease)


def as_bytes_view(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    if not view.c_contiguous:
        view = memoryview(view.tobytes())
    return view.cast("B") if view.nbytes else memoryview(b"")


def warming(storage: torch.UntypedStorage, in_background: bool) -> object:
    """Gets a new host storage ready for being filled, for as long as the result is kept.

    Page faults cost several times the copy. So it asks for huge pages, and `in_background` takes
    the faults on another thread. That pays while the caller is reading chunks and checking them.
    """
    size, chosen = storage.nbytes(), settings.current
    if size < HUGE_PAGE_BYTES or storage.device != engine.CPU:
        return None
    if not in_background:
        chosen = dataclasses.replace(chosen, threads=1)
    return core.Warming(storage.data_ptr(), size, storage, chosen.options)


def copy_of(storage: torch.UntypedStorage) -> tuple[bytes, int]:
    """The contents and CRC of a host storage."""
    size = storage.nbytes()
    if size >= _THREADED_CRC_BYTES:
        return copies_of([storage])[0]
    engine.await_pinned([storage])
    data, _ = new_bytes(size)
    core.copy_out(storage, data)
    return data, crc32(data)


def copies_of(storages: Sequence[torch.UntypedStorage]) -> list[tuple[bytes, int]]:
    """The contents and CRC of each storage, on any device, copied in one batch."""
    return hold_storages.holding(storages, lambda: bytes_of(engine.outgoing(storages)))


def bytes_of(pieces: Pieces) -> list[tuple[bytes, int]]:
    fresh = list(map(new_bytes, pieces.sizes))
    crcs = engine.copy(pieces, [address for _, address in fresh], outward=True, checksum=True)
    return [(data, crc) for (data, _), crc in zip(fresh, crcs)]


def host_chunks(storage: torch.UntypedStorage, size: int, step: int) -> Iterator[bytearray]:
    """Copies of a host storage's consecutive parts. The storage may move between two of them."""

    def copy(start: int) -> bytearray:
        address = storage.data_ptr()
        if storage.nbytes() != size:
            raise hold_storages.moved()
        if not address:
            raise ValueError("a storage has a size but no memory")
        chunk = bytearray(core.Span(address + start, min(step, size - start), None))
        if (storage.data_ptr(), storage.nbytes()) != (address, size):
            raise hold_storages.moved()
        return chunk

    engine.await_pinned([storage])
    for start in range(0, size, step):
        yield hold_storages.holding([storage], functools.partial(copy, start))


def parts_of(block: bytes | memoryview, step: int) -> Iterator[Any]:
    """Writable buffers over a block that nobody else has. Each keeps the block alive."""
    address, size = address_of(block), len(block)
    return (core.Span(address + at, min(step, size - at), block) for at in range(0, size, step))


def references(box: list[Any]) -> int:
    """How many references there are to the only item of a list, with the list's own.

    The item passes through no frame, so no version of Python and no profiler adds to the one
    reference that `map` holds while it asks.
    """
    return next(map(sys.getrefcount, box)) - 1


def free(chunk: bytearray | pickle.PickleBuffer) -> None:
    """Empties a chunk, and gives its whole block back for the next one to use.

    `clear` alone shrinks a bytearray in place, and what it leaves is too small for the next chunk.
    Once the contents no longer start at the block's start, it takes a new block instead.
    """
    if isinstance(chunk, bytearray):
        del chunk[:1]
        chunk.clear()
    else:
        chunk.release()


def crc_of(buffer: bytes | memoryview) -> int:
    """The buffer's CRC, computed on several threads if the buffer is large."""
    if len(buffer) < _THREADED_CRC_BYTES:
        return crc32(buffer)
    pieces = Pieces()
    pieces.add_buffer(buffer)
    return engine.copy(pieces, pieces.addresses, outward=True, checksum=True)[0]


def expose(pieces: Pieces, checksum: bool) -> tuple[list[memoryview], list[int]]:
    """A view and a CRC of each piece. Host pieces are aliased, and the others share one copy."""
    remote = [i for i, device in enumerate(pieces.devices) if device != HOST]
    addresses = list(pieces.addresses)
    owners: list[object] = [pieces] * len(addresses)
    if remote:
        starts = list(accumulate((-(-pieces.sizes[i] // 64) * 64 for i in remote), initial=0))
        lease = core.Lease(starts.pop(), settings.current.options)
        for i, start in zip(remote, starts):
            addresses[i], owners[i] = lease.address + start, lease
    crcs = engine.copy(pieces, addresses, outward=True, checksum=checksum)
    return list(map(memory_at, addresses, pieces.sizes, owners)), crcs


def check_not_moved(views: Sequence[memoryview]) -> None:
    """Raises if a buffer aliases a tensor whose memory has moved since it was pickled."""
    owners = {id(owner): owner for owner in map(_owner_of, views) if isinstance(owner, Pieces)}
    if not all(origins.still_hold() for pieces in owners.values() for origins in pieces.origins):
        raise pickle.UnpicklingError(
            "the out-of-band buffers alias tensors that have since been resized or moved to shared "
            "memory, as queue.put does. Call share_memory_() before pickling them."
        )


def is_live(view: memoryview) -> bool:
    """Whether a buffer still aliases a tensor, which may since have changed, as NumPy's do."""
    return isinstance(_owner_of(view), Pieces)


def _owner_of(view: memoryview) -> object:
    exporter: object = view
    while isinstance(exporter, memoryview):
        exporter = exporter.obj
    return getattr(exporter, "owner", None)


def fill(pieces: Pieces, views: Sequence[bytes | memoryview], checksum: bool) -> list[int]:
    """Copies each view into its piece, which has the same size."""
    return engine.copy(pieces, list(map(core.address_of, views)), outward=False, checksum=checksum)


class Uploads:
    """Fills storages one at a time. A small upload is only queued, on the current stream."""

    def __init__(self) -> None:
        self._uploader: core.Uploader | None = None
        self._ordinals: dict[torch.device, int | None] = {}

    def fill(
        self, storage: torch.UntypedStorage, data: bytes | memoryview, checksum: bool, at: int = 0
    ) -> int:
        place, address, size = storage.device, storage.data_ptr() + at, len(data)
        if (device := self._ordinals.get(place)) is None:
            device = self._ordinals[place] = engine.ordinal(place)
        assert device is not None
        if size > (SMALL_BYTES if device == HOST else settings.current.chunk_bytes):
            return fill(Pieces([address], [size], [device]), [data], checksum)[0]
        if size and device != HOST:
            if self._uploader is None:
                self._uploader = core.Uploader(settings.current.options)
            stream = _torch.current_stream(device)
            self._uploader.push(device, stream, address, core.address_of(data), size)
        elif size and type(data) is bytes:
            core.copy_to(address, data)
        elif size:
            memory_at(address, size)[:] = data
        return crc32(data) if checksum else 0

    def finish(self) -> None:
        """Completes the queued uploads, after which the storages are safe on any stream."""
        uploader, self._uploader = self._uploader, None
        if uploader is not None:
            uploader.finish()


def address_of(buffer: Any) -> int:
    return core.address_of(buffer)
