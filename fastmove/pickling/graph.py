"""A pickler's output, in parts, of which the large ones still lie where the object has them."""

from __future__ import annotations

import pickle
import struct
import sys
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from ..transfer import buffers, engine

FRAME_BYTES = 64 << 10  # a pickler passes a value of this size to `write` by itself
LARGE_BYTES = 256 << 10
_STEP_BYTES = 128 << 10  # short, because converting one holds the GIL
_MAX_32 = 0xFFFFFFFF
# Around `bytes`, they make the same text as UTF-8 would, many times faster.
_DECODING = b"c_codecs\ndecode\n", b"X\6\0\0\0latin1" + pickle.TUPLE2 + pickle.REDUCE


class Stepped(NamedTuple):
    """A part that is converted as it is written, a step at a time."""

    data: Any  # a flat buffer, or a NumPy array with gaps
    # Protocol 2 has bytes as latin-1 text, in UTF-8. Such a part includes its opcode and length.
    is_text: bool = False


class Graph(list[Any]):
    """The file that a pickler writes to. Each part is a flat buffer or `Stepped`."""

    write = list.append

    def coalesced(self) -> Graph:
        """This graph with runs of short writes joined. A Python pickler makes one for each
        opcode."""
        graph = Graph()
        for is_short, run in groupby(self, lambda part: _size(part) < FRAME_BYTES):
            parts = list(run)
            graph += [b"".join(parts)] if is_short else parts
        return graph

    def pieces(self) -> engine.Pieces | None:
        """The parts as the engine's pieces. None if there is just one, or some need converting."""
        if len(self) == 1 or Stepped in map(type, self):
            return None
        pieces = engine.Pieces()
        for part in self:
            pieces.add_buffer(part)
        pieces.offsets = list(accumulate(pieces.sizes[:-1], initial=0))
        return pieces

    def stream(self) -> tuple[int, Iterator[bytes]]:
        """The size of the pickle, and its bytes in bounded steps."""
        parts = [part if type(part) is Stepped else Stepped(part) for part in self]
        sizes = [sum(map(_text_size, _steps(d))) if text else _size(d) for d, text in parts]
        heads = [opening(n, 2) if part.is_text else b"" for part, n in zip(parts, sizes)]

        def steps() -> Iterator[bytes]:
            for (data, is_text), head, left in zip(parts, heads, sizes):
                if head:
                    yield head
                for step in _steps(data):
                    step = _as_text(step) if is_text else step
                    left -= len(step)
                    yield step
                if left:
                    raise RuntimeError(
                        "an array or a bytearray was changed while it was being saved, so the save "
                        "is abandoned. Use fastmove.save_async, which copies it first."
                    )

        return sum(sizes) + sum(map(len, heads)), steps()

    def joined(self) -> bytes:
        """The pickle for a trusted load in this process, from a `frozen` graph."""
        parts: list[Any] = []
        for part in self:
            if type(part) is Stepped:
                parts += _DECODING[0], opening(_size(part.data), 4), part.data, _DECODING[1]
            else:
                parts.append(part)
        return b"".join(parts)

    def skeleton(self) -> bytes:
        """The pickle with its large `bytes` left empty, from a `frozen` graph."""
        return b"".join(opening(0, 2) if type(part) is Stepped else part for part in self)

    def frozen(self) -> Graph:
        """This graph with a flat copy, in pooled memory, of each part that could change."""
        parts = [part if type(part) is Stepped else Stepped(part) for part in self]
        live = [i for i, part in enumerate(parts) if type(part.data) is not bytes]
        if live:
            starts = list(accumulate((_size(parts[i].data) for i in live), initial=0))
            block, flat, addresses = buffers.scratch(starts[-1]), engine.Pieces(), []
            for i, start, end in zip(live, starts, starts[1:]):
                data, copy = parts[i].data, block[start:end]
                if _is_array(data):
                    type(data)(data.shape, data.dtype, copy)[...] = data
                else:
                    flat.add_buffer(data)
                    addresses.append(buffers.address_of(copy))
                parts[i] = parts[i]._replace(data=copy)
            engine.copy(flat, addresses, outward=True, checksum=False)
        return Graph(part if part.is_text else part.data for part in parts)


def opening(size: int, protocol: int) -> bytes:
    """What precedes the contents of a `bytes`."""
    if size <= _MAX_32:
        return struct.pack("<cI", pickle.BINBYTES if protocol > 2 else pickle.BINUNICODE, size)
    if protocol < 4:
        raise OverflowError(
            f"an array or bytes takes {size:,} bytes in pickle protocol {protocol}, whose limit is "
            "4 GiB. Pass pickle_protocol=4, or save it as a tensor."
        )
    return struct.pack("<cQ", pickle.BINBYTES8, size)


def _is_array(data: Any) -> bool:
    return hasattr(data, "dtype")


def _size(data: Any) -> int:
    return data.nbytes if _is_array(data) else memoryview(data).nbytes


def _steps(data: Any) -> Iterator[bytes]:
    """The data in short copies, so that what is checksummed is what is written."""
    if _is_array(data):
        how = {"order": "C", "buffersize": max(_STEP_BYTES // data.itemsize, 1)}
        runs = sys.modules["numpy"].nditer(data, ["external_loop", "buffered"], **how)
        return (run.copy().tobytes() for run in runs)  # tobytes alone is slow if there are gaps
    view = pickle.PickleBuffer(data).raw()
    return (bytes(view[at : at + _STEP_BYTES]) for at in range(0, len(view), _STEP_BYTES))


def _as_text(step: bytes) -> bytes:
    return step.decode("latin1").encode()


def _text_size(step: bytes) -> int:
    if numpy := sys.modules.get("numpy"):
        return len(step) + int(numpy.count_nonzero(numpy.frombuffer(step, "i1") < 0))
    return len(_as_text(step))
