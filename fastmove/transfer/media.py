"""Python's files and buffers as media that the engine can write and read."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._compat import _system
from . import buffers, cores, engine
from .engine import Pieces, Progress
from .extension import core

_STEP_BYTES = 64 << 20
_TAIL_BYTES = 1 << 20
_UNPACKING = ("bz2", "compression", "gzip", "lzma", "zipfile")  # their seeking reads all it passes
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def _descriptor(file: Any) -> int | None:
    """The descriptor, if positioned calls on it do just what the object's own methods would."""
    raw = file.raw if type(file) in _BUFFERED else file
    if type(raw) is not io.FileIO or not stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        return None
    return raw.fileno() if _system.is_positioned(raw) else None


def _reads_into(cls: type) -> bool:
    """Whether `readinto` is sure to give what `read` gives. Wrappers often override only one."""
    for base in cls.__mro__:
        if "readinto" in vars(base) or "read" in vars(base):
            return "readinto" in vars(base) and base is not io.RawIOBase
    return False


class Sink:
    """Appends to anything that has a `write` method."""

    def __init__(self, file: Any, durable: bool = False, is_private: bool = False) -> None:
        """`durable` says that the file will be synced, and `is_private` is as for `engine.move`."""
        if not hasattr(file, "write"):
            raise TypeError(f"file must have a 'write' method, and {type(file).__name__} has none")
        self._file, self._durable, self._is_private = file, durable, is_private

    def write(self, data: bytes | memoryview) -> None:
        if not isinstance(self._file, io.RawIOBase):
            self._file.write(data)
            return
        while len(data):  # an unbuffered pipe or socket takes what fits
            count = self._file.write(data)
            if not count:
                raise BlockingIOError(errno.EAGAIN, "the stream takes no data. Use a blocking one")
            data = memoryview(data)[count:]

    def move(self, pieces: Pieces, length: int, **how: Any) -> list[int]:
        """Appends `length` bytes that hold the pieces. `how` goes to `engine.move`."""
        descriptor = _descriptor(self._file)
        if descriptor is None or not self._file.writable():
            return engine.move(pieces, self._write_from, 0, length, writing=True, **how)
        self._file.flush()
        start = self._file.tell()
        uncached = self._durable or (length > _STEP_BYTES and length > cores.memory_bytes() / 2)
        how |= {"uncached": uncached, "is_private": self._is_private}
        crcs = engine.move(pieces, descriptor, start, length, writing=True, **how)
        self._file.seek(start + length)
        return crcs

    def _write_from(self, offset: int, address: int, size: int) -> int:
        with buffers.memory_at(address, size) as view:
            # The buffer is about to be reused, and an unknown `write` may keep its argument.
            borrows = type(self._file) in (io.BytesIO, *_BUFFERED)
            self.write(view if borrows else view.tobytes())
        return size


class BytesSink:
    """Fills a `bytes` whose size is known, in place."""

    def __init__(self, size: int) -> None:
        self._bytes, self._address = buffers.new_bytes(size)
        self._end = self._address + size

    def _claim(self, size: int) -> int:
        if self._address + size > self._end:
            raise AssertionError("more was written than was laid out")
        self._address += size
        return self._address - size

    def write(self, data: bytes) -> None:
        core.copy_to(self._claim(len(data)), data)

    def move(self, pieces: Pieces, length: int, **how: Any) -> list[int]:
        return engine.move(pieces, None, self._claim(length), length, writing=True, **how)

    def result(self) -> bytes:
        if self._address != self._end:
            raise AssertionError("less was written than was laid out")
        return self._bytes


class Source:
    """Reads from a stream. Positions count from where the stream stood at first."""

    seeks_dearly = True
    descriptor: int | None = None  # of a local file
    beside: Callable[[str], Source] | None = None  # opens another file of the same folder
    version: object = None  # differs once another file has taken its name

    def __init__(self, file: Any, name: str, head: bytes = b"") -> None:
        """`head` is what has already been read from the stream, and is read again."""
        self.name = name
        self.size: int | None = None
        self.position = 0
        self.file = file
        self._head = head
        self._tail = b""  # its last bytes

    def read(self, size: int) -> bytes | memoryview:
        """Fewer bytes only at the end. Memory is taken as the data arrives, not up front."""
        parts = [self._head[:size]] if self._head else []
        self._head = self._head[size:]
        missing = size - sum(map(len, parts))
        while missing and (part := self.file.read(min(missing, _STEP_BYTES))):
            parts.append(part)
            missing -= len(part)
        self.position += size - missing
        return b"".join(parts)

    def seek(self, position: int) -> None:
        if position != self.position:
            self.file.seek(self.file.tell() + position - self.position)
            self.position = position

    def measure(self) -> int:
        """The size of a stream that can seek."""
        if self.size is None:
            here = self.file.tell()
            if type(self.file).__module__.partition(".")[0] in _UNPACKING:
                while data := self.file.read(_TAIL_BYTES):  # as seeking would, but keeping some
                    self._tail = self._tail[-_TAIL_BYTES:] + data
            else:
                self.file.seek(0, os.SEEK_END)
            self.size = self.file.tell() - here + self.position
            self.file.seek(here)
        return self.size

    def read_at(self, offset: int, size: int) -> bytes:
        """Fewer bytes only at the end. It may or may not move the position."""
        if self._tail and (start := offset + len(self._tail) - self.measure()) >= 0:
            return self._tail[start : start + size]
        self.seek(offset)
        return bytes(self.read(size))

    def keep_from(self, offset: int) -> None:
        """Keeps a stream's bytes from this offset to its end, since seeking back may be slow."""
        missing = self.measure() - len(self._tail) - max(offset, 0)
        if self.seeks_dearly and missing > 0:
            data = self.read_at(max(offset, 0), missing)
            self._tail = data + self._tail if len(data) == missing else b""

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """A hint of the starts and ends of what is about to be read, in that order."""

    def mapped(self) -> torch.UntypedStorage | None:
        """The whole source as a storage that maps its file, or None if that cannot be done."""
        return None

    def move(
        self, pieces: Pieces, length: int | None, checksum: bool, progress: Progress = None
    ) -> list[int]:
        """Fills the pieces. With a `length` they lie in the next so many bytes, which are consumed;
        without one their offsets are positions. Raises EOFError(position) if the data ends."""
        medium, origin = self._medium()
        start = self.position if length is not None else 0
        if length:
            self.expect([(start, start + length)])
        try:
            crcs = engine.move(
                pieces,
                medium,
                origin + start,
                length,
                writing=False,
                checksum=checksum,
                progress=progress,
            )
        except EOFError as error:
            known = error.args and isinstance(error.args[0], int)
            raise EOFError(error.args[0] - origin if known else self.position) from None
        if length is not None:
            self.seek(start + length)
        return crcs

    def _medium(self) -> tuple[engine.Medium, int]:
        return self._read_into, 0

    def _read_into(self, offset: int, address: int, size: int) -> int:
        self.seek(offset)
        with buffers.memory_at(address, size) as view:
            if not _reads_into(type(self.file)):
                data = self.read(size)
                view[: len(data)] = data
                return len(data)
            done = 0
            while done < size and (count := self.file.readinto(view[done:])):
                done += count
        self.position += done
        return done


class RangedSource(Source):
    """A source over a file that fetches ahead the ranges that it is told to expect."""

    def __init__(self, file: Any, name: str, head: bytes) -> None:
        self.origin: int = file.seek(-len(head), os.SEEK_CUR)
        super().__init__(file, name)

    def seek(self, position: int) -> None:
        self.position = self.file.seek(self.origin + position) - self.origin

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.file.expect((self.origin + start, self.origin + end) for start, end in ranges)


class FileSource(Source):
    seeks_dearly = False

    def __init__(self, file: Any, name: str, head: bytes, descriptor: int) -> None:
        if file.writable():
            file.flush()
        self.origin: int = file.seek(-len(head), os.SEEK_CUR)
        super().__init__(file, name)
        self.descriptor: int = descriptor
        self.size = os.fstat(descriptor).st_size - self.origin

    def read_at(self, offset: int, size: int) -> bytes:
        at = self.origin + offset
        data = _system.read_at(self.descriptor, size, at) if size <= _TAIL_BYTES else b""
        return data if len(data) == size else super().read_at(offset, size)

    def _medium(self) -> tuple[engine.Medium, int]:
        return self.descriptor, self.origin

    def mapped(self) -> torch.UntypedStorage | None:
        """The whole file, unless it can only be reached by a name that it has since lost."""
        path = _system.path_to(self.descriptor, name_of(self.file))
        shared = torch.serialization.get_default_mmap_options() == getattr(mmap, "MAP_SHARED", 1)

        def leads_here() -> bool:
            own = os.fstat(self.descriptor)
            return os.path.exists(path) and os.path.samestat(os.stat(path), own)

        if not leads_here():
            return None
        whole: Any = torch.UntypedStorage.from_file(path, shared, self.measure())
        return whole if leads_here() else None


class MemorySource(Source):
    """The engine cannot see where memory ends: check pieces against `size` first."""

    seeks_dearly = False

    def __init__(self, data: Any, name: str, file: io.BytesIO | None = None) -> None:
        super().__init__(file, name)
        self._origin = file.tell() if file else 0
        self._view = buffers.as_bytes_view(data)[self._origin :]
        self.size = len(self._view)

    def read(self, size: int) -> bytes | memoryview:
        data = self._view[self.position : self.position + size]
        self.seek(self.position + len(data))
        return data

    def seek(self, position: int) -> None:
        self.position = position
        if self.file:
            self.file.seek(self._origin + position)

    def _medium(self) -> tuple[engine.Medium, int]:
        return None, core.address_of(self._view)


class AddressSource(Source):
    """The process's memory, in which a position is an address."""

    def _medium(self) -> tuple[engine.Medium, int]:
        return None, 0


def name_of(file: Any) -> str:
    name = getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else "the stream"


def open_source(file: Any, head: bytes = b"") -> Source:
    """The fastest source for a file object, starting at the `head` just read from it."""
    name = name_of(file)
    if type(file) is io.BytesIO:
        file.seek(-len(head), os.SEEK_CUR)
        return MemorySource(file.getvalue(), name, file)  # shared, where getbuffer() would copy
    if hasattr(type(file), "expect") and isinstance(file, io.RawIOBase):
        return RangedSource(file, name, head)
    descriptor = _descriptor(file)
    if descriptor is None:
        return Source(file, name, head)
    return FileSource(file, name, head, descriptor)
