"""Loading one pickle of any origin: a record by the fast reader, the rest by an unpickler."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

from ..errors import CorruptDataError, cut_short, damaged
from ..tensors.placement import placement_for
from ..transfer.buffers import as_bytes_view
from ..transfer.media import MemorySource, name_of, open_source
from . import record
from .record import SIGNATURE, ReadOptions
from .substitutes import Substitutes, substituting
from .torchzip.layout import LOCAL_MAGIC

_OPENING_BYTES = 2 + len(SIGNATURE)


def is_record(head: bytes) -> bool:
    return head[:1] == pickle.PROTO and head[2:_OPENING_BYTES] == SIGNATURE


def _may_be_record(head: bytes) -> bool:
    return pickle.PROTO.startswith(head[:1]) and SIGNATURE.startswith(head[2:_OPENING_BYTES])


def loads(data: Any, options: ReadOptions) -> Any:
    view = as_bytes_view(data)
    head = bytes(view[:_OPENING_BYTES])
    if is_record(head):
        return record.read(MemorySource(view, "the pickle"), options)
    return _load_other(
        io.BytesIO(data if type(data) is bytes else view),
        options,
        "the pickle",
        lambda: head,
        lambda word: re.search(word, view) is not None,
        pickle.Unpickler,
    )


def load(file: Any, options: ReadOptions, pickle_module: Any = pickle) -> Any:
    """Never reads past the end of the pickle, so it neither blocks on a pipe nor loses the next."""
    if not (hasattr(file, "read") and hasattr(file, "readline")):
        raise TypeError("file must have 'read' and 'readline' attributes")
    head, taken = _look(file)
    if is_record(head):
        return record.read(open_source(file, taken), options)
    reader = _Replay(file, taken) if taken else file
    opening = (lambda: reader.seen) if taken else (lambda: head)
    return _load_other(
        reader, options, name_of(file), opening, lambda word: True, pickle_module.Unpickler
    )


def _look(file: Any) -> tuple[bytes, bytes]:
    """The first bytes, and those of them that had to be taken from the file."""
    head = b""
    if type(file) is io.BytesIO:
        head = file.read(_OPENING_BYTES)
        file.seek(-len(head), io.SEEK_CUR)
        return head, b""
    if hasattr(file, "peek"):
        head = bytes(file.peek(_OPENING_BYTES)[:_OPENING_BYTES])
        if len(head) == _OPENING_BYTES or not _may_be_record(head):
            return head, b""
    # No pickle ends inside the opening of a record, so each of these bytes is due.
    head = b""
    while len(head) < _OPENING_BYTES and _may_be_record(head) and (byte := file.read(1)):
        head += byte
    return head, head


class _Replay:
    """A file with its first bytes put back."""

    def __init__(self, file: Any, head: bytes) -> None:
        self._file = file
        self._head = io.BytesIO(head)
        self.seen = b""

    def _note(self, data: bytes) -> bytes:
        if len(self.seen) < _OPENING_BYTES:
            self.seen += data[: _OPENING_BYTES - len(self.seen)]
        return data

    def read(self, size: int) -> bytes:
        parts = [self._head.read(size)]
        size -= len(parts[0])
        while size and (part := self._file.read(size)):
            parts.append(part)
            size -= len(part)
        return self._note(b"".join(filter(None, parts)))

    def readline(self) -> bytes:
        line = self._head.readline()
        return self._note(line if line.endswith(b"\n") else line + self._file.readline())


def _load_other(
    file: Any,
    options: ReadOptions,
    name: str,
    opening: Callable[[], bytes],
    mentions: Callable[[bytes], bool],
    base: type,
) -> Any:
    unpickler = substituting(base)(file, buffers=options.buffers, **options.keywords)
    unpickler.substitutes = Substitutes(placement_for(options.map_location), mentions)
    try:
        with unpickler.substitutes.loading():
            return unpickler.load()
    except Exception as error:
        raise diagnosed(error, opening(), name) from error.__cause__


def diagnosed(error: Exception, head: bytes, name: str) -> Exception:
    """What an unpickler's error means, given how the data began."""
    if head and len(head) < _OPENING_BYTES and _may_be_record(head):
        return cut_short(name, "its header", _OPENING_BYTES, len(head))
    if head.startswith(LOCAL_MAGIC):
        return CorruptDataError(f"{name} is a zip, not a pickle. Open it with fastmove.load.")
    differences = sum(a != b for a, b in zip(head[2:], SIGNATURE))
    if len(head) >= _OPENING_BYTES // 2 and differences <= 4 and not is_record(head):
        return damaged(name, "its first bytes are not quite those of a fastmove record")
    if type(error) is pickle.UnpicklingError:
        return CorruptDataError(f"{name} is cut short, damaged or not a pickle: {error}")
    return error
