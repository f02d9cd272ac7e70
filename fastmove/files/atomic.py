"""Replacing a file so that a reader, or a crash, sees the old contents or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from .turns import Turn

_DESCRIPTOR_PATHS = ("/proc/", "/dev/fd/", "/dev/stdout", "/dev/stderr")


@contextlib.contextmanager
def replacing(path: str, turn: Turn, fsync: bool) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but the old file stays whole unless the block succeeds."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    special = old is not None and not stat.S_ISREG(old.st_mode)
    if special or not os.path.basename(path) or os.path.abspath(path).startswith(_DESCRIPTOR_PATHS):
        with open(path, "wb") as file:  # a pipe or a device, or else open's own error
            yield file
        return
    if old is not None:
        os.close(os.open(path, os.O_WRONLY))  # renaming would ignore that it is read-only

    target, temporary = turn.target, turn.temporary
    folder = os.path.dirname(target)
    try:
        descriptor, named = _create(folder, temporary)
    except OSError as error:
        hint = "" if old is None else " (replacing it safely needs a new file in its folder)"
        raise OSError(error.errno, f"{error.strerror}{hint}", path) from None
    try:
        with open(descriptor, "wb") as file:
            if old is not None:
                _inherit(descriptor, target, old)
            yield file
            file.flush()
            if fsync:
                os.fsync(descriptor)
            if not named:
                _link(descriptor, temporary)
        turn.replace()
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = path
        raise
    if fsync:
        with _opened(folder) as directory:
            os.fsync(directory)


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _create(folder: str, temporary: str) -> tuple[int, bool]:
    """A file without a name where that is possible, so that not even `kill -9` leaves it."""
    if os.path.isdir("/proc/self/fd"):
        try:
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
    return os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), True


def _link(descriptor: int, name: str) -> None:
    # Only with a directory descriptor does Python ask for the link to be followed.
    with _opened("/proc/self/fd") as descriptors:
        os.link(str(descriptor), name, src_dir_fd=descriptors)


def _inherit(descriptor: int, target: str, old: os.stat_result) -> None:
    """Keeps the owner, mode and extended attributes, as far as this user and file system can."""
    for owner in (-1, old.st_uid):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        for name in os.listxattr(target):
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(target, name))
