"""Copying device storages ahead of a pickler that asks for them one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ..transfer import buffers

T = TypeVar("T")

_FIRST_WINDOW_BYTES = 16 << 20
_LEAST_WINDOW_BYTES = 64 << 10
_MOST_WINDOW_BYTES = 256 << 20


class Prefetcher:
    """Hints may be wrong, so the bytes copied ahead are bounded. They grow while all are used."""

    def __init__(self, written: set[int]) -> None:
        """`written` has the ids of the storages that the pickler has saved, and gains the rest."""
        self._written = written
        self._hints: list[torch.UntypedStorage] = []  # the next is last
        self._ready: dict[torch.UntypedStorage, tuple[bytes, int]] = {}
        self._window = _FIRST_WINDOW_BYTES // 2

    def hint(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """These will be asked for next, in this order."""
        self._hints += reversed(list(storages))

    def take(self, storage: torch.UntypedStorage) -> tuple[bytes, int]:
        """A storage's contents and CRC."""
        if storage not in self._ready:
            self._fetch(storage)
        self._written.add(id(storage))
        return self._ready.pop(storage)

    def _fetch(self, wanted: torch.UntypedStorage) -> None:
        if not self._ready:
            self._window = min(2 * self._window, _MOST_WINDOW_BYTES)
        batch = {wanted: None}
        room = self._window
        while self._hints:
            storage = self._hints[-1]
            due = storage not in batch and storage not in self._ready
            # One that could fill the window by itself gains nothing from company.
            if due and id(storage) not in self._written and storage.nbytes() <= self._window // 2:
                room -= storage.nbytes()
                if room < 0:
                    break
                batch[storage] = None
            self._hints.pop()
        self._ready.update(zip(batch, buffers.copies_of(list(batch))))

    def watch(self, call: Callable[[], T]) -> T:
        """Runs a user's pickling method. If it uses torch, what was copied ahead may be stale."""
        if not self._ready:
            return call()
        with _Watcher() as watcher:
            result = call()
        if watcher.used:
            self.hint(self._ready)
            self._ready.clear()
            self._window = max(self._window // 8, _LEAST_WINDOW_BYTES)
        return result


class _Watcher(TorchFunctionMode):
    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used = self.used or getattr(func, "__name__", "") != "__get__"
        return func(*args, **(kwargs or {}))
