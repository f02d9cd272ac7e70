"""Opening what is to be loaded, which is a path, a model's folder or a stream."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import io
import os
import re
from collections.abc import Iterator
from typing import Any

from ..formats.selection import listed
from ..transfer.media import Source, name_of, open_source
from . import background
from .saving import path_of

# In the order in which Hugging Face's libraries prefer them.
_IN_A_FOLDER = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("*.safetensors.index.json", "*.bin.index.json", "*.safetensors", "*_model.bin"),
)


@contextlib.contextmanager
def opened(f: Any) -> Iterator[Source]:
    """A source that can seek. Pending saves to a path finish first."""
    path = path_of(f)
    if path is None and not hasattr(f, "read"):
        raise TypeError(f"cannot load from {type(f).__name__}: pass a path or a binary stream")
    if path is None:
        yield _source(f)
        return
    with contextlib.ExitStack() as files:

        def open_path(path: str) -> Source:
            background.queue.wait_for(path)
            return _source(files.enter_context(open(path, "rb")))

        path = _checkpoint_in(path) if os.path.isdir(path) else path
        source = open_path(path)
        source.beside = lambda name: open_path(os.path.join(os.path.dirname(path), name))
        yield source


def _source(file: Any) -> Source:
    name = name_of(file)
    if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
        file = io.BytesIO(file.read())  # a zip's directory comes last
    source = open_source(file)
    source.name = name
    return source


def _checkpoint_in(folder: str) -> str:
    """The weights in a Hugging Face folder."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = next(filter(None, (fnmatch.filter(names, pattern) for pattern in _IN_A_FOLDER)), [])
    if len(found) == 1 and not re.search(r"-\d+-of-\d+", found[0]):  # a shard without its index
        return os.path.join(folder, found[0])
    has = f"has {listed(found)} and no index for them all" if found else "has no model's weights"
    raise IsADirectoryError(errno.EISDIR, f"The folder {has}. Name the file to load", folder)
