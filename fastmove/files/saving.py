"""Opening the target of a save, which is a path, a URL or a stream."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._compat import _system
from ..transfer.media import Sink
from .atomic import is_temporary, needs_sync, replacing
from .names import is_url, path_of
from .save_order import Turn

StorageOptions = Mapping[str, Any] | None


class Target:
    """Where one save goes. Making it takes that save's turn among those to the same path."""

    def __init__(self, f: Any, fsync: bool | None, storage_options: StorageOptions = None) -> None:
        self._stream, self._fsync = f, fsync
        self._path = path_of(f)
        self._turn = None if self._path is None else Turn(self._path)
        if self._path is None and not hasattr(f, "write"):
            raise TypeError(f"cannot save to {type(f).__name__}: pass a path or a binary stream")
        self.give_up = giving_up(f)
        self._remote = None
        if self._path is not None and is_url(self._path):
            from .remote import Remote  # importing fsspec takes a while

            self._remote = Remote(self._path, storage_options)

    def sink_for(self, file: Any) -> Sink:
        """The engine's medium for the file that `opened` has given."""
        if self._path is None or self._turn is None:
            return Sink(file, durable=bool(self._fsync))
        return Sink(file, needs_sync(self._path, self._fsync), is_temporary(file, self._turn))

    @contextlib.contextmanager
    def opened(self, size: int = 0) -> Iterator[Any]:
        """The stream to write to. `size` is roughly that of the file, if it is known."""
        if self._remote and self._turn:
            with self._remote.replacing(self._turn, size) as upload:
                yield upload
        elif self._path is not None and self._turn:
            with replacing(self._path, self._turn, self._fsync, size) as file:
                yield file
        else:
            descriptor = self._stream.fileno() if self._fsync else None  # fails before any write
            yield self._stream
            if hasattr(self._stream, "flush"):
                self._stream.flush()
            if descriptor is not None:
                _system.sync(descriptor)


def giving_up(stream: Any) -> Callable[[], None]:
    """What to call if a save to this stream fails. Closing an fsspec stream publishes it, which
    would replace the object with half a file. So one that was empty before the save is dropped."""
    if "fsspec" not in sys.modules or type(getattr(stream, "loc", None)) is not int or stream.loc:
        return lambda: None
    from .uploads import abandon

    return lambda: abandon(stream)
