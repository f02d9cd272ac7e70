"""What only some operating systems have, each with what stands in for it on the others."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import io
import math
import mmap
import os
import stat
from collections.abc import Callable
from typing import Any, BinaryIO

fcntl: Any
try:
    import fcntl
except ImportError:
    fcntl = None

IS_WINDOWS = os.name == "nt"
OWN_DESCRIPTORS = "/proc/self/fd"
_HUGE_PAGE_BYTES = 2 << 20


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which a system without fork lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def unlock_in_child(lock: Any) -> None:
    """Frees a lock in each forked child, where the thread that held it does not exist."""
    at_fork(after_in_child=lambda: lock._at_fork_reinit())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def advise_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages in memory about to be filled: page faults cost more than the copy."""
    if size >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = address % mmap.PAGESIZE
        pages = ctypes.c_void_p(address - lead), ctypes.c_size_t(size + lead)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_HUGEPAGE)


def is_positioned(file: io.FileIO) -> bool:
    """Whether a file reads and writes any number of bytes at any position."""
    if fcntl is None:
        return "a" not in file.mode
    return not fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_APPEND | getattr(os, "O_DIRECT", 0))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Reads up to `size` bytes without moving the file's position, or none if there is no pread."""
    return os.pread(descriptor, size, offset) if hasattr(os, "pread") else b""


def may_write(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def try_lock(descriptor: int, exclusive: bool) -> bool:
    """False if somebody else holds the lock. Where there are no locks, nobody does."""
    try:
        if fcntl:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def hold_folder(folder: str) -> tuple[bool, Callable[[], None]]:
    """Returns whether nobody else was holding the folder, and what lets go of it, as a kill does.

    Windows cannot lock a folder. There the holders share a byte of memory that is named after it.
    That starts as zero, and is gone with the last of them.
    """
    if IS_WINDOWS:
        name = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(folder)))).hexdigest()
        shared = mmap.mmap(-1, 1, tagname=f"fastmove-{name}")  # type: ignore[call-arg]
        is_alone, shared[0] = not shared[0], 1
        return is_alone, shared.close
    descriptor = os.open(folder, os.O_RDONLY)
    is_alone = try_lock(descriptor, exclusive=True)
    try_lock(descriptor, exclusive=False)
    return is_alone, functools.partial(os.close, descriptor)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS leaves the data in the drive's cache otherwise
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def unnamed_file_flags() -> int | None:
    """The flags, if any, for a file that has no name until it is linked via `OWN_DESCRIPTORS`."""
    is_offered = hasattr(os, "O_TMPFILE") and os.path.isdir(OWN_DESCRIPTORS)
    return os.O_TMPFILE | os.O_RDWR if is_offered else None


def path_to(descriptor: int, name: str) -> str:
    """The best path to an open file. Only its descriptor's is sure to lead to it still."""
    return f"{OWN_DESCRIPTORS}/{descriptor}" if os.path.isdir(OWN_DESCRIPTORS) else name


def inherit(file: BinaryIO, path: str, old: os.stat_result) -> None:
    """Gives a file the owner, mode and extended attributes of another, as far as this user and
    this system can."""
    descriptor = file.fileno()
    for owner in (-1, old.st_uid):
        with contextlib.suppress(OSError, AttributeError):
            os.fchown(descriptor, owner, old.st_gid)
    with contextlib.suppress(OSError, AttributeError):
        os.chmod(descriptor if os.chmod in os.supports_fd else file.name, stat.S_IMODE(old.st_mode))
        for name in os.listxattr(path):
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(path, name))


def is_open_here(file: os.stat_result) -> bool:
    """Whether this process has a descriptor of the file, where those can be listed."""
    with contextlib.suppress(OSError):
        for number in os.listdir(OWN_DESCRIPTORS if os.path.isdir(OWN_DESCRIPTORS) else "/dev/fd"):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(int(number)), file):
                    return True
    return False
