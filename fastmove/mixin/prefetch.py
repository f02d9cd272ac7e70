"""Working ahead of a pickler that asks for storages one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ..transfer import buffers, engine
from ..transfer.download import BATCHED_BYTES, Download, padded, slices_of

T = TypeVar("T")

_LEAST_WINDOW_BYTES = 64 << 10
_MOST_WINDOW_BYTES = 32 << 20
_SLICE_BYTES = 16 << 20  # a larger storage is streamed in steps of this size
_LEAST_COST_BYTES = 4 << 10  # what handling a storage costs, however small it is


class Prefetcher:
    """Downloads, in one batch, the device storages that the pickler is expected to ask for next.

    Some may never be asked for, so only a bounded window of them is copied. The window grows while
    all of it is used, and shrinks to what was used when some is not. At its full size, the next
    window is started as soon as the pickler gets to this one.
    """

    def __init__(self) -> None:
        self._expected: list[torch.UntypedStorage | None] = []  # None is a barrier
        self._positions: dict[torch.UntypedStorage, int] = {}  # of those not yet taken
        self._ready: dict[torch.UntypedStorage, Download] = {}
        self._pinned: list[Download] = []  # the latest two
        self._window = _MOST_WINDOW_BYTES
        self._window_end: int | None = None  # where the latest one ran out of room
        self._used = 0
        self._needs_bytes = False  # whether the pickler takes large storages whole

    def expect(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._positions:
            self._positions[storage] = len(self._expected)
            self._expected.append(storage)

    def expect_barrier(self) -> None:
        """Code that cannot be watched runs at this point, so nothing is copied across it."""
        self._expected.append(None)

    def take(self, storage: torch.UntypedStorage) -> tuple[bytes, int]:
        """The contents and CRC of a storage that is not the host's."""
        size = storage.nbytes()
        self._needs_bytes |= size >= BATCHED_BYTES
        download = self._download_of(storage, size)
        return download.take(storage) if download else buffers.copies_of([storage])[0]

    def stream(self, storage: torch.UntypedStorage, size: int, step: int) -> Iterator[Any]:
        """A copy of any storage, as writable buffers of `step` bytes that own their memory."""
        device = engine.ordinal(storage.device)
        if device == engine.HOST:
            return buffers.host_chunks(storage, size, step)
        if device is None or (size < BATCHED_BYTES and storage not in self._ready):
            return buffers.parts_of(self.take(storage)[0], step)
        self._needs_bytes = False
        if download := self._download_of(storage, size):
            return download.parts(storage, size, step)
        return slices_of(storage, size, _SLICE_BYTES // step * step, step)

    def _download_of(self, storage: torch.UntypedStorage, size: int) -> Download | None:
        """The download that holds this storage, started now with its neighbours if need be. None if
        the storage is too large for a window, small and alone, or only torch can copy it."""
        position = self._positions.pop(storage, None)
        self._used += _cost(size)
        if storage not in self._ready:
            if size > _SLICE_BYTES or engine.ordinal(storage.device) is None:
                return None
            if self._window_end is not None and not self._ready:
                self._window = min(2 * self._window, _MOST_WINDOW_BYTES)
            self._window_end, room = None, self._window - _cost(size)
            others = [] if position is None else self._around(position, room)
            if not others and size < BATCHED_BYTES:
                return None
            self._start([storage, *others])
        download, end = self._ready.pop(storage), self._window_end
        if end is not None and download is self._pinned[-1] and self._window == _MOST_WINDOW_BYTES:
            self._window_end = None
            if following := self._around(end - 1, self._window):
                self._start(following)
                if self._needs_bytes:
                    self._pinned[-1].unpin_in_background()
        return download

    def _start(self, batch: list[torch.UntypedStorage]) -> None:
        if len(self._pinned) == 2:  # or one storage that is passed over would keep a whole block
            self._pinned.pop(0).unpin()
        self._pinned.append(Download(batch, engine.outgoing(batch)))
        self._ready.update(dict.fromkeys(batch, self._pinned[-1]))

    def _around(self, start: int, room: int) -> list[torch.UntypedStorage]:
        """The expected storages next to position `start` that fit in `room` bytes, up to a barrier.
        Later ones come first, then earlier ones, because a `__getstate__` may reorder a state."""
        found: list[torch.UntypedStorage] = []
        most = min(self._window // 2, _SLICE_BYTES)  # a larger one needs no company
        for positions in (range(start + 1, len(self._expected)), range(start - 1, -1, -1)):
            for position in positions:
                storage = self._expected[position]
                if storage is None or storage in self._ready:
                    break
                cost = _cost(storage.nbytes())
                due = cost <= most and self._positions.get(storage) == position
                room -= cost if due else _LEAST_COST_BYTES
                if room < 0:
                    self._window_end = max(position, start + 1)
                    return found
                if due:
                    found.append(storage)
                elif position < start:
                    break
        return found

    def discard(self) -> None:
        """Forgets what was copied ahead, because the storages may change from here on."""
        if self._ready:
            self._window = min(max(self._used, _LEAST_WINDOW_BYTES), self._window)
        self._ready, self._pinned, self._window_end, self._used = {}, [], None, 0

    def watch(self, call: Callable[[], T]) -> T:
        """Runs a user's pickling method. If it uses torch, what was copied ahead may be stale."""
        if not self._ready:
            return call()
        with _Watcher() as watcher:
            result = call()
        if watcher.used:
            self.discard()
        return result


def _cost(size: int) -> int:
    return padded(size) if size > _LEAST_COST_BYTES else _LEAST_COST_BYTES


class _Watcher(TorchFunctionMode):
    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used = self.used or getattr(func, "__name__", "") != "__get__"
        return func(*args, **(kwargs or {}))
