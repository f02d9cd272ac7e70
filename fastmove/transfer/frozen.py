"""Host copies of storages as they are now."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch

from . import engine, settings, steady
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


class Frozen:
    """Host storages are copied at once. Device storages are copied in stream order, to pinned
    memory, while the caller goes on. The memory returns to the pool with the last reference."""

    def __init__(self, storages: Sequence[torch.UntypedStorage]) -> None:
        steady.holding(storages, lambda: self._copy(storages))

    def _copy(self, storages: Sequence[torch.UntypedStorage]) -> None:
        live = engine.outgoing(storages)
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
        if remote:
            pieces = live.select(remote)
            size, streams = _pack(pieces), engine.current_streams(pieces.devices)
            columns = pieces.addresses, pieces.sizes, pieces.devices, pieces.offsets
            capture = core.Capture(*columns, size, streams, options)
            if capture.address:
                self._capture, self._sources = capture, [storages[i] for i in remote]
                self._place(remote, capture.address, pieces)
            else:  # nothing can be pinned
                waiting += remote
        if waiting:
            pieces = live.select(waiting)
            self._lease = core.Lease(_pack(pieces), options)
            engine.move(pieces, None, self._lease.address, writing=True, checksum=False)
            self._place(waiting, self._lease.address, pieces)

    def _place(self, indices: list[int], base: int, pieces: Pieces) -> None:
        for index, offset in zip(indices, pieces.offsets):
            self._addresses[index] = base + offset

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
