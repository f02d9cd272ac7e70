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

_files: weakref.WeakSet[Any] = weakref.WeakSet()
_opening = threading.RLock()  # a fork waits for a file that is being opened


def open_own(path: str, mode: str, flags: int | None = None) -> Any:
    """Like `open`, but of no use in a forked child. `flags` replace those that `mode` implies."""
    with _opening if not _may_block(path) else contextlib.nullcontext():
        file = open(path, mode, opener=lambda _, own: os.open(path, flags or own, 0o666))  # noqa: SIM115
        _files.add(file)
    return file


def _may_block(path: str) -> bool:
    """Opening a pipe waits for its other end, which may be a child that is yet to be forked."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def disconnect(file: Any, mode: str) -> None:
    """Its descriptor stays taken, but leads to the null device."""
    with open(os.devnull, mode) as nothing:
        os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


def _in_child() -> None:
    _opening._at_fork_reinit()  # type: ignore[attr-defined]
    for file in [file for file in _files if not file.closed]:
        disconnect(file, "rb")  # so that writing fails
    _files.clear()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_in_child
)
