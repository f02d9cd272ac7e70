"""Opening the target of a save, which is a path or a stream."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from .atomic import replacing
from .turns import Turn


def path_of(target: object) -> str | None:
    return os.fsdecode(target) if isinstance(target, (str, bytes, os.PathLike)) else None


class Target:
    """Where one save goes. Making it takes that save's turn among those to the same path."""

    def __init__(self, f: Any, fsync: bool) -> None:
        self._stream, self._fsync = f, fsync
        self._path = path_of(f)
        self._turn = None if self._path is None else Turn(self._path)
        if self._path is None and not hasattr(f, "write"):
            raise TypeError(f"cannot save to {type(f).__name__}: pass a path or a binary stream")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        if self._path is not None and self._turn:
            with replacing(self._path, self._turn, self._fsync) as file:
                yield file
            return
        descriptor = self._stream.fileno() if self._fsync else None  # fails before any write
        yield self._stream
        if hasattr(self._stream, "flush"):
            self._stream.flush()
        if descriptor is not None:
            os.fsync(descriptor)
