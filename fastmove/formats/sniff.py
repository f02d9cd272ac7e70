"""From the first bytes to a reader."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

from ..transfer.buffers import as_bytes_view
from ..transfer.media import MemorySource, Source, name_of, open_source
from . import not_checkpoints
from .dcp.reader import METADATA, DcpReader
from .legacy import LegacyReader, TarReader, is_legacy
from .pickles import PickleReader, Replay
from .reader import Reader
from .record.layout import OPENING_BYTES, is_record, may_be_record
from .record.reader import RecordReader, open_record
from .safetensors import MAX_HEADER_BYTES, SafetensorsReader
from .sharded import ShardedReader, weight_map
from .torchzip.layout import LOCAL_MAGIC
from .torchzip.reader import ZipReader

HEAD_BYTES = 512
_JSON_START = re.compile(rb"[ \t\r\n]*\{|[ \t\r\n]{64}")
_DCP = re.compile(rb"\x80.{1,13}torch\.distributed\.checkpoint\.metadata.{1,3}Metadata", re.DOTALL)


def _is_safetensors(head: bytes) -> bool:
    header_bytes = int.from_bytes(head[:8], "little")
    return 2 <= header_bytes <= MAX_HEADER_BYTES and bool(_JSON_START.match(head, 8))


# How each format begins. The first that matches wins: several are pickles too.
_BEGINNINGS: dict[type[Reader], Callable[[bytes], object]] = {
    ZipReader: lambda head: head and LOCAL_MAGIC.startswith(head[:4]),  # it may be cut short
    RecordReader: is_record,
    SafetensorsReader: _is_safetensors,
    LegacyReader: is_legacy,
    PickleReader: re.compile(rb"\x80[\x02-\x05]").match,
    TarReader: lambda head: head[257:262] == b"ustar",
}


def format_of(head: bytes) -> type[Reader] | None:
    """The reader for a file that begins with these bytes, of which `HEAD_BYTES` are enough."""
    return next((reader for reader, matches in _BEGINNINGS.items() if matches(head)), None)


def reader_for(source: Source) -> Reader:
    """The reader for a source that can seek. Raises for what is known to be no checkpoint."""
    head = bytes(source.read(HEAD_BYTES))
    source.seek(0)
    if source.beside and (re.split(r"[/\\]", source.name)[-1] == METADATA or _DCP.match(head)):
        return DcpReader(source)
    if source.beside and source.name.endswith(".distcp"):  # many zips, of which one would be read
        shard = "one shard of a distributed checkpoint. Name its folder."
        raise not_checkpoints.not_a_checkpoint(source.name, shard)
    if not head:
        raise not_checkpoints.empty(source.name)
    if (reader := format_of(head)) is RecordReader:
        return open_record(source, head[:OPENING_BYTES])
    if reader and reader is not PickleReader:
        return reader(source)
    if head[:1] == pickle.PROTO:  # whose number may be damaged
        return PickleReader(source, head[:OPENING_BYTES])
    if not_checkpoints.as_text(head).startswith(b"{") and (files := weight_map(source)) is not None:
        return ShardedReader(source, files, reader_for)
    if what := not_checkpoints.described(source, head):
        raise not_checkpoints.not_a_checkpoint(source.name, what)
    return PickleReader(source, head[:OPENING_BYTES])


def pickle_in(data: Any) -> Reader:
    """The reader for bytes that the caller says are a pickle: a record, or else an ordinary one."""
    view = as_bytes_view(data)
    head = bytes(view[:OPENING_BYTES])
    if is_record(head):
        return open_record(MemorySource(view, "the pickle"), head)
    source = Source(io.BytesIO(data if type(data) is bytes else view), "the pickle")
    return PickleReader(source, head, view)


def next_pickle(file: Any) -> Reader:
    """As `pickle_in`, for a file. Nothing past the pickle is read, so a pipe neither blocks nor
    loses the start of the next."""
    if not (hasattr(file, "read") and hasattr(file, "readline")):
        raise TypeError("file must have 'read' and 'readline' attributes")
    head, taken = _peek_head(file)
    if is_record(head):
        return open_record(open_source(file, taken), head)
    return PickleReader(Source(Replay(file, taken) if taken else file, name_of(file)), head)


def _peek_head(file: Any) -> tuple[bytes, bytes]:
    """Enough of the first bytes to tell a record by, and those that could not be put back."""
    head = b""
    if type(file) is io.BytesIO:
        head = file.read(OPENING_BYTES)
        file.seek(-len(head), io.SEEK_CUR)
        return head, b""
    if hasattr(file, "peek"):
        head = bytes(file.peek(OPENING_BYTES)[:OPENING_BYTES])
        if len(head) == OPENING_BYTES or not may_be_record(head):
            return head, b""
    # No pickle ends inside the opening of a record, so reading one byte more is always safe.
    head = b""
    while len(head) < OPENING_BYTES and may_be_record(head) and (byte := file.read(1)):
        head += byte
    return head, head
