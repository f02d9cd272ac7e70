"""The items in a folder's shards. Each is a small zip of its own, as `torch.save` writes it."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...errors import CorruptDataError, cut_short, damaged
from ...tensors.views import View
from ...transfer.media import MemorySource, Source
from ...transfer.spans import read_at
from ...unpickling.opcodes.scan import scan
from ..sharded import shard_beside
from ..torchzip.layout import DESCRIPTOR_MAGIC, LOCAL_MAGIC
from ..torchzip.reader import ZipReader
from .metadata import Item

_EDGE_BYTES = 1280  # at either end of an item, which usually hold all of it but the elements


class Elements(NamedTuple):
    """Where in its shard an item has the elements of its tensor, in order and nothing else."""

    view: View
    offset: int
    size: int
    crc: int | None


class Items:
    def __init__(self, metadata: Source, stamps: Mapping[str, list[Item]]) -> None:
        """`stamps` has the items that hold each text. A shard of another step has the same layout
        and sound checksums, so only its stamp shows that it does not belong here."""
        self._metadata = metadata
        self._stamps = {item.file: (item, text) for text, own in stamps.items() for item in own}
        self._shards: dict[str, Source] = {}
        self.elements: dict[Item, Elements | None] = {}  # None if they have to be loaded to be read
        # By an item's length: where the elements of one such began, and all that was before them.
        self._starts: dict[int, int] = {}
        self._precedents: dict[tuple[int, bytes], Elements] = {}

    def shard(self, file: str) -> Source:
        if file not in self._shards:
            try:
                shard = shard_beside(self._metadata, file)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise damaged(self._metadata.name, f"its shard {file} is missing") from None
            item, text = self._stamps.get(file, (None, ""))
            if item and text.encode() not in read_at(shard, item.offset, item.length):
                raise damaged(shard.name, "it lacks this step's stamp, and may be another step's")
            self._shards[file] = shard
        return self._shards[file]

    def reader(self, item: Item) -> ZipReader:
        """A reader of the item, which is copied into memory for it."""
        shard = self.shard(item.file)
        return zip_in(_Edges(shard, item).read_at(0, item.length), shard.name)

    def check(self, item: Item) -> bool:
        """Checks an item, except for its tensors' data. Returns whether it has checksums."""
        (reader := ZipReader(_Edges(self.shard(item.file), item))).read_graph(checksum=True)
        return reader.spans.has_crcs()

    def locate(self, items: Iterable[Item]) -> None:
        """Finds where these items have their elements, and enters that in `elements`."""
        by_file: dict[str, list[Item]] = {}
        for item in sorted(set(items) - self.elements.keys()):
            by_file.setdefault(item.file, []).append(item)
        for file, own in by_file.items():
            shard = self.shard(file)
            shard.expect(edge for item in own for edge in _edges_of(item))
            for item in own:
                self.elements[item] = self._elements_of(item, _Edges(shard, item))

    def _elements_of(self, item: Item, edges: _Edges) -> Elements | None:
        """Parsing a zip costs more than reading a small tensor. But items of one shape are alike up
        to their elements, and the CRC that follows those proves that they were found."""
        start = self._starts.get(item.length, 0)
        if like := self._precedents.get((item.length, edges.read_at(0, start))):
            after = edges.read_at(start + like.size, 8)
            if after.startswith(DESCRIPTOR_MAGIC) and (crc := int.from_bytes(after[4:], "little")):
                return Elements(like.view, item.offset + start, like.size, crc)
        found = _elements_in(ZipReader(edges), item)
        if found and (start := found.offset - item.offset) <= _EDGE_BYTES:
            self._starts[item.length] = start
            self._precedents[item.length, edges.read_at(0, start)] = found
        return found


def zip_in(data: bytes, name: str) -> ZipReader:
    return ZipReader(MemorySource(data, name, io.BytesIO(data)))


def _edges_of(item: Item) -> list[tuple[int, int]]:
    start, end = item.offset, item.offset + item.length
    if item.length <= 2 * _EDGE_BYTES:
        return [(start, end)]
    return [(start, start + _EDGE_BYTES), (end - _EDGE_BYTES, end)]


class _Edges(Source):
    """An item as a file of its own, for `read_at` alone. Its two ends are read at once."""

    seeks_dearly = False

    def __init__(self, shard: Source, item: Item) -> None:
        super().__init__(None, shard.name)
        self._shard, self._origin, self.size = shard, item.offset, item.length
        if item.length > (remaining := shard.measure() - item.offset):
            raise cut_short(self.name, f"the part at byte {item.offset:,}", item.length, remaining)
        edges = [read_at(shard, start, end - start) for start, end in _edges_of(item)]
        self._first, self._last = edges[0], edges[-1]
        if not self._first.startswith(LOCAL_MAGIC):
            raise CorruptDataError(
                f"{self.name} has nothing of torch.save's at byte {item.offset:,}. It is damaged, "
                "or else in another serialization_format, which only its writer's library reads."
            )

    def read_at(self, offset: int, size: int) -> bytes:
        size = min(size, self.measure() - offset)
        if offset + size <= len(self._first):
            return self._first[offset : offset + size]
        if (start := offset + len(self._last) - self.measure()) >= 0:
            return self._last[start : start + size]
        return self._shard.read_at(self._origin + offset, size)


def _elements_in(reader: ZipReader, item: Item) -> Elements | None:
    """Reads only the members that matter for this, which halves the time for a small tensor."""
    if not reader.numbers.keys() >= {"data.pkl", "byteorder"} or reader.spans.deflated:
        return None
    view, key = _dense_tensor_in(reader.member("data.pkl", checksum=True)) or (None, "")
    number, spans, order = reader.span_of(key), reader.spans, reader.member("byteorder", True)
    if view is None or number is None or order != sys.byteorder.encode():
        return None
    spans.locate([number])
    found = Elements(view, item.offset + spans.offsets[number], view.reach(), spans.crcs[number])
    return found if spans.sizes[number] == found.size else None


@functools.lru_cache(maxsize=256)  # the shards of a tensor have the same graph, as do most layers
def _dense_tensor_in(graph: bytes) -> tuple[View, str] | None:
    """The view and the key of the graph's only tensor, if that has its elements in order."""
    found = scan(graph)
    if not (found.simple and len(found.keys) == len(found.table.tensor_views) == 1):
        return None
    view = found.table.views[0]
    usual = View.contiguous(view.dtype, view.size).stride
    is_dense = all(n == 1 or own == step for n, own, step in zip(view.size, view.stride, usual))
    return (view, found.keys[0]) if is_dense and not view.offset else None
