"""Reading a snapshot, which is a graph and a host copy of its storages."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..transfer.buffers import view_of
from ..transfer.hostcopy import HostCopy
from ..transfer.media import AddressSource, Source
from .keyed import KeyedReader
from .spans import Spans


class SnapshotReader(KeyedReader):
    format = "snapshot"

    def __init__(self, graph: bytes, copy: HostCopy) -> None:
        super().__init__(AddressSource(None, "the snapshot"))
        self.graph, self.spans = graph, _CopiedSpans(self.source, copy)

    def span_of(self, key: str) -> int:
        return int(key)


class _CopiedSpans(Spans):
    def __init__(self, source: Source, copy: HostCopy) -> None:
        pieces = copy.pieces()
        super().__init__(source, pieces.addresses, pieces.sizes, "storage {}".format)
        self._copy = copy

    def mapped(self, numbers: Iterable[int]) -> list[torch.UntypedStorage | None]:
        """Storages on the copy's own memory, which each of them keeps alive."""
        shareable = self._copy.shareable()
        return [self._storage(number) if number in shareable else None for number in numbers]

    def _storage(self, number: int) -> torch.UntypedStorage:
        view = view_of(self.offsets[number], self.sizes[number], self._copy)
        return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
