"""Objects behind URLs, through fsspec. No error from here shows a credential."""

from __future__ import annotations

import contextlib
import functools
import io
import posixpath
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.spec import AbstractBufferedFile

from ..errors import CorruptDataError
from . import backends, background, uploads
from .names import joined
from .ranges import RangedFile
from .remote_path import RemotePath
from .requests import Requests
from .save_order import Turn
from .siblings import replaced

_REQUESTS = 8  # at a time


class Remote:
    """The object or the folder at one URL."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._call = url, Requests(url, options or {})
        self.name = self._call.name
        fs, path = self._call(fsspec.url_to_fs, url, **(options or {}))
        while type(fs) is DirFileSystem:  # which claims every ability, whatever it wraps
            fs, path = fs.fs, f"{fs.path.rstrip('/')}/{path}".rstrip("/")
        self._fs, self._path, self._entry = fs, path, RemotePath(fs, path, self._call)

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        """What the file system said of the object when it was first asked."""
        return self._entry.facts()

    def is_folder(self) -> bool:
        return bool(self._facts.get("type") == "directory")

    def version(self) -> object:
        """A value that changes when the object is replaced, as it was at the first look."""
        return RemotePath.version(self._facts)

    def names(self) -> list[str]:
        """The names of the entries in this folder."""
        return list(self._entry.listing())

    def versions(self) -> dict[str, object]:
        """For each name in a folder, a value that changes when its object is replaced."""
        listing = self._entry.listing()
        return {name: list(RemotePath.version(facts).values()) for name, facts in listing.items()}

    def make_folder(self) -> None:
        if not backends.store_of(self._entry.without_cache().fs):
            self._call(self._fs.makedirs, self._path, exist_ok=True)

    def remove(self) -> None:
        self._call(self._fs.rm_file, self._path)

    def remove_folder(self) -> None:
        """Removes the folder if it is empty. Not on Arrow, whose `rmdir` deletes contents too."""
        fs = self._entry.without_cache().fs
        if not (backends.store_of(fs) or backends.is_arrow(fs) or self.names()):
            self._call(fs.rmdir, self._path)

    def files(self) -> list[str]:
        """The URLs of all that lies below a folder."""
        paths = self._call.patiently(self._fs.find, self._path)
        return [joined(self._url, posixpath.relpath(path, self._path)) for path in paths]

    def replacing(self, turn: Turn, size: int) -> contextlib.AbstractContextManager[Any]:
        """A stream for the new contents, of about that size, or zero if that is not known."""
        return uploads.replacing(self._entry, turn, size)

    @contextlib.contextmanager
    def reading(self, is_whole: bool) -> Iterator[Any]:
        """The object as a file. The block ends with an error if it has been replaced meanwhile."""
        if backends.is_cache(self._fs):  # its copy may be of another version than it describes
            with self._call.patiently(self._fs.open, self._path, "rb") as cached:
                yield cached
            return
        size = self._facts.get("size")
        try:
            with self._downloaded() if size is None else self._ranged(size, is_whole) as file:
                yield file
        except Exception:
            with contextlib.suppress(OSError):
                self._check_unchanged()
            raise
        self._check_unchanged()

    def _downloaded(self) -> io.BytesIO:
        file = io.BytesIO(self._call.patiently(self._fs.cat_file, self._path))
        file.name = self.name
        return file

    @contextlib.contextmanager
    def _ranged(self, size: int, is_whole: bool) -> Iterator[RangedFile]:
        whole: list[bytes] = []  # the object, once a server has sent all of it

        def fetch(start: int, end: int) -> bytes:
            data = whole[0] if whole else self._call.patiently(get, start, end)
            if len(data) == size != end - start:  # a server that ignores ranges
                whole[:], data = [data], data[start:end]
            if len(data) != end - start:
                raise CorruptDataError(f"{self.name} was cut short while it was being read.")
            return data

        with self._range_getter() as (get, is_concurrent):
            if size and "http" in backends.protocols(self._fs):
                fetch(0, 1)  # alone, or a server that ignores ranges would send it all many times
            requests = _REQUESTS if is_concurrent else 1
            with RangedFile(fetch, size, self.name, requests, is_whole) as file:
                yield file

    @contextlib.contextmanager
    def _range_getter(self) -> Iterator[tuple[Callable[[int, int], bytes], bool]]:
        """A function of a start and an end, and whether threads may call it at the same time."""
        if backends.serves_ranges(self._fs):
            yield (lambda start, end: self._fs.cat_file(self._path, start=start, end=end)), True
            return
        file, lock = self._call.patiently(self._fs.open, self._path, "rb"), threading.Lock()

        def read(start: int, end: int) -> bytes:
            parts = []
            with lock:
                file.seek(start)
                while start < end and (part := file.read(end - start)):
                    parts.append(part)
                    start += len(part)
            return b"".join(parts)

        try:
            if isinstance(file, AbstractBufferedFile):  # past its cache, which would read ahead
                yield file.cache.fetcher, backends.is_thread_safe(self._fs)
            else:
                yield read, False
        finally:
            with lock, contextlib.suppress(Exception):
                file.close()

    def _check_unchanged(self) -> None:
        after = self._entry.facts()
        if any(after.get(key, old) != old for key, old in RemotePath.version(self._facts).items()):
            raise replaced(self.name)


# At exit, Python stops the executors that the back ends use, and only then waits for our thread.
# Hooks run in reverse order, so this later one lets pending uploads finish while they still can.
with contextlib.suppress(RuntimeError):  # exit has begun
    threading._register_atexit(background.queue.wait_for_all)  # type: ignore[attr-defined]
