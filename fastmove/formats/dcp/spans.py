"""Tensors that lie in several shards, as if each were one run of bytes in a file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...errors import damaged
from ...reading.contents import LoadOptions
from ...tensors.placement import Placement
from ...tensors.views import View
from ...transfer import buffers, engine
from ...transfer.engine import HOST, NOWHERE, OVERFLOWED, Pieces, Progress
from ...transfer.media import Source
from ...transfer.spans import (
    BATCH_BYTES,
    Part,
    Read,
    Spans,
    Tally,
    counting_from,
    read_all,
    regrouped,
)
from .items import Elements, Items
from .metadata import Item, Region, SavedTensor

_STAGED_BYTES = 64 << 20  # of tensors that are put together on the host, and then sent at once
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # which torch can copy
_TARGET_WIDTHS = {number: pair[1].itemsize for pair, number in engine.CONVERSIONS.items()}


class Wanted(NamedTuple):
    """A region of a saved tensor, with the chunks that reach into it."""

    key: str
    dtype: torch.dtype
    region: Region
    chunks: dict[Region, Item]


class _Run(NamedTuple):
    """A chunk's elements, which go straight from their shard to an address."""

    elements: Elements
    number: int
    address: int
    device: int
    conversion: int


class GatheredSpans(Spans):
    """Each span is a region of a tensor, in row-major order.

    Where its chunks are consecutive runs of that, they are read straight into place. Any other is
    put together on the host, from chunks that are loaded one at a time.
    """

    def __init__(self, metadata: Source, items: Items) -> None:
        self._items, self._wanted = items, list[Wanted]()
        self._sizes: list[int] = []
        super().__init__(metadata, (), self._sizes, lambda number: self._wanted[number].key)

    def add(self, key: str, saved: SavedTensor, region: Region | None = None) -> int:
        """Returns the number of a new span, by default of the whole tensor."""
        chunks = saved.chunks
        if region:
            chunks = {own: item for own, item in chunks.items() if 0 not in _common(own, region)[1]}
        self._wanted.append(wanted := Wanted(key, saved.dtype, region or saved.whole, chunks))
        self._sizes.append(math.prod(wanted.region.sizes) * saved.dtype.itemsize)
        return len(self._sizes) - 1

    def can_share_a_job(self) -> bool:
        return False

    def locate(self, numbers: Iterable[int]) -> None:
        wanted = [self._wanted[number] for number in numbers]
        self._items.locate(item for each in wanted for item in each.chunks.values())
        for each in wanted:
            for region, item in each.chunks.items():
                if elements := self._items.elements[item]:
                    self._check_kind(each, region, elements.view.dtype, elements.view.size)

    def _check_kind(self, wanted: Wanted, region: Region, dtype: object, shape: object) -> None:
        if (dtype, shape) != (wanted.dtype, region.sizes):
            name = self._items.shard(wanted.chunks[region].file).name
            raise damaged(name, f"its part of {wanted.key} is not as the metadata describes it")

    def read(
        self, numbers: Sequence[int], pieces: Pieces, checksum: bool, progress: Progress = None
    ) -> set[int]:
        indices = [i for i, size in enumerate(pieces.sizes) if size]
        self.locate(numbers[i] for i in indices)
        runs: dict[str, list[_Run]] = {}
        staged, done = list[int](), 0
        for i in indices:
            if (places := self._places(numbers[i])) is None:
                staged.append(i)
                continue
            conversion = pieces.conversions[i] if pieces.conversions else 0
            width = _TARGET_WIDTHS.get(conversion, self._wanted[numbers[i]].dtype.itemsize)
            for start, item, elements in places:
                address = 0 if pieces.devices[i] == NOWHERE else pieces.addresses[i] + start * width
                run = _Run(elements, numbers[i], address, pieces.devices[i], conversion)
                runs.setdefault(item.file, []).append(run)
            done += pieces.sizes[i]
        for own in runs.values():
            own.sort(key=lambda run: run.elements.offset)
        reads = [self._read_of(file, own) for file, own in runs.items()]
        results = zip(runs.values(), read_all(reads, checksum, progress))
        overflowed = {own[index].number for own, found in results for index in found}
        rest = [numbers[i] for i in staged], pieces.select(staged)
        return overflowed | self._read_staged(*rest, checksum, counting_from(progress, done))

    def _places(self, number: int) -> list[tuple[int, Item, Elements]] | None:
        """Each chunk with the element of the span at which it starts, if each is a run of it."""
        wanted, places = self._wanted[number], []
        for region, item in wanted.chunks.items():
            start, elements = _start_of_run(region, wanted.region), self._items.elements[item]
            if start is None or elements is None:
                return None
            places.append((start, item, elements))
        return places

    def _read_of(self, file: str, runs: list[_Run]) -> Read:
        elements, numbers, addresses, devices, conversions = map(list, zip(*runs))
        _, offsets, sizes, crcs = map(list, zip(*elements))
        spans = Spans(
            self._items.shard(file), offsets, sizes, lambda i: self.label(numbers[i]), crcs
        )
        pieces = Pieces(addresses, sizes, devices, conversions=conversions * any(conversions))
        return Read(spans, range(len(runs)), pieces)

    def _read_staged(
        self, numbers: list[int], pieces: Pieces, checksum: bool, progress: Progress
    ) -> set[int]:
        overflowed, batch, done = set[int](), dict[int, memoryview](), 0
        for i, number in enumerate(numbers):
            if pieces.devices[i] == NOWHERE:
                for region in self._wanted[number].chunks:
                    self._chunk(self._wanted[number], region, checksum)
            elif pieces.devices[i] == HOST and not (pieces.conversions and pieces.conversions[i]):
                self._gather(
                    number, buffers.memory_at(pieces.addresses[i], pieces.sizes[i]), checksum
                )
            else:
                batch[i] = self._gather(number, memoryview(bytearray(pieces.sizes[i])), checksum)
            if i + 1 == len(numbers) or sum(map(len, batch.values())) >= _STAGED_BYTES:
                checks = buffers.fill(pieces.select([*batch]), [*batch.values()], checksum=False)
                overflowed |= {numbers[j] for j, check in zip(batch, checks) if check >= OVERFLOWED}
                batch.clear()
            if progress:
                progress(done := done + pieces.sizes[i])
        return overflowed

    def _gather(self, number: int, memory: memoryview, checksum: bool) -> memoryview:
        wanted = self._wanted[number]
        word = _WORDS.get(wanted.dtype.itemsize, wanted.dtype)
        target = torch.frombuffer(memory, dtype=word).view(wanted.region.sizes)
        for region in wanted.chunks:
            common, chunk = _common(region, wanted.region), self._chunk(wanted, region, checksum)
            values = chunk.detach().resolve_conj().resolve_neg().view(word)
            target[_slices(common, wanted.region)] = values[_slices(common, region)]
        return memory

    def _chunk(self, wanted: Wanted, region: Region, checksum: bool) -> torch.Tensor:
        options = LoadOptions(Placement("cpu"), weights_only=True, checksum=checksum)
        chunk = self._items.reader(wanted.chunks[region]).load(options)
        is_dense = isinstance(chunk, torch.Tensor) and chunk.layout is torch.strided
        self._check_kind(
            wanted, region, *((chunk.dtype, chunk.shape) if is_dense else (None, None))
        )
        return chunk

    def parts(
        self, numbers: Iterable[int], checksum: bool, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[Part]:
        self.locate(numbers := [number for number in numbers if self.sizes[number]])
        for number in numbers:
            size = min(self.sizes[number], batch_bytes)
            for index, data in enumerate(regrouped(self._bytes_of(number, checksum), size)):
                yield Part(number, index * size, data)

    def _bytes_of(self, number: int, checksum: bool) -> Iterator[memoryview]:
        if (places := self._places(number)) is None:
            yield self._gather(number, memoryview(bytearray(self.sizes[number])), checksum)
        for _, item, elements in sorted(places or (), key=lambda place: place[0]):
            spans = self._read_of(item.file, [_Run(elements, number, 0, NOWHERE, 0)]).spans
            yield from (part.data for part in spans.parts([0], checksum))

    def checking(self, numbers: Iterable[int]) -> Read:
        count = len(numbers := list(numbers))
        sizes = [self.sizes[number] for number in numbers]
        return Read(self, numbers, Pieces([0] * count, sizes, [NOWHERE] * count))

    def _count_checksums(self, numbers: Sequence[int], tally: Tally) -> None:
        for item in (item for number in numbers for item in self._wanted[number].chunks.values()):
            has_crc = self._items.check(item)
            tally.checked += has_crc
            tally.unchecked += not has_crc


def _common(first: Region, second: Region) -> Region:
    starts = tuple(map(max, first.starts, second.starts))
    ends = (min(a + n, b + m) for a, n, b, m in zip(*first, *second))
    return Region(starts, tuple(max(end - start, 0) for start, end in zip(starts, ends)))


def _slices(part: Region, whole: Region) -> tuple[slice, ...]:
    return tuple(slice(at - base, at - base + n) for at, n, base in zip(*part, whole.starts))


def _start_of_run(part: Region, whole: Region) -> int | None:
    """The element of the whole at which the part starts, if it is one run of that."""
    if part == whole:
        return 0
    steps = View.contiguous(torch.uint8, whole.sizes).stride
    reach = sum((n - 1) * step for n, step in zip(part.sizes, steps)) + 1
    if _common(part, whole) != part or reach != math.prod(part.sizes):
        return None
    return sum((at - base) * step for at, base, step in zip(part.starts, whole.starts, steps))
