"""Replacing an object behind a URL, so that a failure leaves the old one.

A known object store does that by itself. Anywhere else, opening a file may empty it and a rename
may do nothing, so the new file is finished under another name, and each later step is checked.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import io
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from fsspec.spec import AbstractBufferedFile

from ..errors import warn
from . import backends
from .remote_path import RemotePath
from .requests import Requests
from .save_order import Turn

_COPY_BYTES = 4 << 20


class Upload(io.BufferedIOBase):
    """The stream of an upload. A back end sends all that it holds once that is a block or more, and
    Cloudflare's R2 demands equal parts. So writes are cut at the ends of blocks."""

    def __init__(self, file: Any, call: Requests) -> None:
        self._file, self._call, self._written = file, call, 0
        self._block_bytes = file.blocksize if isinstance(file, AbstractBufferedFile) else 0

    def write(self, data: Any) -> int:
        start = self._written
        if not self._block_bytes:
            self._call(self._file.write, data)
            return memoryview(data).nbytes
        rest = memoryview(data).cast("B")
        while rest:
            part = rest[: self._block_bytes - self._written % self._block_bytes]
            self._call(self._file.write, part)
            self._written, rest = self._written + len(part), rest[len(part) :]
        return self._written - start

    def writable(self) -> bool:
        return True


@contextlib.contextmanager
def replacing(target: RemotePath, turn: Turn, size: int) -> Iterator[Any]:
    """A stream whose contents replace the target if the block succeeds. It is a store's own upload,
    a sibling that is renamed, or else a local file. `size` is as for `atomic.replacing`."""
    direct = target.without_cache()
    fs, store = direct.fs, backends.store_of(direct.fs)
    staged = direct.sibling(os.path.basename(turn.temporary))
    file = None
    if not store:
        with contextlib.suppress(OSError):  # as `fsspec.open` does. Opening will say what is wrong.
            direct.call(fs.makedirs, posixpath.dirname(direct.path), exist_ok=True)
    if store or backends.implements(fs, "mv") or backends.implements(fs, "cp_file"):
        try:
            file = staged.open("wb")  # which costs a known store no request
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
    if file is None:
        way = _through_local_file(target, turn)
    elif store and type(file).__name__ == store.file_class:
        abandon(file)
        way = _committing(direct, turn, store, _part_bytes(size, store, file.blocksize))
    else:
        way = _through_sibling(direct, turn, staged, file)
    try:
        with way as upload:
            yield upload
    finally:
        target.forget()


def _part_bytes(size: int, store: backends.Store, usual: int) -> int:
    """A tenth of the parts are kept in reserve, since the size is only roughly known."""
    if not store.most_parts:
        return usual
    least = size / (0.9 * store.most_parts)
    return usual if least <= usual else (int(least) >> 20) + 1 << 20


@contextlib.contextmanager
def _committing(
    target: RemotePath, turn: Turn, store: backends.Store, part_bytes: int
) -> Iterator[Any]:
    file = target.open("wb", block_size=part_bytes, autocommit=not store.has_commit)
    with contextlib.suppress(ValueError):  # or fsspec's shared transaction would keep it alive
        target.fs.transaction.files.remove(file)
    with contextlib.ExitStack() as unless_published:
        unless_published.callback(abandon, file)

        def publish() -> None:
            target.call(file.commit if store.has_commit else file.close)
            unless_published.pop_all()

        yield Upload(file, target.call)
        if store.has_commit:
            target.call(file.close)
        turn.finish(publish)


@contextlib.contextmanager
def _through_sibling(
    target: RemotePath, turn: Turn, staged: RemotePath, file: Any
) -> Iterator[Any]:
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(staged.discard)

        def publish() -> None:
            new = staged
            # Some FTP servers hide a name that starts with a dot, and no step could be checked.
            if not staged.facts_if_any():
                new = staged.sibling(posixpath.basename(staged.path).lstrip("."))
                cleanup.callback(new.discard)
                staged.call(staged.fs.mv, staged.path, new.path)
            with _saying_what_is_left(target, new.path, cleanup.pop_all) as old:
                _put_in_place(new, target, old is not None)

        with _closing(file, target.call):
            if (target.facts_if_any() or {}).get("type") == "directory":
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), target.call.name)
            yield Upload(file, target.call)
        turn.finish(publish)


@contextlib.contextmanager
def _through_local_file(target: RemotePath, turn: Turn) -> Iterator[Any]:
    """Stages a save locally, if the back end cannot rename or the folder takes no new file."""
    descriptor, path = tempfile.mkstemp(prefix="fastmove-")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.unlink, path)

        def publish() -> None:
            with _saying_what_is_left(target, f"{path} on this machine", cleanup.pop_all):
                file.seek(0)
                _overwrite(target, file.read)

        with open(descriptor, "w+b") as file:
            yield file
            turn.finish(publish)


def _put_in_place(staged: RemotePath, target: RemotePath, exists: bool) -> None:
    """Replaces the target in the safest way that works: one rename, two, or a copy over it."""
    if _try_rename(staged, target):
        return
    # WebHDFS, SMB and others rename only to a free name. Some `mv`s take a source for a pattern.
    aside = target.sibling(f"{posixpath.basename(target.path)}{posixpath.basename(staged.path)}")
    may_step_aside = exists and not glob.has_magic(target.path)
    try:
        is_done = may_step_aside and _try_rename(target, aside) and _try_rename(staged, target)
    finally:
        if may_step_aside and aside.facts_if_any() and not target.facts_if_any():
            _try_rename(aside, target)
    if not is_done:
        with contextlib.closing(staged.open("rb")) as source:
            _overwrite(target, functools.partial(staged.call, source.read))
    aside.discard()


def _try_rename(source: RemotePath, target: RemotePath) -> bool:
    """Tries to rename, and looks whether that has happened: neither an error nor its absence
    proves anything, since a reply may be lost and a refusal may be silent."""
    fs, size = source.fs, source.facts().get("size")

    def has_arrived() -> bool:
        found = target.facts_if_any()
        return found is not None and found.get("size") == size

    with contextlib.suppress(OSError):
        if backends.implements(fs, "mv"):
            source.call(fs.mv, source.path, target.path)
        else:  # fsspec's own `mv` does the same, but takes names for patterns
            old = target.version(target.facts_if_any() or {})  # which may have the same size
            source.call(fs.cp_file, source.path, target.path)
            if not has_arrived() or target.version(target.facts()) == old:
                return False
            source.discard()
            return True
    if source.facts_if_any():
        return False
    if not has_arrived():
        text = "The new file was renamed, but something else has that name now"
        raise OSError(errno.EIO, text, source.call.name)
    return True


def _overwrite(target: RemotePath, read: Callable[[int], bytes]) -> None:
    with _closing(target.open("wb"), target.call) as file:
        upload = Upload(file, target.call)
        while data := read(_COPY_BYTES):
            upload.write(data)


@contextlib.contextmanager
def _saying_what_is_left(
    target: RemotePath, new: str, keep_new: Callable[[], object]
) -> Iterator[Any]:
    """Yields the old object's version. If the block fails and that is not seen to be still there,
    the new file may be the only whole one: it is kept, and the user is told."""

    def version() -> object:
        with contextlib.suppress(OSError):
            facts = target.without_cache().facts_if_any()
            return facts and target.version(facts)
        return object()  # unknown, and so equal to no other

    old = version()
    try:
        yield old
    except BaseException as error:
        if version() == old:
            raise
        keep_new()
        left = f"The old contents may be lost. Unless it has arrived, the whole new file is {new}"
        if isinstance(error, OSError):
            raise OSError(error.errno, f"{error.strerror}. {left}", target.call.name) from None
        warn(f"The save to {target.call.name} was interrupted. {left}.")
        raise


@contextlib.contextmanager
def _closing(file: Any, call: Requests) -> Iterator[Any]:
    try:
        yield file
        call(file.close)
    except BaseException:
        abandon(file)
        with contextlib.suppress(Exception):
            file.close()
        raise


def abandon(file: Any) -> None:
    """Keeps an fsspec file from replacing its object with what it has so far, when it is closed."""
    if isinstance(file, AbstractBufferedFile) and file.mode in ("wb", "xb"):
        with contextlib.suppress(Exception):
            file.discard()
        file.closed = True
