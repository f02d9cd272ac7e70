"""What a snapshot holds, in the two forms in which it reaches another process."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import weakref
from typing import Any, NamedTuple

from .._compat import _system
from ..errors import damaged
from ..formats.record.layout import check_version
from ..pickling.graph import Graph, Stepped
from ..transfer import buffers, messages
from ..transfer.checksum import crc32
from ..transfer.hostcopy import HostBlock, packed
from ..transfer.media import BytesSink
from ..transfer.segments import Descriptor
from .overlap import Overlap

_VERSION = 2  # of a snapshot that is pickled by value

_copying: weakref.WeakSet[Shared] = weakref.WeakSet()


class Manifest(NamedTuple):
    """All of a snapshot but its storages' bytes, in plain values."""

    parts: list[tuple[bytes, bool]]  # of the graph, each with `Stepped.is_text`
    unpickler: str  # the module of the one that the graph needs
    offsets: list[int]
    sizes: list[int]

    @staticmethod
    def of(graph: Graph, unpickler: str, offsets: list[int], sizes: list[int]) -> Manifest:
        steps = (part if type(part) is Stepped else Stepped(part) for part in graph)
        return Manifest([(bytes(data), text) for data, text in steps], unpickler, offsets, sizes)

    def encode(self) -> bytes:
        return pickle.dumps(tuple(self), 4)

    @staticmethod
    def decode(data: bytes) -> Manifest:
        return Manifest(*pickle.loads(data))

    def graph(self) -> Graph:
        return Graph(Stepped(data, True) if is_text else data for data, is_text in self.parts)


def by_value(graph: Graph, unpickler: str, block: Any) -> dict[str, Any]:
    pieces = block.pieces()
    sink = BytesSink(size := packed(pieces))
    sink.move(pieces, size, checksum=False)
    manifest = Manifest.of(graph, unpickler, pieces.offsets, pieces.sizes).encode()
    crc = crc32(manifest, buffers.crc_of(data := sink.result()))
    return {"version": _VERSION, "manifest": manifest, "data": data, "crc": crc}


def _parse_state(state: dict[str, Any]) -> tuple[Manifest, bytes]:
    """The manifest and the data of a snapshot that came by value. Version 1 has the manifest's
    fields in the state itself, outside the checksum."""
    check_version(version := state["version"], _VERSION, "the snapshot")
    data, encoded = state["data"], b"" if version == 1 else state["manifest"]
    if crc32(encoded, buffers.crc_of(data)) != state["crc"]:
        raise damaged("the snapshot", "it does not match its checksum")
    fields = (state[field] for field in Manifest._fields)
    manifest = Manifest(*fields) if version == 1 else Manifest.decode(encoded)
    places = zip(manifest.offsets, manifest.sizes, strict=True)
    if not all(0 <= at <= at + size <= len(data) for at, size in places):
        raise damaged("the snapshot", "a storage lies outside its data")
    return manifest, data


def from_value(state: dict[str, Any]) -> tuple[Manifest, HostBlock]:
    try:
        manifest, data = _parse_state(state)
    except (LookupError, TypeError, ValueError) as error:
        raise damaged("the snapshot", f"its state is malformed ({error!r})") from None
    memory = buffers.scratch(len(data) or 1)  # which, unlike the bytes, tensors may write to
    memory[: len(data)] = data
    return manifest, HostBlock(memory, manifest.offsets, manifest.sizes)


class Shared:
    """A snapshot's storages in a segment of shared memory, which ends with the manifest.

    The sender and each receiver hold a *ticket*: a descriptor that keeps the segment from reuse.
    """

    def __init__(self, ticket: Descriptor, size: int, manifest: Manifest) -> None:
        self._copy: Overlap | None = None  # first, so that it has ended before the ticket is closed
        self._failure: str | None = None
        self._ticket, self._size = ticket, size
        self._places = manifest.offsets, manifest.sizes

    @staticmethod
    def sending(copy: Overlap, graph: Graph, unpickler: str) -> Shared:
        segment, ticket = copy.copy.segment, copy.copy.ticket
        assert segment and ticket
        manifest = Manifest.of(graph, unpickler, *copy.copy.places_in_segment())
        segment.write_trailer(manifest.encode())
        shared = Shared(ticket, segment.size, manifest)
        if copy.copy.is_copying:
            shared._copy = copy
            _copying.add(shared)
        return shared

    def message(self) -> tuple[Any, int]:
        """What multiprocessing pickles: a copy of the ticket, and the storages' size."""
        self.complete()
        return messages.attach(self._ticket.fileno()), self._size

    @staticmethod
    def received(descriptor: Any, size: int) -> tuple[Manifest, Shared]:
        ticket = Descriptor(descriptor.detach())
        os.set_inheritable(ticket.fileno(), False)
        with mmap.mmap(ticket.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            manifest = Manifest.decode(mapping[size:])
        return manifest, Shared(ticket, size, manifest)

    def complete(self) -> None:
        if copy := self._copy:
            try:
                copy.block()
            except RuntimeError as error:
                self._failure = str(error)
            self._copy = None
        if self._failure:
            raise RuntimeError(self._failure)

    def block(self, is_writable: bool) -> HostBlock:
        """A new mapping, which keeps the ticket. What is written to it stays in this process."""
        self.complete()
        # Populating a private mapping would copy it.
        how: dict[str, Any] = {"flags": mmap.MAP_SHARED | mmap.MAP_POPULATE, "prot": mmap.PROT_READ}
        how = {"access": mmap.ACCESS_COPY} if is_writable else how
        return HostBlock(mmap.mmap(self._ticket.fileno(), self._size, **how), *self._places)


def _before_fork() -> None:
    """Completes all copies. A child may go on to read a segment, and cannot wait for a GPU."""
    for shared in list(_copying):
        with contextlib.suppress(RuntimeError):  # which each use will raise again
            shared.complete()
    _copying.clear()


_system.at_fork(before=_before_fork)
