"""Writing a storage so that neither the pickler's memo nor the unpickler's keeps a copy of it.

A memo holds every `bytes` until the end, in fresh pages. So from protocol 5 on, a storage goes as a
series of chunks, each made when the pickler gets to it and emptied once only the memo holds it.

The C pickler gets writable `PickleBuffer`s, which it writes as bytearrays. Each owns its memory,
as does any view that is taken of it. The pickler that is written in Python would put a copy of
such a buffer into its memo, so it gets bytearrays.

A later root that meets the storage again finds its bytes gone from the memo. It writes them once
more, whole, and the loader compares the two. A pickler with a `buffer_callback` or no memo gets
whole storages. The C pickler is given two buffers of 8 bytes to find that out.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from .._wire import session
from .._wire.objects import same
from ..pickling.rules.context import SESSION, Later, Reduced
from ..transfer import buffers
from ..transfer.checksum import crc32
from .callers import python_pickler

CHUNK_BYTES = 1 << 20  # stays in the cache from one copy to the next
LEAST_BYTES = 16 << 10  # a memo keeps a few kilobytes of objects for any tensor
_FRAMED_BYTES = 64 << 10  # a pickler copies less than this into a frame, unseen by its file


class _Chunk:
    """Shows a buffer to a pickler, finds out who has taken hold of it, and empties it if it may.

    The C pickler does not tell what is in its memo, so the buffer is shown twice. A memo takes
    hold of it the first time only, and so does a file. A `buffer_callback` or a `persistent_id`
    that sets it aside is called both times, and so holds it twice or not at all. One that keeps
    the very `PickleBuffer` once, under a key, cannot be told from a memo.

    The buffer is never a local variable here, or a profiler could come to hold it.
    """

    _OWN_REFERENCES = 3  # one in `_box`, and two in the arguments that the pickler is saving

    def __init__(self, box: list[Any], if_set_aside: Callable[[], None]) -> None:
        self._box = box
        self._if_set_aside = if_set_aside
        self._first_holders = 1

    def arguments(self, size: int) -> tuple[Any, ...]:
        """The arguments of one call that passes the buffer: the buffer twice, and steps that count
        its holders. The last unpickles as whether the buffer is a part of the pickle itself."""
        between = () if size < _FRAMED_BYTES else Later(self._count_holders)
        return *self._box, between, *self._box, Later(self._settle)

    def _holders(self) -> int:
        return buffers.references(self._box) - self._OWN_REFERENCES

    def _count_holders(self) -> Reduced:
        self._first_holders = self._holders()
        return tuple, ()

    def _settle(self) -> Reduced:
        holders = self._holders()
        if type(self._box[0]) is bytearray:
            is_in_memo = id(self._box[0]) in python_pickler().memo
        else:
            is_in_memo = 0 < holders <= self._first_holders
        if not is_in_memo:
            self._if_set_aside()
        elif holders == 1:
            buffers.free(self._box[0])
        return same, (is_in_memo,)


class _Beginning:
    """Makes the reduce value of the `Filling` that a storage's chunks load into, only once. As a
    method of `Chunked` it would form a cycle, which would keep the storage after a failed write."""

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

    def __init__(self, parts: Iterator[Any], checksum: bool, choice: Choice) -> None:
        self._parts = parts
        self._crc = 0 if checksum else None
        self._choice = choice

    def reduce(self, location: str, size: int) -> Reduced:
        filling = Later(_Beginning(), location, size)
        steps = [Later(self._next, filling) for _ in range(0, size, CHUNK_BYTES)]
        return session.filled, (filling, *steps, Later(self._end))

    def _next(self, filling: Later) -> Reduced:
        box = [next(self._parts)]
        size = memoryview(box[0]).nbytes
        if self._crc is not None:
            self._crc = crc32(box[0], self._crc)
        if self._choice.takes_buffers:
            box = [pickle.PickleBuffer(box[0])]
        elif type(box[0]) is not bytearray:
            box = [bytearray(box[0])]
        if not self._choice.takes_chunks:  # a hook has begun to set them aside
            return session.fill, (filling, *box)
        return session.fill, (filling, *_Chunk(box, self._choice.refuse).arguments(size))

    def _end(self) -> Reduced:
        self._parts = iter(())  # it may hold a copy from a device
        return same, (self._crc,)


class Choice:
    """Whether one pickler gets chunks. That is found out at a large storage, and a no is final."""

    takes_chunks: bool | None = None
    takes_buffers = False  # or else bytearrays

    def refuse(self) -> None:
        self.takes_chunks = False

    def find_out(self) -> _MemoProbe | None:
        """Decides `takes_chunks`, or returns a probe that will when the C pickler saves it."""
        if self.takes_chunks is not None:
            return None
        if (pickler := python_pickler()) is not None:
            self.takes_chunks = not pickler.fast and pickler._buffer_callback is None
            return None
        return _MemoProbe(self)


class _MemoProbe:
    """A tiny chunk, which shows whether the C pickler has a memo and no `buffer_callback`. It
    unpickles as the identity function."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice

    def __reduce__(self) -> Reduced:
        self._choice.takes_chunks = self._choice.takes_buffers = True
        chunk = _Chunk([pickle.PickleBuffer(bytes(8))], self._choice.refuse)
        return session.finish, (SESSION, same, *chunk.arguments(8))

    def __call__(self, value: object) -> object:
        return value
