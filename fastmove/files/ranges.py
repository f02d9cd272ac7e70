"""A file whose bytes come from requests for ranges, several of them at a time."""

from __future__ import annotations

import collections
import io
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

_GAP_BYTES = 16 << 10  # cheaper to fetch than a request is to make
_LEAST_BYTES, _MOST_BYTES = 8 << 20, 32 << 20  # of one of several requests

Range = tuple[int, int]  # a start and an end


class _RequestedRange(NamedTuple):
    start: int
    end: int
    data: Future[bytes]


class RangedFile(io.RawIOBase):
    """Ranges given to `expect` are fetched ahead of the reader, and dropped once it passes them."""

    def __init__(
        self, fetch: Callable[[int, int], bytes], size: int, name: str, requests: int, whole: bool
    ) -> None:
        """`whole` says that all of it will be read."""
        self.name, self._fetch, self._size, self._requests = name, fetch, size, requests
        self._pool = ThreadPoolExecutor(requests, "fastmove-fetch")
        self._position = 0
        self._planned: collections.deque[Range] = collections.deque()  # not yet requested
        self._ahead: collections.deque[_RequestedRange] = collections.deque()
        # Every format starts with what it is, and a zip ends with its directory.
        edge = min(max(size >> 8, _GAP_BYTES), 1 << 20, size)
        first = [(0, edge), (max(edge, size - edge), size)]
        if whole and size <= requests * _MOST_BYTES:  # all at once, instead of the edges first
            first = list(self._split(0, size, size))
        self._kept = [self._request(start, end) for start, end in first if start < end]
        self._latest: list[_RequestedRange] = []  # what was last fetched unannounced

    def _request(self, start: int, end: int) -> _RequestedRange:
        return _RequestedRange(start, end, self._pool.submit(self._fetch, start, end))

    def _split(self, start: int, end: int, total: int) -> Iterator[Range]:
        step = min(max(-(-total // self._requests), _LEAST_BYTES), _MOST_BYTES)
        return ((at, min(at + step, end)) for at in range(start, end, step))

    def expect(self, ranges: Iterable[Range]) -> None:
        """The reader is about to go through these, in this order."""
        self._advance(self._size)
        runs: list[Range] = []
        for start, end in ranges:
            if runs and 0 <= start - runs[-1][1] <= _GAP_BYTES:
                start = runs.pop()[0]
            runs.append((start, min(end, self._size)))
        total = sum(end - start for start, end in runs)
        for start, end in (part for run in runs for part in self._lacking(*run)):
            self._planned += self._split(start, end, total)
        self._advance(0)

    def _lacking(self, start: int, end: int) -> Iterator[Range]:
        """The parts of a range that are not held already."""
        for held in sorted((block.start, block.end) for block in self._kept + self._latest):
            if start < min(held[0], end):
                yield start, min(held[0], end)
            start = max(start, held[1])
        if start < end:
            yield start, end

    def _advance(self, position: int) -> None:
        """Forgets what is expected before a position, and asks for more of what comes after."""
        while self._ahead and self._ahead[0].end <= position:
            self._ahead.popleft().data.cancel()
        while not self._ahead and self._planned and self._planned[0][1] <= position:
            self._planned.popleft()
        while self._planned and len(self._ahead) < self._requests:
            self._ahead.append(self._request(*self._planned.popleft()))

    def _block_at(self, position: int, size: int) -> _RequestedRange:
        """The request that has the first byte of a read. It is made now if none was expected."""
        for block in self._kept + self._latest:
            if block.start <= position < block.end:
                return block
        self._advance(position)
        if size > _LEAST_BYTES and not (self._ahead and self._ahead[0].start <= position):
            self.expect([(position, position + size)])
        if self._ahead and self._ahead[0].start <= position:
            return self._ahead[0]
        more = _GAP_BYTES  # and more each time for a reader that goes straight on, as pickle does
        for block in self._latest:
            more += min(2 * (block.end - block.start), _MOST_BYTES) * (block.end == position)
        block = self._request(*next(self._lacking(position, position + size + more)))
        self._latest = [*self._latest[-1:], block]  # after a peek the reader is back in the former
        return block

    def readinto(self, buffer: Any) -> int:
        with memoryview(buffer) as view:
            done, size = 0, min(view.nbytes, self._size - self._position)
            while done < size:
                start, end, data = self._block_at(self._position, size - done)
                count, skipped = min(size - done, end - self._position), self._position - start
                view[done : done + count] = memoryview(data.result())[skipped : skipped + count]
                done, self._position = done + count, self._position + count
        return done

    def peek(self, size: int = 1) -> bytes:
        """Reads without advancing. The C unpickler uses it to take many opcodes at a time."""
        data = self.read(min(size, _GAP_BYTES)) or b""
        self._position -= len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._kept, self._latest = [], []
        self._ahead.clear()
        super().close()
