"""Reading runs of a listed storage's bytes, wherever in the file they lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..formats.listing.symbolic import Blob
from ..formats.listing.tensors import Storage
from ..formats.spans import Spans

Chunk = bytes | memoryview  # valid until the next is asked for


class Storages:
    """A checksum covers a whole storage, so the first read of each goes through all of it."""

    def __init__(self) -> None:
        self._checked: set[Storage] = set()
        self._held: tuple[Storage, bytearray] | None = None

    def read(self, storage: Storage, start: int, stop: int) -> Iterator[Chunk]:
        """Damage may raise only after the last chunk, so take them all."""
        if start == stop:
            return
        if storage not in self._checked or stop - start == storage.size:
            self._held, at = None, 0
            for chunk in _all_of(storage):
                if at < stop and at + len(chunk) > start:
                    yield chunk[max(start - at, 0) : stop - at]
                at += len(chunk)
            self._checked.add(storage)
        elif storage.span and storage.span[1] not in storage.span[0].deflated:
            spans, number = storage.span
            spans.locate([number])
            run = Spans(spans.source, [spans.offsets[number] + start], [stop - start], spans.label)
            yield from (part.data for part in run.parts([0], False))
        elif (inline := storage.inline) and type(inline.data) is Blob and not inline.data.codec:
            offset = inline.data.offset + inline.start + start
            yield from replace(inline.data, offset=offset, size=stop - start).chunks()
        else:  # it can only be decoded from its start, which for many views would take too long
            if not (self._held and self._held[0] is storage):
                self._held = None
                self._held = storage, collected(_all_of(storage), storage.size)
            yield memoryview(self._held[1])[start:stop]


def _all_of(storage: Storage) -> Iterator[Chunk]:
    if storage.span:
        spans, number = storage.span
        has_crc = bool(spans.crcs) and spans.crcs[number] is not None
        return (part.data for part in spans.parts([number], has_crc))
    assert storage.inline
    return storage.inline.checked()


def collected(chunks: Iterable[Chunk], size: int) -> bytearray:
    data, at = bytearray(size), 0
    for chunk in chunks:
        data[at : at + len(chunk)] = chunk
        at += len(chunk)
    return data


def regrouped(chunks: Iterable[Chunk], size: int) -> Iterator[memoryview]:
    """The same bytes through one buffer, `size` at a time but for the last."""
    buffer, used = memoryview(bytearray(size)), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while count := min(len(rest), size - used):
            buffer[used : used + count] = rest[:count]
            rest, used = rest[count:], (used + count) % size
            if not used:
                yield buffer
    if used:
        yield buffer[:used]
