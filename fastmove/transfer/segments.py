"""Anonymous shared memory that other processes read, and that is reused once none of them can.

A segment is a memfd, so it takes no room in /dev/shm and is gone with its last descriptor. Only
this module has a descriptor that can write. Each use of a segment opens it once more, read-only and
with a shared lock. That *ticket* is what gets duplicated, inherited, sent and mapped. The kernel
keeps its lock for as long as any process has any of those, whoever is killed. So a segment is free
exactly when it can be locked exclusively.
"""

from __future__ import annotations

import collections
import ctypes
import io
import os
from typing import Any

from .._compat import _system
from . import messages, settings
from .extension import core

_POOLED = 4  # a sender that is further ahead of its receivers gets segments that are used once
_GRANULE_BYTES = 64 << 10
_MFD_CLOEXEC = 1
# A Python that was built for an old C library, as conda's is, has no `os.memfd_create`.
_libc: Any = ctypes.CDLL(None, use_errno=True) if hasattr(core, "Mapping") else None


def are_available() -> bool:
    return hasattr(_libc, "memfd_create") and os.path.isdir(_system.OWN_DESCRIPTORS)


def rounded_up(size: int) -> int:
    """The size, rounded up to a whole number of the steps in which memory is pinned."""
    return max(size + -size % _GRANULE_BYTES, _GRANULE_BYTES)


class Descriptor(io.FileIO):
    """Closed with its last reference, and without the warning of a file that was left open."""

    def __del__(self) -> None:
        self.close()


class Segment:
    def __init__(self, size: int) -> None:
        self.size = size
        if (number := _libc.memfd_create(b"fastmove", _MFD_CLOEXEC)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self.file = Descriptor(number, "r+")
        self.file.truncate(size)
        self.mapping = core.Mapping(self.file.fileno(), size, settings.current.options)

    def ticket(self) -> Descriptor:
        """Opens the segment for one more use. It must be new, or locked exclusively."""
        _system.try_lock(self.file.fileno(), exclusive=False)
        ticket = Descriptor(f"{_system.OWN_DESCRIPTORS}/{self.file.fileno()}")
        _system.try_lock(ticket.fileno(), exclusive=False)
        _system.unlock(self.file.fileno())
        return ticket

    def write_trailer(self, data: bytes) -> None:
        """Puts the bytes after the memory, in place of any that were there."""
        self.file.truncate(self.size)
        self.file.seek(self.size)
        with open(self.file.fileno(), "wb", closefd=False) as file:
            file.write(data)


# Oldest first. A thread takes a segment out while it looks at it, so no lock is needed.
_pool: collections.deque[Segment] = collections.deque(maxlen=_POOLED)


def claim(size: int) -> tuple[Segment, Descriptor]:
    """A segment of at least this size that nobody can read, and the ticket for its new contents."""
    messages.release_unreadable()
    size, found = rounded_up(size), None
    for _ in range(len(_pool)):
        try:
            segment = _pool.popleft()
        except IndexError:  # another thread has it
            break
        fits = found is None and size <= segment.size <= size + size // 4
        if fits and _system.try_lock(segment.file.fileno(), exclusive=True):
            found = segment
        else:
            _pool.append(segment)
    found = found or Segment(size)
    ticket = found.ticket()
    # Where locks do not work, the segment would look free while it is held. So it is used once.
    if not _system.try_lock(found.file.fileno(), exclusive=True):
        _pool.append(found)
    return found, ticket


def empty_pool() -> None:
    messages.release_unreadable()
    _pool.clear()


_system.at_fork(after_in_child=_pool.clear)  # the parent goes on writing to them
