"""Writing a storage so that neither the pickler's memo nor the unpickler's keeps a copy of it.

A memo holds every `bytes` until the end, in fresh pages. It holds a `bytearray` too, but that can
be emptied. So from protocol 5 on, which writes one without a copy, a storage goes as a series of
them, each made when the pickler gets to it and emptied once it has been written.

A later root that meets the storage again finds its bytes gone from the memo. It writes them once
more, whole, and the loader compares the two. A pickler with a `buffer_callback` or no memo gets
whole storages, and may be given two buffers of 8 bytes by which that is found out.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator
from typing import Any

from .._wire import session
from .._wire.objects import same
from ..rules.context import SESSION, Later, Reduced
from ..transfer import buffers
from ..transfer.checksum import crc32

CHUNK_BYTES = 1 << 20  # stays in the cache from one copy to the next
LEAST_BYTES = 16 << 10  # a memo keeps a few kilobytes of objects for any tensor


def _references(arguments: tuple[Any, ...], position: int) -> int:
    return sys.getrefcount(arguments[position])


class _Beginning:
    """Apart from `Chunked`, which holds it: a cycle would keep the storage after a failed write."""

    _has_begun = False

    def __call__(self, location: str, size: int) -> Reduced:
        if self._has_begun:  # then each chunk would load into a storage of its own
            raise pickle.PicklingError(
                "the pickler has stopped keeping a memo in the middle of a dump. Set `fast` before "
                "the dump, or use protocol 4."
            )
        self._has_begun = True
        return session.Filling, (SESSION, location, size)


class Chunked:
    """One storage on its way into the pickle."""

    def __init__(self, chunks: Iterator[bytearray], checksum: bool) -> None:
        self._chunks = chunks
        self._crc = 0 if checksum else None
        self._last: tuple[Any, ...] = ()  # the arguments that hold the latest chunk
        self._own_references = 0

    def reduce(self, location: str, size: int) -> Reduced:
        filling = Later(_Beginning(), location, size)
        steps = [Later(self._next, filling) for _ in range(0, size, CHUNK_BYTES)]
        return session.filled, (filling, *steps, Later(self._end))

    def _next(self, filling: Later) -> Reduced:
        self._empty_last()
        chunk = next(self._chunks)
        if self._crc is not None:
            self._crc = crc32(chunk, self._crc)
        # A memo holds a chunk once however often it meets it. A `persistent_id` that collects
        # bytearrays would look just like it, if it too met the chunk only once.
        self._last = filling, chunk, chunk
        del chunk
        self._own_references = _references(self._last, 1)
        return session.fill, self._last

    def _end(self) -> Reduced:
        self._empty_last()
        self._chunks = iter(())  # it may hold a copy from a device
        return same, (self._crc,)

    def _empty_last(self) -> None:
        """Only if the memo alone has taken hold of it: a file's `write` may keep its argument."""
        if self._last and _references(self._last, 1) == self._own_references + 1:
            buffers.free(self._last[1])


class BufferProbe:
    """Finds out whether the C pickler has a memo and no `buffer_callback`, which it does not tell.

    It is shown one tiny buffer twice. A memo takes hold of that once. A callback is called twice,
    and so holds it twice or not at all. The probe unpickles as the identity function.
    """

    def __init__(self) -> None:
        self._arguments = SESSION, same, *[pickle.PickleBuffer(bytes(8))] * 2
        self._own_references = _references(self._arguments, 2)

    def went_into_memo(self) -> bool:
        return _references(self._arguments, 2) == self._own_references + 1

    def __call__(self, value: object) -> object:
        return value

    def __reduce__(self) -> Reduced:
        return session.finish, self._arguments
