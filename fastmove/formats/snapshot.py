"""Reading a snapshot, which is a graph and a host copy of its storages."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..transfer.buffers import memory_at
from ..transfer.engine import Pieces, Progress, mark_idle
from ..transfer.hostcopy import HostBlock, HostCopy
from ..transfer.media import AddressSource, Source
from ..transfer.spans import Spans, move
from .keyed import KeyedReader


class SnapshotReader(KeyedReader):
    format = "snapshot"

    def __init__(
        self,
        graph: bytes,
        copy: HostCopy | HostBlock,
        with_children: bool = True,
        is_idle: bool = False,
    ) -> None:
        """With `mmap`, storages use the copy's own memory. `with_children` says whether forked
        children need those, and `is_idle` that no copy on a stream will be writing to them."""
        super().__init__(AddressSource(None, "the snapshot"))
        self.graph, self.spans = graph, _CopiedSpans(self.source, copy, with_children, is_idle)

    def span_of(self, key: str) -> int:
        return int(key)


class _CopiedSpans(Spans):
    def __init__(
        self, source: Source, copy: HostCopy | HostBlock, with_children: bool, is_idle: bool
    ) -> None:
        pieces = copy.pieces()
        super().__init__(source, pieces.addresses, pieces.sizes, "storage {}".format)
        self._copy, self._with_children, self._is_idle = copy, with_children, is_idle

    def _move(
        self,
        numbers: list[int],
        starts: list[int],
        pieces: Pieces,
        checksum: bool,
        progress: Progress,
    ) -> list[int]:
        """Uploads straight from the copy what lies in pinned memory, and leaves only the rest to
        the engine's buffers. A snapshot has no checksums."""
        offsets = self._request(numbers, starts, pieces, False).pieces.offsets
        checks = [0] * len(offsets)
        rest = self._copy.upload(pieces) if isinstance(self._copy, HostCopy) else range(len(checks))
        if len(rest) == len(checks):
            return move(self.source, pieces, False, progress)
        others = pieces.select(rest)
        others.offsets = [offsets[i] for i in rest]
        for i, check in zip(rest, move(self.source, others, False, progress)):
            checks[i] = check
        return checks

    def mapped(self, numbers: Iterable[int]) -> list[torch.UntypedStorage | None]:
        """Storages on the copy's own memory, which each of them keeps alive."""
        shareable = self._copy.shareable(self._with_children)
        return [self._storage(number) if number in shareable else None for number in numbers]

    def _storage(self, number: int) -> torch.UntypedStorage:
        view = memory_at(self.offsets[number], self.sizes[number], self._copy)
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        if self._is_idle:
            mark_idle(storage)
        return storage
