"""Of several saves to one path, the one that was called last decides what the file holds.

Waiting cannot always ensure that: a signal handler's save runs in the middle of the save that it
has interrupted. So a save that has replaced the file overtakes those that began before it.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from .._compat import _system
from .forks import disconnect, open_own
from .leftovers import new_name
from .names import identity_of

T = TypeVar("T")

_replacing, _emptying = threading.RLock(), threading.RLock()
_unfinished: list[weakref.ref[Turn]] = []  # in the order of the calls


class Turn:
    """One save's place in the order, from its call until it is freed."""

    def __init__(self, path: str) -> None:
        self.target = identity_of(path)
        self.temporary = os.path.join(os.path.dirname(self.target), new_name())
        self.is_spared = False  # whether the temporary file is to outlast a failure
        self._overtaken = False
        self._overwritten: Any = None
        _unfinished.append(weakref.ref(self, _unfinished.remove))

    def open_target(self) -> Any:
        """Empties the target, to write it in place, and so overtakes all earlier saves. Once this
        save is itself overtaken, what it writes goes to the null device."""
        return _locked(_emptying, self._open_target)

    def _open_target(self) -> Any:
        if self._overtaken:
            return open(os.devnull, "wb")
        self._overtake_earlier()
        self._overwritten = open_own(self.target, "wb")
        if self._overtaken:  # by a signal handler, whose file may just have been emptied
            self._overwritten.close()
            self._overtaken = False
            return self._open_target()
        return self._overwritten

    def finish(self, publish: Callable[[], object]) -> None:
        """Calls what puts the finished file into place, unless a later save has got there."""
        _locked(_replacing, lambda: self._finish(publish))

    def _finish(self, publish: Callable[[], object]) -> None:
        try:
            if self._overtaken:
                self._overtake()
                return
            publish()
        except FileNotFoundError:  # a save that overtakes this one removes its temporary file
            if self._overtaken:
                return
            raise
        self._overtake_earlier()

    def _overtake_earlier(self) -> None:
        for reference in _unfinished[:]:
            earlier = reference()
            if earlier is self:
                break
            if earlier is not None and earlier.target == self.target:
                earlier._overtake()

    def _overtake(self) -> None:
        """Keeps this save from reaching the target, at whatever point it has been interrupted."""
        self._overtaken = True
        with contextlib.suppress(ValueError):  # it is closed
            if self._overwritten:
                disconnect(self._overwritten, "wb")
        with contextlib.suppress(OSError):  # it may be about to rename, past its last check
            if not self.is_spared:
                os.unlink(self.temporary)


def _locked(lock: Any, work: Callable[[], T]) -> T:
    if threading.get_ident() == threading.main_thread().ident:
        with lock:
            return work()
    # A signal handler may have interrupted the main thread while that holds the lock, and be
    # waiting for this thread's save. So other threads go ahead without it after a while.
    held = lock.acquire(timeout=1)
    try:
        return work()
    finally:
        if held:
            lock.release()


_system.at_fork(after_in_child=_unfinished.clear)  # they are the parent's to finish
_system.unlock_in_child(_replacing)
_system.unlock_in_child(_emptying)
