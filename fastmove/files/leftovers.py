"""Temporary files that have a name, and removing those whose writer was killed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import secrets
import stat
import time
from pathlib import Path

from .._compat import _system

_NAME = re.compile(r"\.fastmove-(?:([0-9a-f]{12})-(\d{1,8})-)?[0-9a-f]{16}\.tmp")
_KEEP = ".keep"
_IDLE_S = 24 * 3600  # after which a writer on another host is taken to be dead
_SHARE = 20  # sweeping takes at most this fraction of the time, however large the folder

_next_sweep: dict[tuple[str, str], float] = {}


@functools.lru_cache(maxsize=1)
def _host(pid: int) -> str:
    """A name shared by all processes that can see each other's ids, until the machine restarts.
    Without /proc, each process counts as a host of its own."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            facts = file.read() + os.readlink("/proc/self/ns/pid")
    except OSError:
        facts = secrets.token_hex()
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def new_name() -> str:
    return f".fastmove-{_host(pid := os.getpid())}-{pid}-{secrets.token_hex(8)}.tmp"


def claim(descriptor: int) -> None:
    """Locks a temporary file. Another host takes one that is a day old for abandoned, unless it
    sees this lock."""
    _system.try_lock(descriptor, exclusive=True)


def spare(path: str, target: str) -> None:
    """Marks a complete file as one to keep until its target has been saved. With a second file,
    because some mounts can neither rename nor change a mode."""
    with contextlib.suppress(OSError):
        Path(path + _KEEP).write_bytes(os.fsencode(target))


def remove(path: str) -> None:
    for name in (path, path + _KEEP):
        with contextlib.suppress(OSError):  # some mounts delete nothing
            os.unlink(name)


def sweep(folder: str, saved: str = "") -> None:
    """Removes the files of dead writers. A spared one goes only if it was meant for `saved`, a
    target that has just been written."""
    start = time.monotonic()
    if start < _next_sweep.get((folder, saved), 0):
        return
    with contextlib.suppress(OSError):
        names = set(os.listdir(folder))
        for match in filter(None, map(_NAME.fullmatch, names)):
            with contextlib.suppress(OSError):
                path, is_spared = os.path.join(folder, match[0]), match[0] + _KEEP in names
                if is_spared and not (
                    saved and Path(path + _KEEP).read_bytes() == os.fsencode(saved)
                ):
                    continue
                if _is_dead(path, match[1], match[2]):
                    remove(path)
    if len(_next_sweep) > 100:
        _next_sweep.clear()
    _next_sweep[folder, saved] = start + _SHARE * (time.monotonic() - start)


def _is_dead(path: str, host: str | None, pid: str) -> bool:
    found = os.lstat(path)
    if not stat.S_ISREG(found.st_mode):
        return False
    if host == _host(os.getpid()):
        try:
            if int(pid) != os.getpid():  # so never on Windows, where signal 0 is Ctrl-C
                os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        return False
    if time.time() - found.st_mtime < _IDLE_S:
        return False
    with open(path, "rb") as file:
        return _system.try_lock(file.fileno(), exclusive=False)
