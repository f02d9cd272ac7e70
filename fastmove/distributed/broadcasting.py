"""`broadcast`: any object to every rank, with no second copy on either side.

The graph and the table go first. Then the storages follow in *messages*, which all ranks work out
alike from the table: a large storage in slices, and small ones packed together. Each rank decides
by itself whether a message goes straight to or from its tensor, or passes through a bucket.

A rank that left a collective out would leave the others waiting. So an error is kept until the
ranks next compare notes, and then all of them raise.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._wire.tensors import numbered
from ..pickling.split import Splitter
from ..tensors.placement import MapLocation, Placement, placement_for
from ..tensors.table import Allocation, Table
from ..tensors.views import View
from ..transfer import buffers, engine, hold_storages
from ..transfer.engine import CPU, HOST, Pieces
from .ranks import gathered, is_distributed, share_outcome

_BUCKET_BYTES = 16 << 20
_LARGE_BYTES = 512 << 10  # from here on, a message of its own costs less than two copies


def broadcast(
    obj: Any, src: int = 0, *, group: Any = None, map_location: MapLocation = None
) -> Any:
    """Gives every rank of the group the object of the global rank `src`. All have to call it.

    `src` gets `obj` itself back, and the others a copy as from `fastmove.pickle`, with GPU tensors
    on their own device unless `map_location` says otherwise. That is the group's `device_id`, or
    else the current one. If it fails on any rank, all raise, and the group stays usable.
    """
    if not is_distributed():
        raise RuntimeError("broadcast needs a process group. Call init_process_group first.")
    group = group or dist.group.WORLD
    if dist.get_rank(group) < 0 or src not in dist.get_process_group_ranks(group):
        raise ValueError(
            f"src is {src}, and this is rank {dist.get_rank()}. Both have to be global ranks of "
            "members of the group."
        )
    link, bound = _Link(group, src), group.bound_device_id
    # NCCL refuses tensors on any other device, and torch's object collectives use the current one.
    with torch.accelerator.device_index(None if bound is None else bound.index):
        if not link.is_source:
            return _receive(link, map_location)
        _send(link, obj)
    return obj


broadcast.__module__ = "fastmove"  # so that a pickle names what can never move


def _send(link: _Link, obj: object) -> None:
    splitter, description = Splitter(pickle.HIGHEST_PROTOCOL, pickle), b""
    with link.keeping_errors():
        graph = b"".join(splitter.split(obj).stream()[1])
        description = pickle.dumps((graph, splitter.table), pickle.HIGHEST_PROTOCOL)
    link.share(description)

    def send() -> None:
        with link.keeping_errors():
            mover = _Mover(link, splitter.table, splitter.pieces(), splitter.storages.__getitem__)
        link.agree()
        mover.run()

    hold_storages.holding(splitter.storages, send)
    link.agree()  # on whether all could build it


def _receive(link: _Link, map_location: MapLocation) -> Any:
    description = link.share(b"")
    with link.keeping_errors():
        (graph, table), placement = pickle.loads(description), _own_devices(map_location)
        allocation = Allocation(table, placement)
        mover = _Mover(link, table, allocation.destinations, allocation.storage)
    link.agree()
    mover.run()
    with link.keeping_errors(), placement:
        allocation.finish()
        token = numbered.set((allocation.tensors(), allocation))
        try:
            result = pickle.loads(graph)
        finally:
            numbered.reset(token)
    link.agree()
    return result


class _OwnDevices(dict[Any, Any]):
    """A `map_location` that sends any GPU which it does not name to the current one."""

    def get(self, location: Any, default: Any = None) -> Any:
        accelerator = torch.accelerator.current_accelerator()
        is_gpu = accelerator is not None and location.partition(":")[0] == accelerator.type
        is_here = is_gpu and torch.accelerator.is_available()
        return super().get(location, location.partition(":")[0] if is_here else default)


def _own_devices(map_location: MapLocation) -> Placement:
    where = placement_for(map_location).where
    return Placement(
        _OwnDevices(where or {}) if where is None or isinstance(where, dict) else where
    )


class _Link:
    """The collectives of one broadcast."""

    def __init__(self, group: Any, src: int) -> None:
        self._group, self._src, self.is_source = group, src, dist.get_rank() == src
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._error: Exception | None = None

    def device_for(self, location: str) -> torch.device:
        """Where the back end needs the bytes of what the source has at this location."""
        kind = location.partition(":")[0]
        if self._backends.get(kind, "gloo") == "gloo":  # which would copy to the host itself
            kind = "cpu" if "cpu" in self._backends else next(iter(self._backends))
        return (
            CPU if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())
        )

    def carry(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, self._src, self._group)

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error if self._error is None else self._error

    def agree(self) -> None:
        """Raises on every rank if any has kept an error."""
        failures = torch.tensor([self._error is not None], dtype=torch.int32, device=CPU)
        dist.all_reduce(failures := failures.to(self.device_for("cpu")), group=self._group)
        try:
            if failures.item():
                share_outcome(functools.partial(gathered, self._group), error=self._error)
        finally:
            self._error = None  # whose traceback leads back to this link

    def share(self, data: bytes) -> bytes | memoryview:
        """The source's bytes, on every rank."""
        device = self.device_for("cpu")
        self.carry(size := torch.tensor([len(data)], device=CPU).to(device))
        with self.keeping_errors():
            buffer = bytearray(data) if self.is_source else bytearray(int(size.item()))
            host = torch.frombuffer(buffer or bytearray(1), dtype=torch.uint8)
            wire = host.to(device)
        self.agree()
        self.carry(wire)
        host.copy_(wire)
        return memoryview(buffer)


class _Message(NamedTuple):
    """A slice of one large storage, or several small storages."""

    device: torch.device
    storages: list[int]
    start: int  # within the storage
    sizes: list[int]


def _messages(table: Table, link: _Link) -> Iterator[_Message]:
    devices = {location: link.device_for(location) for location in set(table.locations)}
    buckets: dict[torch.device, _Message] = {}
    room: dict[torch.device, int] = {}
    for index, (size, location) in enumerate(zip(table.sizes, table.locations)):
        device = devices[location]
        if location == "meta" or not size:
            continue
        if size >= _LARGE_BYTES:
            for start in range(0, size, _BUCKET_BYTES):
                yield _Message(device, [index], start, [min(_BUCKET_BYTES, size - start)])
            continue
        if room.get(device, 0) < size:
            yield from [buckets[device]] if device in buckets else ()
            buckets[device], room[device] = _Message(device, [], 0, []), _BUCKET_BYTES
        buckets[device].storages.append(index)
        buckets[device].sizes.append(size)
        room[device] -= size
    yield from buckets.values()


class _Mover:
    """One rank's side of the messages. Making it allocates all that they will need."""

    def __init__(self, link: _Link, table: Table, pieces: Pieces, storage_of: Any) -> None:
        self._link, self._pieces, self._storage_of = link, pieces, storage_of
        self._messages = list(_messages(table, link))
        staged = [message for message in self._messages if not self._is_direct(message)]
        size = max((sum(message.sizes) for message in staged), default=1)
        self._host = torch.frombuffer(buffers.scratch(size), dtype=torch.uint8)
        self._buckets = {
            device: self._host if device == CPU else torch.empty_like(self._host, device=device)
            for device in {message.device for message in staged}
        }

    def _is_direct(self, message: _Message) -> bool:
        first, *others = message.storages
        is_there = self._pieces.devices[first] == engine.ordinal(message.device)
        return not others and is_there and self._pieces.sizes[first] > 0  # it may go to "meta"

    def run(self) -> None:
        for message in self._messages:
            if self._is_direct(message):
                self._link.carry(self._slice(message))
            else:
                self._through_bucket(message)
        with self._link.keeping_errors():
            for origins in self._pieces.origins:
                origins.check()
        self._link.agree()

    def _slice(self, message: _Message) -> torch.Tensor:
        (index,), (size,) = message.storages, message.sizes
        if self._pieces.devices[index] != HOST:
            return View(torch.uint8, (size,), (1,), message.start, 0).over(self._storage_of(index))
        view = buffers.memory_at(self._pieces.addresses[index] + message.start, size)
        return torch.frombuffer(view, dtype=torch.uint8)

    def _through_bucket(self, message: _Message) -> None:
        """Has the engine pack the message on the host, which beats a copy for each storage."""
        link, pieces = self._link, self._pieces.select(message.storages)
        pieces.addresses[0] += message.start
        pieces.sizes = [size if own else 0 for size, own in zip(message.sizes, pieces.sizes)]
        pieces.origins = ()  # checked once, at the end
        *pieces.offsets, size = itertools.accumulate(message.sizes, initial=0)
        host, wire = self._host[:size], self._buckets[message.device][:size]
        if link.is_source:
            with link.keeping_errors():
                engine.move(pieces, None, host.data_ptr(), writing=True, checksum=False)
                wire.copy_(host)
        link.carry(wire)
        if not link.is_source:
            with link.keeping_errors():
                host.copy_(wire)
                engine.move(pieces, None, host.data_ptr(), writing=False, checksum=False)
