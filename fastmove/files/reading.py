"""Opening what is to be loaded, which is a path or a stream."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from ..transfer.media import Source, name_of, open_source
from . import background
from .saving import path_of


@contextlib.contextmanager
def opened(f: Any) -> Iterator[Source]:
    """A source that can seek. Pending saves to a path finish first."""
    path = path_of(f)
    if path is None and not hasattr(f, "read"):
        raise TypeError(f"cannot load from {type(f).__name__}: pass a path or a binary stream")
    background.queue.wait_for(path)
    with contextlib.nullcontext(f) if path is None else open(path, "rb") as file:
        name = name_of(file)
        if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
            file = io.BytesIO(file.read())  # a zip's directory comes last
        source = open_source(file)
        source.name = name
        yield source
