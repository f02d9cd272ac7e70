"""Replacing a file so that a reader, or a crash, sees the old contents or the new.

Where that cannot be done, the new file is still finished first, and then copied over the old one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from .._compat import _system
from ..errors import warn
from . import leftovers
from .forks import open_own
from .save_order import Turn

_DESCRIPTOR_PATHS = ("/proc/", "/dev/fd/", "/dev/stdout", "/dev/stderr")
# The errors by which a file system declines an operation, as opposed to failing at it.
_REFUSALS = {
    *(errno.EACCES, errno.EBUSY, errno.EEXIST, errno.EINVAL, errno.EISDIR, errno.ENOSYS),
    *(errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EROFS, errno.EXDEV),
}
_COPY_BYTES = 4 << 20

_warned: set[str] = set()


def needs_sync(path: str, fsync: bool | None) -> bool:
    """Whether the new data has to be on the disk before it gets the name.

    A rename can reach the disk before the data does, and a power cut would then leave neither
    file. ext4 guards against that by itself, but not for blocks that were reserved, as ours are.
    """
    return os.path.isfile(path) if fsync is None else fsync


def is_temporary(file: object, turn: Turn) -> bool:
    """Whether `replacing` has given a new file, which nobody else knows of, and not the target."""
    return getattr(file, "name", None) in (os.path.dirname(turn.target), turn.temporary)


@contextlib.contextmanager
def replacing(path: str, turn: Turn, fsync: bool | None, size: int) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but the old file stays whole unless the block succeeds.

    `fsync` is as for `save`. `size` is roughly that of the new file, or zero if it is not known.

    The file's `name` tells which way was taken. It is the folder for a file that has no name yet,
    `turn.temporary` for a named one, the target if that is written in place, and the null device
    if a later save has made this one needless.
    """
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    special = old is not None and not stat.S_ISREG(old.st_mode)
    if special or not os.path.basename(path) or os.path.abspath(path).startswith(_DESCRIPTOR_PATHS):
        with open(path, "wb") as stream:  # a pipe or a device, or else open's own error
            yield stream
        return
    if old is not None and not _system.may_write(path):
        os.close(os.open(path, os.O_WRONLY))  # renaming would ignore that it is read-only

    folder, process = os.path.dirname(turn.target), os.getpid()
    try:
        file, refusal = _open_output(turn, folder, old is not None, size)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) if error.errno else error from None
    try:
        with file:
            if old is not None and refusal is None:
                _system.inherit(file, turn.target, old)
            yield file
            file.flush()
            is_synced = needs_sync(path, fsync)  # asked again, since a file may have appeared
            if is_synced and file.name != os.devnull:
                with contextlib.nullcontext() if fsync else _unless_refused():
                    _system.sync(file.fileno())
            if file.name == folder:
                _give_name(file, turn.temporary, is_synced)
        if file.name in (turn.target, os.devnull):
            turn.finish(lambda: None)
        else:
            refusal = _publish(turn, refusal, is_synced)
    except BaseException as error:
        if os.getpid() == process and not turn.is_spared:  # a forked child leaves it alone
            with contextlib.suppress(OSError):
                os.unlink(turn.temporary)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = path
        raise
    if fsync:
        with _unless_refused(), _folder_descriptor(folder) as directory:
            _system.sync(directory)
    if refusal and old is not None and folder not in _warned:
        _warned.add(folder)
        warn(
            f"{path} was saved by overwriting it, because {refusal}. A crash during that would "
            "have lost the old contents. To be safe, save under a new name or in another folder."
        )


def _open_output(turn: Turn, folder: str, exists: bool, size: int) -> tuple[BinaryIO, str | None]:
    """The file to write, and the reason why it will not be renamed, if that is known."""
    leftovers.sweep(folder)  # even a file without a name gets one, just before it is renamed
    if flags := _system.unnamed_file_flags():
        with _unless_refused():  # not even `kill -9` leaves it half written
            return open_own(folder, "r+b", flags), None
    try:
        return _create(turn.temporary), None
    except OSError as error:
        if not exists or error.errno not in _REFUSALS:
            raise
        refusal = f"its folder takes no new file ({error.strerror})"
    with contextlib.suppress(OSError):
        if shutil.disk_usage(scratch := tempfile.gettempdir()).free > size:
            leftovers.sweep(scratch)
            turn.temporary = os.path.join(scratch, os.path.basename(turn.temporary))
            file = _create(turn.temporary)
            os.chmod(turn.temporary, 0o600)
            return file, refusal
    return turn.open_target(), refusal


def _create(path: str) -> BinaryIO:
    file = open_own(path, "x+b")
    leftovers.claim(file.fileno())
    return file


def _give_name(file: BinaryIO, name: str, fsync: bool) -> None:
    """Links an unnamed file into its folder, or copies it there if links are refused."""
    # Only with a directory descriptor does Python ask for the link to be followed.
    with _unless_refused(), _folder_descriptor(_system.OWN_DESCRIPTORS) as descriptors:
        os.link(str(file.fileno()), name, src_dir_fd=descriptors)
        return
    file.seek(0)
    with _create(name) as named:
        _copy(file, named, fsync)


def _publish(turn: Turn, refusal: str | None, fsync: bool) -> str | None:
    """Puts the temporary file in place. Returns the reason if that was not done by renaming."""
    if refusal is None:
        try:
            turn.finish(lambda: os.replace(turn.temporary, turn.target))
            return None
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            refusal = f"it cannot be replaced by renaming ({error.strerror})"
    turn.finish(lambda: _overwrite(turn, fsync))
    return refusal


def _overwrite(turn: Turn, fsync: bool) -> None:
    """Copies the finished file over the target, and keeps it if that fails."""
    with open_own(turn.temporary, "rb") as source:
        turn.is_spared = True  # from here on it may be the only whole copy
        leftovers.spare(turn.temporary, turn.target)
        try:
            with turn.open_target() as target:
                _copy(source, target, fsync)
        except BaseException as error:
            kept = f"The complete new file is {turn.temporary}: move it to a safe place"
            if isinstance(error, OSError):
                raise OSError(error.errno, f"{error.strerror}. {kept}", turn.target) from error
            warn(f"{turn.target} is only partly written. {kept}.")
            raise
    leftovers.remove(turn.temporary)
    leftovers.sweep(os.path.dirname(turn.temporary), turn.target)


def _copy(source: BinaryIO, target: BinaryIO, fsync: bool) -> None:
    shutil.copyfileobj(source, target, _COPY_BYTES)
    target.flush()
    if fsync:
        with _unless_refused():
            _system.sync(target.fileno())


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


@contextlib.contextmanager
def _folder_descriptor(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)  # which Windows refuses
    try:
        yield descriptor
    finally:
        os.close(descriptor)
