"""Streaming the elements of tensors in bounded memory, for `diff` and `inspect --stats`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import torch

from ..files.progress import reporting
from ..reading.dtypes import can_convert
from ..tensors.compact import box_of
from ..tensors.views import CONJUGATE, NEGATIVE, View
from ..transfer.boxes import STEP_BYTES, Box
from ..transfer.spans import regrouped
from .conversion.blocks import Block, Chunk, StorageReader
from .listing.lister import Storage
from .listing.survey import blaming

Advance = Callable[[int], object]  # takes a count of bytes that have been read

WIDENED_ELEMENTS = 1 << 17  # that are turned into doubles at a time
_HELD_BYTES = 32 << 20
_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


class ElementReader(StorageReader):
    """Reads views in bounded memory. One that reaches further than may be held is gathered in
    bands, which costs time: each band of a transposed matrix takes a pass over all of it."""

    most_held_bytes = _HELD_BYTES

    def __init__(self, name: str, advance: Advance) -> None:
        super().__init__()
        self._name, self._advance = name, advance

    def elements(self, storage: Storage, view: View) -> Iterator[memoryview]:
        """The bytes of whole elements, in row-major and this machine's order, with signs applied.
        Each run is valid until the next. Damage may raise only after the last, so take them all."""
        signs = view.flags & (CONJUGATE | NEGATIVE)
        block = Block(storage, box_of(0, view), view.dtype, view.dtype, [], signs)
        chunks = block.chunks(self)
        if not storage.span or storage.span[1] in storage.span[0].deflated:
            # The chunks of an inline or a deflated storage may end in the middle of an element.
            chunks = regrouped(chunks, min(block.size, STEP_BYTES))
        with blaming(self._name):
            for chunk in chunks:
                self._advance(len(chunk))
                yield memoryview(chunk)

    def packed(self, storage: Storage, box: Box) -> Iterator[Chunk]:
        if not box.axes or box.end - box.start <= self.most_held_bytes:
            yield from super().packed(storage, box)
        elif box.size > self.most_held_bytes:
            for half in _halves(box, 0):
                yield from self.packed(storage, half)
        else:
            band = bytearray(box.size)
            shape = *(count for count, _ in box.axes), box.run
            self._gather(storage, box, torch.frombuffer(band, dtype=torch.uint8).view(shape))
            yield memoryview(band)

    def _gather(self, storage: Storage, box: Box, target: torch.Tensor) -> None:
        if box.end - box.start <= self.most_held_bytes:
            (data,) = regrouped(super().packed(storage, box), box.size)
            target.copy_(torch.frombuffer(data, dtype=torch.uint8).view(target.shape))
            return
        reaches = [(count - 1) * step for count, step in box.axes]
        axis = reaches.index(max(reaches))
        for half, part in zip(_halves(box, axis), target.chunk(2, axis)):
            self._gather(storage, half, part.squeeze(axis) if part.shape[axis] == 1 else part)


def _halves(box: Box, axis: int) -> Iterator[Box]:
    """Cuts a box in two as `torch.chunk` would. An axis that is left with one row goes."""
    count, step = box.axes[axis]
    middle = (count + 1) // 2
    for first, rows in ((0, middle), (middle, count - middle)):
        axes = *box.axes[:axis], *[(rows, step)] * (rows > 1), *box.axes[axis + 1 :]
        yield box._replace(start=box.start + first * step, axes=axes)


def in_stored_order(views: Sequence[View]) -> list[View]:
    """Views of one shape, without the axes along which all repeat themselves. Unless one of them is
    contiguous as it is, their axes come in the order in which the first lies in its storage."""
    first = views[0]
    if not all(box_of(0, view).axes for view in views):
        return list(views)
    axes = [axis for axis in range(len(first.size)) if any(view.stride[axis] for view in views)]
    axes.sort(key=lambda axis: -first.stride[axis])
    size = tuple(first.size[axis] for axis in axes)
    return [v._replace(size=size, stride=tuple(v.stride[axis] for axis in axes)) for v in views]


def is_integer(dtype: torch.dtype) -> bool:
    return dtype in _INTEGERS or dtype is torch.bool


def is_numeric(dtype: torch.dtype) -> bool:
    """Whether torch can compute with its values. It cannot with packed ones, such as float4."""
    return is_integer(dtype) or dtype.is_complex or can_convert(dtype)


@contextlib.contextmanager
def progress(total_bytes: int, label: str) -> Iterator[Advance]:
    """Yields what advances a bar, which shows only if stderr is a terminal."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if report:
            report(done)

    with reporting(bool(sys.stderr and sys.stderr.isatty()), total_bytes, label) as report:
        yield advance
