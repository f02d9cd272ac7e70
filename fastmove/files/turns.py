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

from .forks import disconnect
from .leftovers import new_name
from .names import identity_of

T = TypeVar("T")

_replacing = threading.RLock()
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

    def overwriting(self, file: T) -> T:
        """For the target itself. Once this save is overtaken, the rest of it goes nowhere."""
        self._overwritten = file
        if self._overtaken:
            self._overtake()
        return file

    def finish(self, publish: Callable[[], object]) -> None:
        """Calls what puts the finished file into place, unless a later save has got there."""
        if threading.get_ident() == threading.main_thread().ident:
            with _replacing:
                return self._finish(publish)
        # Not for ever: a signal handler that has interrupted the holder may be waiting for this.
        held = _replacing.acquire(timeout=1)
        try:
            return self._finish(publish)
        finally:
            if held:
                _replacing.release()

    def _finish(self, publish: Callable[[], object]) -> None:
        try:
            if self._overtaken:
                self._overtake()
                return
            publish()
        except FileNotFoundError:
            if self._overtaken:
                return
            raise
        for reference in _unfinished[:]:
            earlier = reference()
            if earlier is self:
                break
            if earlier is not None and earlier.target == self.target:
                earlier._overtake()

    def _overtake(self) -> None:
        self._overtaken = True
        if self._overwritten and not self._overwritten.closed:
            disconnect(self._overwritten, "wb")
        with contextlib.suppress(OSError):  # it may be between its check and its renaming
            os.unlink(self.temporary)


os.register_at_fork(after_in_child=_unfinished.clear)  # they are the parent's to finish
os.register_at_fork(after_in_child=_replacing._at_fork_reinit)  # type: ignore[attr-defined]
