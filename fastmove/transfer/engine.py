"""Describes storages to the engine, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, product
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .._compat import _torch
from . import segments, settings
from .extension import core
from .hold_storages import Origins, moved

HOST = -1
NOWHERE = -2  # the device of a piece that is read only for its checksum. Its address is zero.
OVERFLOWED = 1 << 32  # added to a piece's CRC if its conversion made a finite value infinite
CPU = torch.device("cpu")
_IDLE = "fastmove_is_idle"  # an attribute of a storage
_FAULTED_BY_MALLOC_BYTES = 16 << 10  # its headers lie on many of the pages of such blocks

Medium = int | list[int] | Callable[[int, int, int], int] | None
Progress = Callable[[int], object] | None

NAME, MAX_THREADS = core.NAME, core.MAX_THREADS
# In a medium of several files, file i starts at i << FILE_BITS. None on the pure engine.
FILE_BITS: int | None = core.FILE_BITS
_PRECISIONS = [getattr(torch, name) for name in core.PRECISIONS]
# The number of each change of dtype that the engine can make while it reads. Zero is none.
CONVERSIONS = {
    pair: n for n, pair in enumerate(product(_PRECISIONS, _PRECISIONS)) if len(set(pair)) > 1
}
# None on the pure engine. unpickling/opcodes/scan.py gives its result a shape.
scan_pickle: Callable[[bytes, bool], tuple[Any, ...]] | None = core.scan
only_for, latest_refusal = core.only_for, core.latest_refusal
bare = core.bare  # the native path for bare tensors, or None on the pure engine
# None there too, and on a torch that lacks the C calls for it.
allocate_tensors = bare.allocate if bare and bare.has_shim() else None


@dataclass
class Pieces:
    """Runs of bytes in host or device memory, as columns. `offsets` place them in a medium."""

    addresses: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    devices: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)
    # Those of the pieces that are live storages. `move` checks that they have stayed in place.
    origins: tuple[Origins, ...] = ()
    conversions: list[int] = field(default_factory=list)  # for all or none. Sizes are the medium's.

    def add_buffer(self, buffer: Any) -> None:
        view = memoryview(buffer)
        self.addresses.append(core.address_of(view))
        self.sizes.append(view.nbytes)
        self.devices.append(HOST)
        self.owners.append(view)

    def select(self, indices: Sequence[int]) -> Pieces:
        """Some of the pieces, without their offsets."""
        columns = self.addresses, self.sizes, self.devices
        addresses, sizes, devices = ([column[i] for i in indices] for column in columns)
        conversions = self.conversions and [self.conversions[i] for i in indices]
        return Pieces(addresses, sizes, devices, [], [self.owners], self.origins, conversions)

    def __add__(self, other: Pieces) -> Pieces:
        return joined([self, other])


def joined(parts: Sequence[Pieces]) -> Pieces:
    whole, converts = Pieces(), any(part.conversions for part in parts)
    for part in parts:
        whole.addresses += part.addresses
        whole.sizes += part.sizes
        whole.devices += part.devices
        whole.offsets += part.offsets
        whole.owners.append(part.owners)
        whole.origins += part.origins
        if converts:
            whole.conversions += part.conversions or [0] * len(part.sizes)
    return whole


def ordinal(device: torch.device) -> int | None:
    """The engine's number for a device, or None if torch has to make the copies."""
    if device == CPU or device.type == "cpu":  # comparing is far cheaper than asking for the type
        return HOST
    if device.type == "cuda" and drives_cuda():
        return device.index
    return None


def drives_cuda() -> bool:
    return settings.current.copy != "torch" and not torch.version.hip and not driver_info()[0]


def driver_info() -> tuple[str, int]:
    """Why the driver is unusable (or ""), and its version."""
    return core.driver_info()


class CopyCounts(NamedTuple):
    """The engine's calls of the driver."""

    batches: int = 0  # launches of the kernel
    refused: int = 0  # launches that had to be single copies instead: see `latest_refusal`
    singles: int = 0

    @staticmethod
    def since(earlier: tuple[int, ...] = (0, 0, 0)) -> CopyCounts:
        return CopyCounts(*(now - then for now, then in zip(core.copy_counts(), earlier)))


def current_streams(devices: Iterable[int]) -> dict[int, int]:
    return {d: torch.cuda.current_stream(d).cuda_stream for d in set(devices) if d >= 0}


def outgoing(
    storages: Sequence[torch.UntypedStorage],
    places: list[torch.device] | None = None,
    sizes: list[int] | None = None,
) -> Pieces:
    """The storages' bytes as they are after the work queued so far. Meta storages have none.

    Call it, and move the result, inside `hold_storages.holding`. A caller that has asked each
    storage for its device can pass those on, and the sizes that it has planned with, to be checked.
    """
    storages = list(storages)
    places = places or devices_of(storages)
    ordinals = {place: ordinal(place) for place in set(places)}
    if CPU in ordinals:
        await_pinned(s for s, place in zip(storages, places) if place == CPU)
    if None in ordinals.values():
        sizes = None
        for i, place in enumerate(places):
            if ordinals[place] is None:
                storages[i] = torch.UntypedStorage() if place.type == "meta" else storages[i].cpu()
    numbers = {place: HOST if number is None else number for place, number in ordinals.items()}
    origins = Origins.of(storages)
    if sizes and sizes != origins.sizes:
        raise moved()
    devices = list(map(numbers.__getitem__, places))
    return Pieces(origins.addresses, origins.sizes, devices, owners=[storages], origins=(origins,))


def devices_of(storages: Iterable[torch.UntypedStorage]) -> list[torch.device]:
    """Equal neighbours are one object, which is quicker to look up."""
    devices: list[torch.device] = []
    for device, run in groupby(map(attrgetter("device"), storages)):
        devices += [device] * len(list(run))
    return devices


def mark_idle(storage: torch.UntypedStorage) -> None:
    """Promises that no stream will ever copy into this host storage. A thread that saves it then
    leaves torch's streams alone: to wait for one would break another thread's graph capture."""
    setattr(storage, _IDLE, True)


def await_pinned(storages: Iterable[torch.UntypedStorage]) -> None:
    """Waits for the current streams if they may still be copying into one of these."""
    if not (torch.cuda.is_initialized() or torch.xpu.is_initialized()):
        return
    storages = [storage for storage in storages if not hasattr(storage, _IDLE)]
    if storages and torch.xpu.is_initialized():
        for index in range(torch.xpu.device_count()):
            torch.xpu.current_stream(index).synchronize()
    if not torch.cuda.is_initialized():
        return
    if drives_cuda():
        pinned = core.any_pinned([storage.data_ptr() for storage in storages])
    else:
        probe = torch.empty(0, dtype=torch.uint8, device=CPU)  # a storage's own is_pinned warns
        pinned = any(probe.set_(storage).is_pinned() for storage in storages)
    for index in range(torch.cuda.device_count() if pinned else 0):
        # Asking for the stream of a device without a context would create one.
        if _torch.has_context(index):
            torch.cuda.current_stream(index).synchronize()


def move(
    pieces: Pieces,
    medium: Medium = None,
    base: int = 0,
    length: int | None = None,
    *,
    writing: bool,
    checksum: bool,
    gaps: bytes | None = None,
    seal_distance: int = -1,
    progress: Progress = None,
    uncached: bool = False,
    is_private: bool = False,
) -> list[int]:
    """Moves the pieces to or from `base` plus their offsets, and returns their CRCs.

    The medium is memory, a file descriptor, a list of those to read, or a stream's callback. With a
    `length`, the bytes between the pieces are moved too: csrc/plan.h explains `gaps` and
    `seal_distance`. `uncached` says that the page cache would be of no use to what is written, and
    `is_private` that the file is new and nobody else has it open, so that it may be mapped.
    """
    # Before a copy to memory, no callback has had a chance to move them.
    for origins in () if writing and medium is None else pieces.origins:
        origins.check()
    crcs = core.move(
        writing,
        pieces.addresses,
        pieces.sizes,
        pieces.devices,
        pieces.offsets,
        current_streams(pieces.devices),
        medium,
        base,
        length,
        core.address_of(gaps) if gaps else 0,
        seal_distance,
        core.crc() if checksum else None,
        settings.current.options,
        progress,
        uncached,
        is_private,
        pieces.conversions,
    )
    for origins in pieces.origins:
        origins.check()
    return crcs


def copy(pieces: Pieces, addresses: list[int], *, outward: bool, checksum: bool) -> list[int]:
    """Copies each piece to its address in host memory if `outward`, and else from there.

    A piece that is copied onto itself is only checksummed.
    """
    pieces.offsets = addresses  # memory is the medium that starts at address zero
    return move(pieces, writing=outward, checksum=checksum)


def warm_heap(sizes: Iterable[int]) -> object:
    """Keep the result while host storages of these sizes are allocated."""
    return core.HeapWarming(sum([size for size in sizes if size <= _FAULTED_BY_MALLOC_BYTES]))


def empty_cache() -> None:
    """Releases the pooled pinned, staging and shared memory that is not in use."""
    core.empty_pool()
    segments.empty_pool()


def pool_usage() -> tuple[int, int, int]:
    """Bytes that are pinned, their peak since `empty_cache`, and bytes that are pageable."""
    return core.pool_usage()
