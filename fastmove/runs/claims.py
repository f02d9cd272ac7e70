"""Telling whether another run is saving to the same folder."""

from __future__ import annotations

import contextlib
import weakref

from .._compat import _system
from ..files.names import identity_of, is_url

_held: weakref.WeakSet[Claim] = weakref.WeakSet()


class Claim:
    """Marks a run as live, until `release` or until it is freed. `is_alone` says that no other was
    live when this was made: in this process, or in any that a lock on the folder reaches.

    The lock is on the folder itself, so that nothing is left in it, and a kill releases it.
    """

    def __init__(self, folder: str) -> None:
        self._folder = identity_of(folder)
        self.is_alone = all(other._folder != self._folder for other in list(_held))
        self._close: weakref.finalize[..., Claim] | None = None
        _held.add(self)
        if not is_url(folder):
            with contextlib.suppress(OSError):
                is_alone, let_go = _system.hold_folder(folder)
                self._close = weakref.finalize(self, let_go)
                self.is_alone &= is_alone

    def release(self) -> None:
        _held.discard(self)
        if self._close:
            self._close()


def _in_child() -> None:
    """A worker that outlived a killed run would otherwise keep that run's lock."""
    for claim in list(_held):
        claim.release()


_system.at_fork(after_in_child=_in_child)
