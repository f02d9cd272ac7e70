"""Keeping the memory of storages in place while the engine reads it.

A reference to a storage does not hold its block. After `queue.put(tensor)`, a thread of
torch.multiprocessing swaps the block for shared memory and frees it. torch's share functions first
wait for whatever lock they find for the storage in a table, so a transfer puts a gate there.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from torch import UntypedStorage

from .. import _system, _torch

T = TypeVar("T")

# Without torch's table, the gates go into one that nobody reads. `Origins` still sees a move.
_HAS_TABLE = not any(map(_torch.lacks, ("sharing", "sharing_lock", "storage_key")))
_sharing: dict[int, Any] = _torch.sharing if _HAS_TABLE else {}
_sharing_lock: Any = _torch.sharing_lock if _HAS_TABLE else threading.Lock()
_key_of: Callable[[UntypedStorage], int] = _torch.storage_key if _HAS_TABLE else id

_lock = threading.RLock()  # over `_holds` and the gates. A signal handler may enter it again.
_holds: list[_Hold] = []


class Origins(NamedTuple):
    """Where storages were when their transfer was planned."""

    storages: list[UntypedStorage]
    addresses: list[int]
    sizes: list[int]

    def still_hold(self) -> bool:
        return (
            list(map(UntypedStorage.data_ptr, self.storages)) == self.addresses
            and list(map(UntypedStorage.nbytes, self.storages)) == self.sizes
        )

    def check(self) -> None:
        """Catches every other cause of a move, such as `resize_` on another thread."""
        if not self.still_hold():
            _torch.require("sharing", "sharing_lock", "storage_key")
            raise RuntimeError(
                "a storage was moved or resized while it was being saved, so the save is "
                "abandoned. Do not free or resize tensors from another thread or a callback "
                "meanwhile, or use fastmove.save_async, which copies them first."
            )


class _Hold:
    """One transfer. It is over once `running` is free, even if an interrupt skipped the tidying."""

    def __init__(self, keys: list[int]) -> None:
        self.keys = set(keys)
        self.thread = threading.get_ident()
        self.running = threading.Lock()


class _Gate(weakref.ref[UntypedStorage]):
    """What torch takes for the lock of a storage that someone else is sharing."""

    __slots__ = ()

    def __enter__(self) -> None:
        storage = self()
        if storage is None or storage.is_shared():  # then nothing moves
            return
        while hold := _pass_or_wait_for(_key_of(storage)):
            if hold.thread == threading.get_ident():
                raise RuntimeError(
                    "a tensor cannot be moved to shared memory from a callback or a signal handler "
                    "while it is being saved. Share it before or after the save."
                )
            with hold.running:
                pass
        # Having waited, torch would go on without entering its table, unseen by the next transfer.
        storage.share_memory_()

    def __exit__(self, *exception: object) -> None:
        pass


def _pass_or_wait_for(key: int) -> _Hold | None:
    with _lock:
        hold = next((h for h in _holds if key in h.keys and h.running.locked()), None)
        if hold is None:
            _remove_gates({key})
        return hold


def holding(storages: Sequence[UntypedStorage], work: Callable[[], T]) -> T:
    """Calls `work`, before which any move to shared memory has ended, and during which none starts.

    It takes a function because an interrupt can leave a context manager half entered.
    """
    keys = list(map(_key_of, storages))
    hold = _Hold(keys)
    with hold.running:
        try:
            with _lock:
                _holds.append(hold)
            _place_gates(keys, list(map(_Gate, storages)))
            return work()
        finally:
            _end(hold)


def _end(hold: _Hold) -> None:
    with _lock:
        _holds[:] = [other for other in _holds if other is not hold and other.running.locked()]
        _remove_gates(hold.keys.difference(*map(attrgetter("keys"), _holds)))


def _place_gates(keys: list[int], gates: list[_Gate]) -> None:
    """torch's own lock is not held for this: a signal handler that saves would wait for ever."""
    awaited: set[Any] = set()
    while True:
        with _lock:
            found = list(map(_sharing.setdefault, keys, gates))
        # A share that looked at the table just before may be about to overwrite a gate.
        if _sharing_lock.locked() and _sharing_lock.acquire(timeout=1):
            _sharing_lock.release()
        if set(map(type, map(_sharing.get, keys))) <= {_Gate}:
            return
        shares = {lock for lock in found if type(lock) is not _Gate}
        if shares and shares <= awaited:  # this thread's own, which a signal has interrupted
            return
        for lock in shares:
            with lock:
                awaited.add(lock)


def _remove_gates(keys: set[int]) -> None:
    for key in keys:
        if type(_sharing.get(key)) is _Gate:
            _sharing.pop(key, None)


def _forget_other_threads() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _sharing_lock._at_fork_reinit()
    _holds.clear()
    _sharing.clear()


_system.at_fork(after_in_child=_forget_other_threads)
