"""Keeping the memory of storages in place while the engine reads it.

A reference to a storage does not hold its block. After `queue.put(tensor)`, a thread of
torch.multiprocessing swaps the block for shared memory and frees it. torch's share functions first
wait for whatever lock they find for the storage in a table. So the first transfer replaces that
table with one that also answers with a gate for each storage in transfer. That costs nothing until
somebody shares.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from torch import UntypedStorage

from .._compat import _system, _torch

T = TypeVar("T")


class Origins(NamedTuple):
    """Where storages were when their transfer was planned."""

    storages: list[UntypedStorage]
    addresses: list[int]
    sizes: list[int]

    @staticmethod
    def of(storages: list[UntypedStorage]) -> Origins:
        answers = _addresses_and_sizes(storages)
        return Origins(storages, answers[::2], answers[1::2])

    def still_hold(self) -> bool:
        answers = _addresses_and_sizes(self.storages)
        return answers[::2] == self.addresses and answers[1::2] == self.sizes

    def check(self) -> None:
        """Catches every other cause of a move, such as `resize_` on another thread."""
        if not self.still_hold():
            raise moved()


def _addresses_and_sizes(storages: list[UntypedStorage]) -> list[int]:
    """Interleaved, from one pass: much of the cost is in fetching each storage from memory."""
    pairs = zip(map(UntypedStorage.data_ptr, storages), map(UntypedStorage.nbytes, storages))
    return list(chain.from_iterable(pairs))


def moved() -> RuntimeError:
    return RuntimeError(
        "a storage was moved or resized while it was being saved, so the save is "
        "abandoned. Do not free or resize tensors from another thread or a callback "
        "meanwhile, or use fastmove.save_async, which copies them first."
    )


class _Hold:
    """One transfer. It is over once `running` is free, even if an interrupt skipped the tidying."""

    def __init__(self, storages: Sequence[UntypedStorage]) -> None:
        self.storages = storages
        self.thread = threading.get_ident()
        self.running = threading.Lock()
        self._by_key: dict[int, UntypedStorage] | None = None

    def find(self, key: int) -> UntypedStorage | None:
        if self._by_key is None:
            self._by_key = dict(zip(map(_torch.storage_key, self.storages), self.storages))
        return self._by_key.get(key)


def _holder(key: int) -> _Hold | None:
    """A running transfer of the storage."""
    return next((h for h in _holds.copy() if h.running.locked() and h.find(key) is not None), None)


class _Gate(NamedTuple):
    """What torch takes for the lock of a storage that someone else is sharing."""

    key: int
    storage: UntypedStorage

    def __enter__(self) -> None:
        if self.storage.is_shared():  # then nothing moves
            return
        # Left to the next gate, each of a series of overlapping transfers would deepen the stack.
        while hold := _holder(self.key):
            if hold.thread == threading.get_ident():
                raise RuntimeError(
                    "a tensor cannot be moved to shared memory from a callback or a signal handler "
                    "while it is being saved. Share it before or after the save."
                )
            with hold.running:
                pass
        # Having waited, torch would go on without entering its table, unseen by the next transfer.
        self.storage.share_memory_()

    def __exit__(self, *exception: object) -> None:
        pass


class _ShareLocks(dict[int, Any]):
    """The locks of the shares in flight. Under its own lock, torch asks for a key, then gets it."""

    def __contains__(self, key: Any) -> bool:
        if super().__contains__(key):
            return True
        if (hold := _holder(key)) and (storage := hold.find(key)) is not None:
            self._gate = _Gate(key, storage)
            return True
        return False

    def __missing__(self, key: int) -> _Gate:
        gate: _Gate = vars(self).pop("_gate")
        return gate


_holds: set[_Hold] = set()
_installed: _ShareLocks | None = None


def holding(storages: Sequence[UntypedStorage], work: Callable[[], T]) -> T:
    """Calls `work`, before which any move to shared memory has ended, and during which none starts.

    It takes a function because an interrupt can leave a context manager half entered.
    """
    hold = _Hold(storages)
    with hold.running:
        try:
            _holds.add(hold)
            _await_shares(hold)
            return work()
        finally:
            _holds.discard(hold)
            if _holds:  # some may have been left by an interrupt
                _holds.difference_update([h for h in _holds.copy() if not h.running.locked()])


def _await_shares(hold: _Hold) -> None:
    if _settle() and _installed is None:
        _install()
    for key, lock in _table().copy().items():
        if hold.find(key) is not None:
            with lock:
                pass


def _settle() -> bool:
    """Lets a share that has just missed the hold enter the table, which it does under torch's lock.

    Returns False if that lock stays taken, because this is a signal handler that has interrupted
    its holder. No share can start then, so no gate is needed.
    """
    lock = _torch.sharing_lock
    if lock.locked():
        if not lock.acquire(timeout=1):
            return False
        lock.release()
    return True


def _install() -> None:
    """The shares in flight move to the new table. torch looks the table up anew each time that it
    takes its lock, so they remove themselves from there when they end."""
    global _installed
    with _torch.sharing_lock:
        if _installed is None:
            _torch.replace("sharing", table := _ShareLocks(_table()))
            _installed = table


def _table() -> dict[int, Any]:
    return _torch.look_up("sharing") if _installed is None else _installed


def _forget_other_threads() -> None:
    _torch.sharing_lock._at_fork_reinit()
    _holds.clear()
    _table().clear()


_system.at_fork(after_in_child=_forget_other_threads)
