"""Opening the target of a save, which is a path or a stream."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from .atomic import replacing


def path_of(target: object) -> str | None:
    return os.fsdecode(target) if isinstance(target, (str, bytes, os.PathLike)) else None


@contextlib.contextmanager
def opened(target: Any, fsync: bool) -> Iterator[Any]:
    path = path_of(target)
    if path is not None:
        with replacing(path, fsync) as file:
            yield file
        return
    if not hasattr(target, "write"):
        raise TypeError(f"cannot save to {type(target).__name__}: pass a path or a binary stream")
    descriptor = target.fileno() if fsync else None  # fails before anything is written
    yield target
    if hasattr(target, "flush"):
        target.flush()
    if descriptor is not None:
        os.fsync(descriptor)
