"""Of several saves to one path, the one that was called last decides what the file holds.

Waiting cannot always ensure that: a signal handler's save runs in the middle of the save that it
has interrupted. So a save that has replaced the file overtakes those that began before it.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import weakref

_replacing = threading.RLock()
_unfinished: list[weakref.ref[Turn]] = []  # in the order of the calls


class Turn:
    """One save's place in the order, from its call until it is freed."""

    def __init__(self, path: str) -> None:
        self.target = os.path.realpath(path)
        name = f".fastmove-{secrets.token_hex(8)}.tmp"
        self.temporary = os.path.join(os.path.dirname(self.target), name)
        self._overtaken = False
        _unfinished.append(weakref.ref(self, _unfinished.remove))

    def replace(self) -> None:
        """Moves the finished temporary file into place, unless a later save has got there."""
        if threading.get_ident() == threading.main_thread().ident:
            with _replacing:
                return self._replace()
        # Not for ever: a signal handler that has interrupted the holder may be waiting for this.
        held = _replacing.acquire(timeout=1)
        try:
            return self._replace()
        finally:
            if held:
                _replacing.release()

    def _replace(self) -> None:
        try:
            if self._overtaken:
                os.unlink(self.temporary)
                return
            os.replace(self.temporary, self.target)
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
        with contextlib.suppress(OSError):  # it may be between its check and its renaming
            os.unlink(self.temporary)


os.register_at_fork(after_in_child=_unfinished.clear)  # they are the parent's to finish
os.register_at_fork(after_in_child=_replacing._at_fork_reinit)  # type: ignore[attr-defined]
