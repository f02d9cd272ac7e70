"""Temporary files that have a name, and removing those whose writer was killed."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import secrets
import stat
import time

_NAME = re.compile(r"\.fastmove-(?:([0-9a-f]{12})-(\d{1,8})-)?[0-9a-f]{16}\.tmp")
_IDLE_S = 24 * 3600  # after which a writer on another host is taken to be dead
_SHARE = 20  # sweeping takes at most this fraction of the time, however large the folder

_next_sweep: dict[str, float] = {}


@functools.lru_cache(maxsize=1)
def _host(pid: int) -> str:
    """The same for all processes that can see each other's ids, until the machine restarts."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            facts = file.read() + os.readlink("/proc/self/ns/pid")
    except OSError:
        facts = secrets.token_hex()
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def new_name() -> str:
    return f".fastmove-{_host(pid := os.getpid())}-{pid}-{secrets.token_hex(8)}.tmp"


def claim(descriptor: int) -> None:
    """Where locks reach other hosts, this protects a writer that has been stopped for days."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def spare(path: str) -> None:
    """Marks a file that is complete, and that its user has been told of, as one to keep."""
    with contextlib.suppress(OSError):
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & 0o444)


def sweep(folder: str) -> None:
    start = time.monotonic()
    if start < _next_sweep.get(folder, 0):
        return
    with contextlib.suppress(OSError):
        for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):
                if _is_dead(path := os.path.join(folder, match[0]), match[1], match[2]):
                    os.unlink(path)
    _next_sweep.clear()
    _next_sweep[folder] = start + _SHARE * (time.monotonic() - start)


def _is_dead(path: str, host: str | None, pid: str) -> bool:
    found = os.lstat(path)
    if not (stat.S_ISREG(found.st_mode) and found.st_mode & 0o222):
        return False
    if host == _host(os.getpid()):
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        return False
    if time.time() - found.st_mtime < _IDLE_S:
        return False
    with open(path, "rb") as file, contextlib.suppress(OSError):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
