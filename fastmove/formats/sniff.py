"""From the first bytes to a reader."""

from __future__ import annotations

import io
import pickle
import re
from typing import Any

from ..errors import CorruptDataError
from ..transfer.buffers import as_bytes_view
from ..transfer.media import MemorySource, Source, name_of, open_source
from .base import Reader
from .legacy import LegacyReader, TarReader
from .pickles import PickleReader, Replay
from .record.layout import OPENING_BYTES, is_record, may_be_record
from .record.reader import RecordReader
from .safetensors import MAX_HEADER_BYTES, SafetensorsReader
from .sharded import ShardedReader, weight_map
from .torchzip.layout import LOCAL_MAGIC
from .torchzip.reader import ZipReader

_LEGACY_MAGIC = pickle.LONG1 + b"\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_UNPACK = "Unpack it first."
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    b"\x1f\x8b": f"a gzip file. {_UNPACK}",
    b"BZh": f"a bzip2 file. {_UNPACK}",
    b"\xfd7zXZ": f"an xz file. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"a zstd file. {_UNPACK}",
    b"\x93NUMPY": "a NumPy array. Open it with numpy.load.",
    b"\x89HDF": "an HDF5 file. Open it with h5py.",
    b"GGUF": "a GGUF file. Open it with gguf.",
    b"PK\5\6": "an empty zip.",
}


def reader_for(source: Source) -> Reader:
    """For a source that can seek. Raises for what is known to be no checkpoint."""
    head = bytes(source.read(512))
    source.seek(0)
    if not head:
        raise CorruptDataError(f"{source.name} is empty. Its writer or its download failed.")
    if LOCAL_MAGIC.startswith(head[:4]):
        return ZipReader(source)
    if is_record(head):
        return RecordReader(source)
    if head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES:
        return SafetensorsReader(source)
    if head[:1] == pickle.PROTO:
        is_legacy = head.find(_LEGACY_MAGIC, 0, 24) in (2, 11)
        return LegacyReader(source) if is_legacy else PickleReader(source, head[:OPENING_BYTES])
    if head[257:262] == b"ustar":
        return TarReader(source)
    what = next((text for magic, text in _IMPOSTORS.items() if head.startswith(magic)), None)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        what = "an HTML or XML page, probably a server's error. Download it again."
    elif text.startswith(b"{"):
        if (files := weight_map(source)) is not None:
            return ShardedReader(source, files, reader_for)
        what = "JSON, probably a server's error. Download it again."
    elif what is None and head[:1] not in b"()]}cdlILFNSVXUKMJG":  # how older pickles start
        what = f"of no known format: it starts with {head[:16]!r}."
    if what:
        raise CorruptDataError(f"{source.name} is not a checkpoint. It is {what}")
    return PickleReader(source, head[:OPENING_BYTES])


def pickle_in(data: Any) -> Reader:
    """For the bytes of what the caller says is a pickle, and so is a record or else ordinary."""
    view = as_bytes_view(data)
    head = bytes(view[:OPENING_BYTES])
    if is_record(head):
        return RecordReader(MemorySource(view, "the pickle"))
    source = Source(io.BytesIO(data if type(data) is bytes else view), "the pickle")
    return PickleReader(source, head, lambda word: re.search(word, view) is not None)


def next_pickle(file: Any) -> Reader:
    """The same for a file. It never reads past the pickle, so a pipe neither blocks nor loses."""
    if not (hasattr(file, "read") and hasattr(file, "readline")):
        raise TypeError("file must have 'read' and 'readline' attributes")
    head, taken = _look(file)
    if is_record(head):
        return RecordReader(open_source(file, taken))
    return PickleReader(Source(Replay(file, taken) if taken else file, name_of(file)), head)


def _look(file: Any) -> tuple[bytes, bytes]:
    """The first bytes, and those of them that had to be taken from the file."""
    head = b""
    if type(file) is io.BytesIO:
        head = file.read(OPENING_BYTES)
        file.seek(-len(head), io.SEEK_CUR)
        return head, b""
    if hasattr(file, "peek"):
        head = bytes(file.peek(OPENING_BYTES)[:OPENING_BYTES])
        if len(head) == OPENING_BYTES or not may_be_record(head):
            return head, b""
    # No pickle ends inside the opening of a record, so each of these bytes is due.
    head = b""
    while len(head) < OPENING_BYTES and may_be_record(head) and (byte := file.read(1)):
        head += byte
    return head, head
