"""Streaming the output's data: each run of it is a box of one storage of the input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...formats.safetensors_writer import resolve_signs
from ...reading import casts
from ...transfer import boxes
from ...transfer.spans import Spans, regrouped
from ...unpickling.opcodes.symbols import Blob
from ..listing.lister import Storage

Chunk = bytes | memoryview  # valid until the next is asked for


@dataclass(eq=False)
class Block:
    """The elements in a box of a storage, packed and converted from `source` to `target`."""

    storage: Storage
    box: boxes.Box
    source: torch.dtype
    target: torch.dtype
    names: list[str]  # of the tensors that lie in it
    signs: int = 0  # the flags of a view that are to be applied to the elements
    has_overflowed: bool = False  # whether a finite value has become infinite

    @property
    def size(self) -> int:
        return self.box.size // self.source.itemsize * self.target.itemsize

    def chunks(self, reader: StorageReader) -> Iterator[Chunk]:
        if not self.size:
            return
        box, width = self.box, self.source.itemsize
        chunks = reader.packed(self.storage, box)
        if self.source == self.target and not (self.signs or self.storage.is_swapped):
            yield from chunks
            return
        step_bytes = min(box.size, boxes.STEP_BYTES)
        converted = memoryview(bytearray(step_bytes // width * self.target.itemsize))
        for step in regrouped(chunks, step_bytes):
            if self.storage.is_swapped:  # each half of a complex number by itself
                numbers = torch.frombuffer(step, dtype=torch.uint8)
                numbers = numbers.view(-1, width >> self.source.is_complex)
                numbers.copy_(numbers.flip(1))
            resolve_signs(step, self.source, self.signs)
            if self.source != self.target:
                values = torch.frombuffer(step, dtype=self.source)
                step = converted[: len(values) * self.target.itemsize]
                self.has_overflowed |= casts.copy_overflows(
                    values, torch.frombuffer(step, dtype=self.target)
                )
            yield step


class StorageReader:
    """Reads parts of storages. A checksum covers a whole one, so its first read takes it all."""

    most_held_bytes = math.inf  # of a storage that can only be decoded from its start

    def __init__(self) -> None:
        self._checked: set[Storage] = set()
        self._held: tuple[Storage, memoryview] | None = None

    def packed(self, storage: Storage, box: boxes.Box) -> Iterator[Chunk]:
        """A box's bytes. One with axes is held in memory from its start to its end."""
        chunks = self.read(storage, box.start, box.end)
        if not box.axes:
            return chunks
        (data,) = regrouped(chunks, box.end - box.start)
        return boxes.packed(box, data)

    def read(self, storage: Storage, start: int, stop: int) -> Iterator[Chunk]:
        """A range of a storage's bytes. Damage may raise only after the last chunk, so take them
        all. Once a storage has been checked, a range is read by itself where that is possible."""
        if start == stop:
            return
        if storage not in self._checked or stop - start == storage.size:
            self._held = None
            yield from _range_of(storage, start, stop)
            self._checked.add(storage)
        elif storage.span and storage.span[1] not in storage.span[0].deflated:
            spans, number = storage.span
            spans.locate([number])
            run = Spans(spans.source, [spans.offsets[number] + start], [stop - start], spans.label)
            yield from (part.data for part in run.parts([0], False))
        elif (inline := storage.inline) and (blobs := _plain_blobs(inline.data)):
            at = -inline.start
            for blob in blobs:
                first, last = max(start - at, 0), min(stop - at, blob.size)
                if first < last:
                    yield from replace(blob, offset=blob.offset + first, size=last - first).chunks()
                at += blob.size
        elif storage.size > self.most_held_bytes:
            yield from _range_of(storage, start, stop)
        else:  # it can only be decoded from its start, which for many views would take too long
            if not (self._held and self._held[0] is storage):
                self._held = None  # so that two are never held
                (data,) = regrouped(_all_of(storage), storage.size)
                self._held = storage, data
            yield self._held[1][start:stop]


def _plain_blobs(data: Any) -> list[Blob]:
    """The parts of an inline storage, if all lie in the file as they are, and otherwise none."""
    parts = data if type(data) is list else [data]
    return parts if all(type(part) is Blob and not part.codec for part in parts) else []


def _range_of(storage: Storage, start: int, stop: int) -> Iterator[Chunk]:
    at = 0
    for chunk in _all_of(storage):
        if at < stop and at + len(chunk) > start:
            yield chunk[max(start - at, 0) : stop - at]
        at += len(chunk)


def _all_of(storage: Storage) -> Iterator[Chunk]:
    if storage.span:
        spans, number = storage.span
        return (part.data for part in spans.parts([number], checksum=True))
    assert storage.inline
    return storage.inline.checked()
