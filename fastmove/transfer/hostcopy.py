"""Host copies of storages as they are now."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence

import torch

from . import engine, hold_storages, settings
from .boxes import Box, outgoing
from .engine import HOST, Pieces
from .extension import core


def _pack(pieces: Pieces) -> int:
    """Lays the pieces out, aligning only those on which padding is negligible."""
    end = 0
    for size in pieces.sizes:
        end += -end % (64 if size >= 4096 else min(size & -size, 16) or 1)
        pieces.offsets.append(end)
        end += size
    return end


def _keep_blocks(
    capture: core.Capture, storages: list[torch.UntypedStorage], devices: list[int]
) -> None:
    """Tells torch's allocator of the copy. After `resize_(0)` it would otherwise give the block at
    once to other work on the block's own stream, which need not be one that is held back."""
    streams = {d: torch.cuda.ExternalStream(capture.stream_of(d), d) for d in set(devices)}
    probes = {d: torch.empty(0, dtype=torch.uint8, device=f"cuda:{d}") for d in streams}
    for storage, device in zip(storages, devices):
        probes[device].set_(storage).record_stream(streams[device])


class HostCopy:
    """Host storages are copied at once. Device storages are copied in stream order, to pinned
    memory, while the caller goes on. The memory returns to the pool with the last reference."""

    def __init__(
        self,
        storages: Sequence[torch.UntypedStorage],
        deferred: Container[object] = (),
        boxes: Sequence[Box] | None = None,
    ) -> None:
        """The current streams do not wait for the `deferred` storages until `hold_back`.

        With `boxes` there is a copy of each of those instead. Any with gaps is gathered at once.
        """
        hold_storages.holding(storages, lambda: self._start(storages, deferred, boxes))

    def _start(
        self,
        storages: Sequence[torch.UntypedStorage],
        deferred: Container[object],
        boxes: Sequence[Box] | None,
    ) -> None:
        live = outgoing(storages, boxes)
        if boxes is not None:
            storages = [storages[box.storage] for box in boxes]
        options = settings.current.options
        self._sizes = live.sizes
        self._addresses = [0] * len(live.sizes)
        self._process = os.getpid()
        # Declared first, so that it has waited for its copies before their sources are freed.
        self._capture: core.Capture | None = None
        self._sources: object = None
        self._lease: core.Lease | None = None

        waiting = [i for i, device in enumerate(live.devices) if device == HOST]
        remote = [i for i, device in enumerate(live.devices) if device != HOST]
        self._devices = {live.devices[i] for i in remote}
        if remote:
            later = [i for i in remote if storages[i] in deferred]
            remote = [i for i in remote if storages[i] not in deferred] + later
            pieces = live.select(remote)
            size, streams = _pack(pieces), engine.current_streams(pieces.devices)
            columns = pieces.addresses, pieces.sizes, pieces.devices, pieces.offsets
            capture = core.Capture(*columns, size, streams, options, len(later))
            if capture.address:
                self._capture, self._sources = capture, [storages[i] for i in remote]
                self._place(remote, capture.address, pieces)
                self._pinned = remote
                _keep_blocks(capture, [storages[i] for i in remote], pieces.devices)
                for origins in live.origins:
                    origins.check()
            else:  # nothing can be pinned
                waiting += remote
        if waiting:
            pieces = live.select(waiting) if remote else live
            self._lease = core.Lease(_pack(pieces), options)
            engine.move(pieces, None, self._lease.address, writing=True, checksum=False)
            self._place(waiting, self._lease.address, pieces)

    def _place(self, indices: list[int], base: int, pieces: Pieces) -> None:
        for index, offset in zip(indices, pieces.offsets):
            self._addresses[index] = base + offset

    @property
    def is_copying(self) -> bool:
        """Whether copies were left running, in this process, and have not been waited for."""
        return self._sources is not None and os.getpid() == self._process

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
        self._capture.wait()
        self._sources = None

    def pieces(self) -> Pieces:
        """The copies, once they are complete."""
        self.wait()
        count = len(self._sizes)
        return Pieces(list(self._addresses), list(self._sizes), [HOST] * count, owners=[self])
