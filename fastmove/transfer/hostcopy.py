"""Host copies of storages as they are now.

GPU data goes to one pinned block from the pool, so the host need not wait. If that much cannot be
pinned, it is copied through the ring, and the call blocks.

A reference to a storage does not hold its block. After `storage.resize_(0)`, as FSDP calls it,
torch's allocator hands the block to other work on the block's own stream, which need not wait for
the copy. `record_stream` would prevent that, but it asserts on foreign memory, and its mark makes
a forked child abort when it frees the block. So the first copy that is left running wraps
`UntypedStorage.resize_`, which from then on waits for the copies that read its storage.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Container, Sequence
from typing import Any

import torch

from .._compat import _system
from . import buffers, engine, hold_storages, segments, settings
from .boxes import Box, outgoing
from .engine import HOST, Pieces
from .extension import core

_Storages = set[torch.UntypedStorage]

_started: set[weakref.ref[HostCopy]] = set()  # the copies from devices
_kept_over_a_fork: dict[int, list[_Storages]] = {}  # by the process that forks


def packed(pieces: Pieces) -> int:
    """Gives the pieces consecutive offsets, and returns their end. A piece under 4 KiB is aligned
    only as its elements may need, or padding would outweigh many tiny tensors."""
    end, offsets = 0, pieces.offsets
    for size in pieces.sizes:
        if end % 64:
            end += -end % (64 if size >= 4096 else min(size & -size, 16) or 1)
        offsets.append(end)
        end += size
    return end


class HostCopy:
    """Host storages are copied at once. Device storages are copied in stream order, to pinned
    memory, while the caller goes on. The memory returns to the pool with the last reference."""

    def __init__(
        self,
        storages: Sequence[torch.UntypedStorage],
        deferred: Container[object] = (),
        boxes: Sequence[Box] | None = None,
        is_shared: bool = False,
    ) -> None:
        """The current streams do not wait for the `deferred` storages until `hold_back`.

        With `boxes` there is a copy of each of those instead. Any with gaps is gathered at once.
        If `is_shared`, all the copies go to one segment, and not to the pool.
        """
        hold_storages.holding(storages, lambda: self._start(storages, deferred, boxes, is_shared))

    def _start(
        self,
        storages: Sequence[torch.UntypedStorage],
        deferred: Container[object],
        boxes: Sequence[Box] | None,
        is_shared: bool,
    ) -> None:
        """Queues the device storages' copies, the deferred ones last, and then copies the host's.
        If no memory can be pinned, the device storages are copied along with the host's, and it
        blocks."""
        live = outgoing(storages, boxes)
        if boxes is not None:
            storages = [storages[box.storage] for box in boxes]
        options = settings.current.options
        self._sizes = live.sizes
        self._addresses = [0] * len(live.sizes)
        self._process = os.getpid()
        # Declared first, so that it has waited for its copies before their sources are freed.
        self._capture: core.Capture | None = None
        self._sources: _Storages = set()  # until the copy has been waited for
        self._is_spoilt = False
        self._lease: core.Lease | None = None
        self._pinned: list[int] = []
        self.segment: segments.Segment | None = None
        self.ticket: segments.Descriptor | None = None

        self._devices, indices = set(live.devices) - {HOST}, range(len(live.sizes))
        local = [i for i in indices if live.devices[i] == HOST] if HOST in live.devices else []
        remote = [i for i in indices if live.devices[i] != HOST] if local else list(indices)
        if later := [i for i in remote if storages[i] in deferred] if deferred else []:
            remote = [i for i in remote if storages[i] not in deferred] + later
        on_devices = live.select(remote) if local or later else live
        on_host = live.select(local) if remote else live
        device_bytes, host_bytes = packed(on_devices), packed(on_host)
        self._pinned_bytes = device_bytes
        # What may be pinned comes first, in whole pages.
        host_start = segments.rounded_up(device_bytes) if remote else 0
        if is_shared:
            self.segment, self.ticket = segments.claim(host_start + host_bytes)
        mapping = self.segment.mapping if self.segment else None
        if remote and self._capture_into(mapping, on_devices, device_bytes, len(later)):
            assert self._capture
            self._sources, self._pinned = {storages[i] for i in remote if live.sizes[i]}, remote
            self._place(remote, self._capture.address, on_devices)
            _guard_resizing()
            _started.add(weakref.ref(self, _started.discard))
            for origins in live.origins:
                origins.check()
            host_start *= is_shared
        elif remote:  # nothing can be pinned, so they pass through the ring now
            on_host.offsets = [host_start + offset for offset in on_host.offsets]
            local, on_host = remote + local, on_devices + on_host
            host_start, host_bytes = 0, host_start + host_bytes
        if local:
            self._lease = None if mapping else core.Lease(host_bytes, options)
            address = (mapping or self._lease).address + host_start  # type: ignore[union-attr]
            engine.move(on_host, None, address, writing=True, checksum=False)
            self._place(local, address, on_host)

    def _capture_into(
        self, mapping: core.Mapping | None, pieces: Pieces, size: int, deferred: int
    ) -> bool:
        """Queues the copies from the devices. Returns False if no memory could be pinned."""
        columns = pieces.addresses, pieces.sizes, pieces.devices, pieces.offsets
        streams, options = engine.current_streams(pieces.devices), settings.current.options
        capture = core.Capture(*columns, size, streams, options, deferred, mapping)
        self._capture = capture if capture.address else None
        return self._capture is not None

    def places_in_segment(self) -> tuple[list[int], list[int]]:
        """The offset and the size of each copy."""
        assert self.segment
        start = self.segment.mapping.address
        return [address - start for address in self._addresses], self._sizes

    def _place(self, indices: list[int], base: int, pieces: Pieces) -> None:
        addresses = self._addresses
        for index, offset in zip(indices, pieces.offsets):
            addresses[index] = base + offset

    @property
    def is_copying(self) -> bool:
        """Whether copies were left running, in this process, and have not been waited for."""
        return bool(self._sources) and os.getpid() == self._process

    def hold_back(self) -> None:
        """Makes later work on the current streams wait for the whole copy. The host does not."""
        if self._capture is not None:
            self._capture.hold_back(engine.current_streams(self._devices))

    def shareable(self, with_children: bool) -> set[int]:
        """The numbers of the copies that can serve as the memory of ordinary CPU tensors.

        A pinned one has to lie within one registration, or torch could not copy it to a device.
        `with_children`, it has to be there in a forked child too, which this arranges if it can.
        Each fork then copies all of it.
        """
        numbers, capture = {i for i, size in enumerate(self._sizes) if size}, self._capture
        if capture is None:
            return numbers
        passed = not with_children or capture.pass_to_children()
        return numbers - {
            i
            for i in self._pinned
            if not passed
            or capture.contiguous_from(self._addresses[i] - capture.address) < self._sizes[i]
        }

    def wait(self) -> None:
        if self._capture is None:
            return
        if os.getpid() != self._process:
            raise RuntimeError("a snapshot of GPU tensors cannot be used in a forked child")
        self._finish()
        if self._is_spoilt:
            raise RuntimeError(
                "an extension freed a storage while a snapshot was copying it, so the snapshot may "
                "be wrong and cannot be used. Call snapshot.wait(), or the future's result(), "
                "before that code runs."
            )

    def _finish(self) -> None:
        assert self._capture
        self._capture.wait()
        sources = self._sources
        # Asked again afterwards, because `resize_` lets go of the sources before it frees one.
        if not all(map(torch.UntypedStorage.nbytes, sources)) and self._sources:
            self._is_spoilt = True
        self._sources = set()

    def upload(self, pieces: Pieces) -> list[int]:
        """Fills the device pieces whose offsets are addresses in pinned memory, straight from
        there. Returns the indices of the others. The copy must be complete."""
        indices = range(len(pieces.sizes))
        if self._capture is None or max(pieces.devices, default=HOST) == HOST:
            return list(indices)
        start, rest = self._capture.address, list[int]()
        offsets = [address - start for address in pieces.offsets]
        devices, conversions = list(pieces.devices), pieces.conversions or [0] * len(offsets)
        for i, offset, device, conversion in zip(indices, offsets, devices, conversions):
            if conversion or device < 0 or not 0 <= offset < self._pinned_bytes:
                rest.append(i)
                devices[i], offsets[i] = HOST, 0
        streams, options = engine.current_streams(devices), settings.current.options
        self._capture.upload(pieces.addresses, pieces.sizes, devices, offsets, streams, options)
        return rest

    def pieces(self) -> Pieces:
        """The copies, once they are complete."""
        self.wait()
        count = len(self._sizes)
        return Pieces(list(self._addresses), list(self._sizes), [HOST] * count, owners=[self])


def _running() -> list[HostCopy]:
    return [copy for ref in _started.copy() if (copy := ref()) and copy.is_copying]


@functools.cache
def _guard_resizing() -> torch.library.Library:
    """Compiled code resizes through an operator, whose new kernel lasts as long as the result."""
    resize = torch.UntypedStorage.resize_

    @functools.wraps(resize)
    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        for copy in _running():
            if storage in copy._sources:
                copy._finish()
        return resize(storage, size)

    def resize_storage_of(tensor: torch.Tensor, size: int) -> None:
        resize_(tensor.untyped_storage(), size)

    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]
    library = torch.library.Library("inductor", "IMPL")
    library.impl("resize_storage_bytes_", resize_storage_of, "CUDA", allow_override=True)
    return library


# A child drops the pending saves, which may be the last to hold their sources. Freeing one can be
# a CUDA call, as under cudaMallocAsync, and that would abort the child. So it keeps them for good.
_system.at_fork(
    before=lambda: _kept_over_a_fork.update({os.getpid(): [c._sources for c in _running()]}),
    after_in_parent=lambda: _kept_over_a_fork.pop(os.getpid(), None),
)


class HostBlock:
    """Complete copies that have come from another process, and lie in one buffer."""

    def __init__(self, buffer: Any, offsets: list[int], sizes: list[int]) -> None:
        self._buffer, self._offsets, self._sizes = buffer, offsets, sizes

    def block(self, is_writable: bool) -> HostBlock:
        return self

    def shareable(self, with_children: bool) -> set[int]:
        return {i for i, size in enumerate(self._sizes) if size}

    def pieces(self) -> Pieces:
        start, count = buffers.address_of(memoryview(self._buffer)), len(self._sizes)
        addresses = [start + offset for offset in self._offsets]
        return Pieces(addresses, list(self._sizes), [HOST] * count, owners=[self])
