"""Working ahead of a pickler that asks for storages one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ..transfer import buffers, engine

T = TypeVar("T")

_FIRST_WINDOW_BYTES = 16 << 20
_LEAST_WINDOW_BYTES = 64 << 10
_MOST_WINDOW_BYTES = 256 << 20
_SLICE_BYTES = 32 << 20  # a larger storage is streamed in steps of this size
_LEAST_COST_BYTES = 4 << 10  # what handling a storage costs, however small it is


class Prefetcher:
    """The storages that it expects may never be asked for, so it copies a bounded window of them.
    The window grows while all of it is used, and shrinks to what was used when some is not."""

    def __init__(self) -> None:
        self._expected: list[torch.UntypedStorage | None] = []  # None is a barrier
        self._positions: dict[torch.UntypedStorage, int] = {}  # of those not yet taken
        self._ready: dict[torch.UntypedStorage, tuple[bytes, int]] = {}
        self._window = _FIRST_WINDOW_BYTES
        self._filled_window = False
        self._used = 0

    def expect(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._positions:
            self._positions[storage] = len(self._expected)
            self._expected.append(storage)

    def expect_barrier(self) -> None:
        """Code that cannot be watched runs at this point, so nothing is copied across it."""
        self._expected.append(None)

    def take(self, storage: torch.UntypedStorage) -> tuple[bytes, int]:
        """A storage's contents and CRC."""
        if storage not in self._ready:
            if self._filled_window and not self._ready:
                self._window = min(2 * self._window, _MOST_WINDOW_BYTES)
            batch = [storage, *self._neighbours(storage)]
            self._ready.update(zip(batch, buffers.copies_of(batch)))
        self._positions.pop(storage, None)
        self._used += _cost(storage)
        return self._ready.pop(storage)

    def stream(self, storage: torch.UntypedStorage, size: int, step: int) -> Iterator[Any]:
        """A copy of any storage, as writable buffers of `step` bytes that own their memory."""
        device = engine.ordinal(storage.device)
        if device == engine.HOST:
            return buffers.host_chunks(storage, size, step)
        if device is None or size <= _SLICE_BYTES or storage in self._ready:
            return buffers.parts_of(self.take(storage)[0], step)
        self._positions.pop(storage, None)
        slices = buffers.device_slices(storage, size, _SLICE_BYTES // step * step)
        return chain.from_iterable(map(buffers.parts_of, slices, repeat(step)))

    def _neighbours(self, wanted: torch.UntypedStorage) -> list[torch.UntypedStorage]:
        """Those expected after it, and then those before it: a state may have been reordered."""
        start = self._positions.get(wanted)
        if start is None:
            return []
        found, room = [], self._window
        for positions in (range(start + 1, len(self._expected)), range(start - 1, -1, -1)):
            for position in positions:
                storage = self._expected[position]
                if storage is None or storage in self._ready:
                    break
                # One that could fill the window by itself gains nothing from company.
                due = (
                    self._positions.get(storage) == position and _cost(storage) <= self._window / 2
                )
                room -= _cost(storage) if due else _LEAST_COST_BYTES
                if room < 0 or (position < start and not due):
                    break
                if due:
                    found.append(storage)
        self._filled_window = room < 0
        return found

    def discard(self) -> None:
        """Forgets what was copied ahead, because the storages may change from here on."""
        if self._ready:
            self._ready = {}
            self._window = min(max(self._used, _LEAST_WINDOW_BYTES), self._window)
            self._filled_window = False
        self._used = 0

    def watch(self, call: Callable[[], T]) -> T:
        """Runs a user's pickling method. If it uses torch, what was copied ahead may be stale."""
        if not self._ready:
            return call()
        with _Watcher() as watcher:
            result = call()
        if watcher.used:
            self.discard()
        return result


def _cost(storage: torch.UntypedStorage) -> int:
    return max(storage.nbytes(), _LEAST_COST_BYTES)


class _Watcher(TorchFunctionMode):
    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used = self.used or getattr(func, "__name__", "") != "__get__"
        return func(*args, **(kwargs or {}))
