"""Objects behind URLs, through fsspec. No error from here shows a credential."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ..errors import CorruptDataError
from . import background
from .names import shown
from .ranges import RangedFile
from .turns import Turn

T = TypeVar("T")

_REQUESTS = 8  # at a time
# Others that are not asynchronous may share one connection or one file among their calls.
_THREAD_SAFE = {"dbfs", "hdfs", "hf", "memory", "webhdfs"}
# What the back ends call the facts that change when an object is replaced.
_VERSION = re.compile(
    "size|etag|generation|version_?id|mtime|last.?modified|updated|created|blob_id|sha", re.I
)
_SECRET = re.compile("key|secret|token|pass|cred|auth|sas|sign|connection|header", re.I)


class Remote:
    """One URL."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.name, self._url, self._options = shown(url), url, dict(options or {})
        self._before: dict[str, Any] = {}
        self._fs, self._path = self._call(fsspec.url_to_fs, url, **self._options)

    def _call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as caught:
            error = self._explained(caught)
        raise error  # outside the handler, so that the back end's own error is not chained to it

    def _explained(self, error: Exception) -> Exception:
        text = shown(str(error.strerror if getattr(error, "strerror", None) else error))  # type: ignore[attr-defined]
        query = self._url.partition("?")[2]
        for secret in (*_secrets(self._options, False), query, *re.findall("=([^&]+)", query)):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        if isinstance(error, ImportError):
            return ImportError(f"{self.name} needs a package that is not installed. {text}")
        if text.startswith("Protocol not known"):
            cure = "Install the fsspec back end that has it, or check the spelling."
            return ImportError(f"cannot open {self.name}. {text}. {cure}")
        for kind, code in ((FileNotFoundError, errno.ENOENT), (PermissionError, errno.EACCES)):
            if isinstance(error, kind):
                return OSError(code, f"{os.strerror(code)} ({text})", self.name)
        code = error.errno if isinstance(error, OSError) and error.errno else errno.EIO
        return OSError(code, f"{type(error).__name__}: {text}", self.name)

    def _info(self) -> dict[str, Any]:
        self._fs.invalidate_cache(self._path)
        return self._call(self._fs.info, self._path)

    def is_folder(self) -> bool:
        self._before = self._info()
        return bool(self._before.get("type") == "directory")

    def names(self) -> list[str]:
        """Those in a folder."""
        paths = self._call(self._fs.ls, self._path, detail=False)
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def versions(self) -> dict[str, object]:
        """For each name in a folder, a value that changes when its object is replaced."""
        self._fs.invalidate_cache(self._path)
        return {
            posixpath.basename(facts["name"].rstrip("/")): [
                value for key, value in facts.items() if _VERSION.fullmatch(key)
            ]
            for facts in self._call(self._fs.ls, self._path, detail=True)
        }

    def make_folder(self) -> None:
        if not self._fs.async_impl:  # an object store has no folders
            self._call(self._fs.makedirs, self._path, exist_ok=True)

    def remove(self) -> None:
        self._call(self._fs.rm_file, self._path)

    def remove_folder(self) -> None:
        if not self._fs.async_impl:
            self._call(self._fs.rmdir, self._path)

    def files(self) -> list[str]:
        """The URLs of all that lies below a folder."""
        paths = self._call(self._fs.find, self._path)
        return [joined(self._url, posixpath.relpath(path, self._path)) for path in paths]

    @contextlib.contextmanager
    def reading(self, is_whole: bool) -> Iterator[Any]:
        """The block ends with an error if the object has been replaced meanwhile."""
        if _is_cache(self._fs):  # its copy may be of another version than the one that it describes
            with self._call(self._fs.open, self._path, "rb") as cached:
                yield cached
            return
        before = self._before or self._info()
        size, whole = before.get("size"), list[bytes]()
        # The base class's method opens a file, which would read ahead.
        is_plain = getattr(self._fs.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        get = functools.partial(
            self._fs.cat_file, self._path, **({"cache_type": "none"} if is_plain else {})
        )

        def fetch(start: int, end: int) -> bytes:
            data = whole[0] if whole else self._call(get, start=start, end=end)
            if len(data) == size != end - start:  # a server that ignores ranges
                whole[:], data = [data], data[start:end]
            if len(data) != end - start:
                raise CorruptDataError(f"{self.name} was cut short while it was being read.")
            return data

        if size and "http" in _protocols(self._fs):
            fetch(0, 1)  # or such a server would send all of it for each of the first requests
        file: Any
        if size is None:
            file = io.BytesIO(self._call(self._fs.cat_file, self._path))
            file.name = self.name
        else:
            is_safe = self._fs.async_impl or not _THREAD_SAFE.isdisjoint(_protocols(self._fs))
            file = RangedFile(fetch, size, self.name, _REQUESTS if is_safe else 1, is_whole)
        try:
            with file:
                yield file
        except Exception:
            with contextlib.suppress(OSError):
                self._check_unchanged(before)
            raise
        self._check_unchanged(before)

    def _check_unchanged(self, before: dict[str, Any]) -> None:
        after = self._info()
        if any(
            after.get(key, old) != old for key, old in before.items() if _VERSION.fullmatch(key)
        ):
            raise CorruptDataError(
                f"{self.name} was replaced while it was being read, so what was read may be a "
                "mixture, also in a target that it went into. Load it again."
            )

    @contextlib.contextmanager
    def replacing(self, turn: Turn, size: int) -> Iterator[_Upload]:
        """An object store shows nothing of an upload until it is committed. Elsewhere, opening a
        file empties it, so the upload goes to another name."""
        fs, base = self._fs, AbstractFileSystem
        can_move = type(fs).mv is not base.mv or type(fs).cp_file is not base.cp_file
        is_store = fs.async_impl or "hf" in _protocols(fs) or not can_move
        path = self._path
        if not is_store:
            if self._call(fs.isdir, path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
            path = posixpath.join(posixpath.dirname(path), os.path.basename(turn.temporary))
        file = self._call(fs.open, path, "wb", **({"autocommit": False} if is_store else {}))
        with contextlib.suppress(ValueError):  # the file system is shared, and would hold it
            fs.transaction.files.remove(file)
        is_published = False

        def publish() -> None:
            nonlocal is_published
            if is_store:
                self._call(file.commit)
            elif type(fs).mv is base.mv:  # which takes names for patterns
                self._call(fs.cp_file, path, self._path)
                self._call(fs.rm_file, path)
            else:
                self._call(fs.mv, path, self._path)
            is_published = True

        try:
            yield _Upload(lambda data: self._call(file.write, data))
            self._call(file.close)
            turn.finish(publish)
        finally:
            if not is_published:
                abandon(file)
            if not (is_published or is_store):
                with contextlib.suppress(Exception):
                    file.close()
                    fs.rm_file(path)
            fs.invalidate_cache(self._path)
            if _is_cache(fs):
                with contextlib.suppress(Exception):
                    fs.pop_from_cache(self._path)


class _Upload(io.BufferedIOBase):
    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write

    def write(self, data: Any) -> int:
        self._write(data)
        return memoryview(data).nbytes

    def writable(self) -> bool:
        return True


def abandon(file: Any) -> None:
    """Keeps an fsspec file from replacing its object with what it has so far, when it is closed."""
    if isinstance(file, AbstractBufferedFile) and file.mode in ("wb", "xb"):
        with contextlib.suppress(Exception):
            file.discard()
        file.closed = True


def joined(folder: str, name: str) -> str:
    """A query, such as a token for the whole folder, stays at the end."""
    path, mark, query = _split_query(folder)
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def folder_of(url: str) -> str:
    path, mark, query = _split_query(url)
    return f"{path.rpartition('/')[0]}{mark}{query}"


def _split_query(url: str) -> tuple[str, str, str]:
    """An object store's key may have a question mark."""
    return url.partition("?") if re.search("https?://", url) else (url, "", "")


def _is_cache(fs: Any) -> bool:
    return hasattr(type(fs), "pop_from_cache")


def _protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, is_secret or bool(_SECRET.search(str(key))))
    elif is_secret and isinstance(value, str):
        yield value


# Exit stops the executors that the back ends use before it waits for our threads. This runs first.
with contextlib.suppress(RuntimeError):  # exit has begun
    threading._register_atexit(background.queue.wait_for_all)  # type: ignore[attr-defined]
