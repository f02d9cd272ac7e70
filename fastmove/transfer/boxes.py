"""Parts of storages as pieces. A range moves from where it lies, and the rest is gathered."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from . import buffers, engine
from .engine import HOST, Pieces

STEP_BYTES = 1 << 20  # a multiple of the size of every element
_WINDOW_BYTES = 8 << 20
_RUN_BYTES = 512  # shorter runs are not worth a copy each from a device
_SERIAL_ELEMENTS = 32_000
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Box(NamedTuple):
    """Evenly spaced runs of bytes in a storage. Packed, they follow each other in this order."""

    storage: int
    start: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()  # the count and the step in bytes, outermost first

    @property
    def size(self) -> int:
        return self.run * math.prod(count for count, _ in self.axes) if self.axes else self.run

    @property
    def end(self) -> int:
        last = sum((count - 1) * step for count, step in self.axes) if self.axes else 0
        return self.start + last + self.run


_Tile = tuple[Box, int]  # a part of a box, and the address at which it is packed


def outgoing(storages: Sequence[torch.UntypedStorage], boxes: Sequence[Box] | None) -> Pieces:
    """Like `engine.outgoing`, with a piece for each box. None stands for the whole storages."""
    whole = engine.outgoing(storages)
    if boxes is None:
        return whole
    numbers = [box.storage for box in boxes]
    pieces = narrowed(whole.select(numbers), boxes, [storages[number] for number in numbers])
    if gapped := [i for i, box in enumerate(boxes) if box.axes]:
        starts = list(accumulate((-(-boxes[i].size // 64) * 64 for i in gapped), initial=0))
        block = buffers.scratch(starts.pop())
        pieces.owners.append(block)
        for i, start in zip(gapped, starts):
            pieces.addresses[i], pieces.devices[i] = buffers.address_of(block) + start, HOST
            pieces.sizes[i] = boxes[i].size
        _gather(whole, [(boxes[i], pieces.addresses[i]) for i in gapped])
    return pieces


def narrowed(
    whole: Pieces, boxes: Sequence[Box], storages: Sequence[torch.UntypedStorage]
) -> Pieces:
    """Each piece, which is one of the storages, from the start of its box to the end."""
    addresses, sizes = list(whole.addresses), list(whole.sizes)
    for i, box in enumerate(boxes):
        if (end := box.end) <= sizes[i]:
            addresses[i] += box.start
            sizes[i] = end - box.start
        elif storages[i].device.type != "meta":
            raise RuntimeError("a storage was shrunk while it was being saved. Save a clone of it.")
    return dataclasses.replace(whole, addresses=addresses, sizes=sizes)


def packed(box: Box, data: memoryview | bytearray) -> Iterator[memoryview]:
    """A box's bytes through one buffer, given the `data` from its start to its end. Its axes may
    cross or repeat bytes, as those of a transposed or an expanded tensor do."""
    buffer = memoryview(bytearray(min(box.size, STEP_BYTES)))
    for step in _steps(box):
        _pack(step, buffers.address_of(memoryview(data)) - box.start, buffers.address_of(buffer))
        yield buffer[: step.size]


def _steps(box: Box) -> Iterator[Box]:
    """The box in parts of which none packs to more than STEP_BYTES."""
    if not box.axes:
        for at in range(0, box.run, STEP_BYTES):
            yield Box(box.storage, box.start + at, min(STEP_BYTES, box.run - at))
        return
    (count, step), inner = box.axes[0], box.axes[1:]
    rows = STEP_BYTES // (box.size // count)
    for row in range(0, count, rows or 1):
        rest = box._replace(start=box.start + row * step, axes=inner)
        if rows:
            yield rest._replace(axes=((min(rows, count - row), step), *inner))
        else:
            yield from _steps(rest)


def _gather(whole: Pieces, tiles: list[_Tile]) -> None:
    """Packs each box at its address, without running a kernel. Short runs on a device come to the
    host with their gaps, a window of the storage at a time, and each window serves all its
    boxes."""
    by_run: list[_Tile] = []
    windows: dict[tuple[int, int], list[_Tile]] = collections.defaultdict(list)
    for box, to in tiles:
        if whole.devices[box.storage] == HOST:
            _pack(box, whole.addresses[box.storage], to)
        elif box.run >= _RUN_BYTES:
            by_run.append((box, to))
        else:
            for tile in _tiles(box, to):
                windows[box.storage, tile[0].start // _WINDOW_BYTES].append(tile)
    _download(whole, by_run)
    if windows:
        window = buffers.scratch(2 * _WINDOW_BYTES)
        for (storage, _), inside in windows.items():
            start, end = min(box.start for box, _ in inside), max(box.end for box, _ in inside)
            _download(whole, [(Box(storage, start, end - start), buffers.address_of(window))])
            for box, to in inside:
                _pack(box, buffers.address_of(window) - start, to)


def _tiles(box: Box, to: int) -> Iterator[_Tile]:
    """The box in parts that are no longer than a window."""
    if not box.axes:
        yield box, to
        return
    (count, step), inner = box.axes[0], box.axes[1:]
    rows, row_bytes = _WINDOW_BYTES // step, box.size // count
    for row in range(0, count, rows or 1):
        start, packed = box.start + row * step, to + row * row_bytes
        if rows:
            yield box._replace(start=start, axes=((min(rows, count - row), step), *inner)), packed
        else:
            yield from _tiles(box._replace(start=start, axes=inner), packed)


def _download(whole: Pieces, tiles: list[_Tile]) -> None:
    runs, addresses = Pieces(origins=whole.origins), list[int]()
    for box, to in tiles:
        starts = [whole.addresses[box.storage] + box.start]
        for count, step in box.axes:
            starts = [at for start in starts for at in range(start, start + count * step, step)]
        runs.addresses += starts
        runs.sizes += [box.run] * len(starts)
        runs.devices += [whole.devices[box.storage]] * len(starts)
        addresses += range(to, to + box.size, box.run)
    engine.copy(runs, addresses, outward=True, checksum=False)


def _pack(box: Box, base: int, to: int) -> None:
    """Copies a box's runs, end to end, to `to`. Its storage starts at `base` in host memory."""
    counts, steps = [count for count, _ in box.axes], [step for _, step in box.axes]
    word = math.gcd(8, base + box.start, to, box.run, *steps)
    source, target = (
        torch.frombuffer(buffers.memory_at(address, size), dtype=_WORDS[word])
        for address, size in ((base + box.start, box.end - box.start), (to, box.size))
    )
    source = source.as_strided([*counts, box.run // word], [*(s // word for s in steps), 1])
    _copy(target.view(source.shape), source)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies in steps too short for torch to use its thread pool, which hangs in a forked child."""
    if source.numel() <= _SERIAL_ELEMENTS:
        target.copy_(source)
    elif len(source) == 1:
        _copy(target[0], source[0])
    else:
        rows = max(_SERIAL_ELEMENTS * len(source) // source.numel(), 1)
        for row in range(0, len(source), rows):
            _copy(target[row : row + rows], source[row : row + rows])
