"""Keeping open files from forked children.

A DataLoader worker that is forked during a save or a load would hold the file for as long as it
lives, and with it the space of a checkpoint that has long been deleted.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Any

from .._compat import _system

_files: weakref.WeakSet[Any] = weakref.WeakSet()
_opening: list[tuple[int, threading.Lock]] = []  # by which thread, and held meanwhile


def open_own(path: str, mode: str, flags: int | None = None) -> Any:
    """Like `open`, but of no use in a forked child. `flags` replace those that `mode` implies."""
    entry = threading.get_ident(), threading.Lock()
    with entry[1]:
        try:
            _opening.append(entry)
            file = open(path, mode, opener=lambda _, own: os.open(path, flags or own, 0o666))  # noqa: SIM115
            _files.add(file)
            return file
        finally:
            with contextlib.suppress(ValueError):
                _opening.remove(entry)


def _before_fork() -> None:
    """Waits for other threads to finish opening their files, so that the child knows of them all.
    The wait is bounded: opening a pipe waits for its other end, which may be this very child."""
    for thread, lock in _opening[:]:
        if thread != threading.get_ident() and lock.acquire(timeout=1):
            lock.release()


def disconnect(file: Any, mode: str) -> None:
    """Points a file's descriptor at the null device, so that its number stays taken."""
    with open(os.devnull, mode) as nothing:
        os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


def _in_child() -> None:
    _opening.clear()
    for file in [file for file in _files if not file.closed]:
        disconnect(file, "rb")  # so that writing fails
    _files.clear()


_system.at_fork(before=_before_fork, after_in_child=_in_child)
