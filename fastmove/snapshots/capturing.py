"""`Snapshot`, and the two calls that make one."""

from __future__ import annotations

import contextlib
import copyreg
import importlib
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol, TypeVar

import torch

from ..checkpoint import Writer
from ..files import background
from ..files.names import identity_of, is_url, path_of
from ..files.progress import ProgressArgument
from ..files.saving import StorageOptions
from ..formats.safetensors_writer import SafetensorsFile
from ..formats.snapshot import SnapshotReader
from ..formats.torchzip.splitters import splitter_for
from ..into.filling import fill
from ..into.plan import Keys
from ..pickling.graph import Graph
from ..pickling.pickler import chosen_module, unpickling_module
from ..reading.contents import LoadOptions
from ..tensors.placement import MapLocation, placement_for
from ..transfer import segments
from ..transfer.hostcopy import HostBlock, HostCopy
from . import handover
from .handover import Shared
from .overlap import Optimizers, Overlap

_Self = TypeVar("_Self", bound="Snapshot")


class _Memory(Protocol):
    """Where a snapshot's storages are, or are being copied to."""

    def block(self, is_writable: bool) -> HostCopy | HostBlock:
        """Waits until they are complete. Raises RuntimeError if the copy has failed."""


class Snapshot:
    """An object at one moment, held in host memory until `close`. `fastmove.snapshot` makes one.

    It can be pickled, and arrives as a Snapshot. A shared one goes to another process of
    multiprocessing as one descriptor, and any other by value.
    """

    _held: tuple[Graph, _Memory] | None = None
    _why_closed = "the snapshot is closed"

    def __init__(
        self,
        obj: object,
        pickle_module: Any = pickle,
        pickle_protocol: int = 2,
        *,
        overlap: Optimizers = None,
        compact: bool = False,
        shared: bool = False,
    ) -> None:
        module, shared = chosen_module(pickle_module), shared and segments.are_available()
        self._unpickling = unpickling_module(module)
        splitter = splitter_for(pickle_protocol, module, compact)
        graph = splitter.graph(obj).frozen()
        copy = Overlap(obj, splitter.storages, overlap, splitter.boxes, shared)
        self._held = graph, Shared.sending(copy, graph, self._unpickler_name()) if shared else copy
        self._note(splitter.storages)

    def _note(self, storages: Sequence[torch.UntypedStorage]) -> None:
        """Shows a subclass the live storages, in the order of their copies."""

    def _unpickler_name(self) -> str:
        unpickler = self._unpickling.Unpickler
        is_stock = unpickler in (pickle.Unpickler, pickle._Unpickler)
        return "pickle" if is_stock else unpickler.__module__

    def _open(self) -> tuple[Graph, _Memory]:
        """The graph and the memory. While the caller holds them, `close` on another thread cannot
        free them. Raises if the snapshot is closed."""
        held = self._held
        if held is None:
            raise _ClosedError(self._why_closed)
        return held

    def _complete(self, is_writable: bool = False) -> tuple[Graph, HostCopy | HostBlock]:
        graph, copy = self._open()
        return graph, copy.block(is_writable)

    def _reader(self, is_writable: bool = False) -> SnapshotReader:
        graph, copy = self._complete(is_writable)
        return SnapshotReader(graph.joined(), copy)

    def wait(self) -> None:
        """Blocks until the copy from the devices is complete. Other methods do so themselves."""
        self._open()[1].block(is_writable=True)  # which, for a shared one, touches no page

    def restore(self, map_location: MapLocation = None, *, share: bool = False) -> Any:
        """A new copy of the object. With `share`, its CPU tensors are not copied: they use the
        snapshot's own memory and keep it alive. Changing them changes the snapshot, unless that is
        a shared one."""
        reader, placement = self._reader(share), placement_for(map_location)
        return reader.load(LoadOptions(placement, pickle_module=self._unpickling, mmap=share))

    def _skeleton(self) -> bytes:
        assert self._held
        return self._held[0].skeleton()

    def _staged(self, with_children: bool = False) -> Any:
        """The object on the CPU, in the snapshot's own memory, for a writer on any thread. Unless
        `with_children`, a forked child gets no copy of pinned memory, and must never see it."""
        graph, copy = self._complete(is_writable=True)  # a `__setstate__` may write to a tensor
        reader = SnapshotReader(graph.joined(), copy, with_children, is_idle=True)
        return reader.load(LoadOptions(placement_for("cpu"), mmap=True))

    def restore_into(self, target: Any, *, strict: bool = True) -> Keys:
        """`fastmove.load_into`, from a snapshot of state dicts."""
        reader = self._reader()
        options = LoadOptions(placement_for(), pickle_module=self._unpickling)
        return fill(target, reader, options, strict, atomic=False, keywords=())

    def save(
        self,
        path: Any,
        *,
        checksum: bool | None = None,
        progress: ProgressArgument = False,
        fsync: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Writes what `fastmove.save` would have written."""
        writer = Writer(path, checksum, progress, fsync, storage_options)
        writer.run(lambda: self._write(writer))

    def _write(self, writer: Writer) -> None:
        if writer.is_safetensors:
            writer.write_safetensors(self._staged())
        else:
            graph, copy = self._complete()
            writer.write(graph, copy.pieces())

    def close(self) -> None:
        """Returns the memory to the pool. `fastmove.empty_cache()` releases it from there."""
        self._held = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A Queue pickles later, on a thread, and drops what fails there. So a snapshot that is
        closed or broken by then is sent as such, and raises where it is used."""
        try:
            graph, copy = self._complete()
        except RuntimeError as error:
            return {"closed": f"{error}, and was so when it was pickled"}
        return handover.by_value(graph, self._unpickler_name(), copy)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "closed" in state:
            self._why_closed = state["closed"]
            return
        try:
            manifest, copy = (
                Shared.received(*state["message"])
                if "message" in state
                else handover.from_value(state)
            )
        except (FileNotFoundError, ConnectionError, EOFError):  # which would stop a Pool's threads
            self._why_closed = (
                "the snapshot's sender had ended, or closed its connection, before the message was "
                "read. Keep the sender alive until then, or send it without shared=True."
            )
            return
        self._unpickling = importlib.import_module(manifest.unpickler)
        self._held = manifest.graph(), copy


class _ClosedError(ValueError, RuntimeError):
    """A ValueError as for a closed file, and a RuntimeError since the sender may be the cause."""


def _reduce_for_a_process(snapshot: Snapshot) -> Any:
    """multiprocessing's reducer, which sends a shared snapshot as its descriptor."""
    with contextlib.suppress(RuntimeError):  # which `__getstate__` will report
        if isinstance(copy := snapshot._open()[1], Shared):
            return copyreg.__newobj__, (Snapshot,), {"message": copy.message()}  # type: ignore[attr-defined]
    return snapshot.__reduce_ex__(2)


ForkingPickler.register(Snapshot, _reduce_for_a_process)


def snapshot(
    obj: object,
    *,
    pickle_module: Any = pickle,
    overlap: Optimizers = None,
    compact: bool = False,
    shared: bool = False,
) -> Snapshot:
    """Captures an object as it is now. Training may change all of it on the next line.

    The copy of GPU tensors is queued, and later work on the current streams runs after it.
    `overlap` is one optimizer or several, whose parameters and state you promise to change only in
    `step()`. Then only `step()` waits for those, and forward and backward run beside their copy.
    `compact` is as for `save`. With `shared`, the snapshot lies in memory that multiprocessing can
    hand to other processes without a copy.
    """
    return Snapshot(obj, pickle_module, overlap=overlap, compact=compact, shared=shared)


def save_async(
    obj: object,
    path: str | os.PathLike[str],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    *,
    checksum: bool | None = None,
    progress: ProgressArgument = False,
    fsync: bool | None = None,
    overlap: Optimizers = None,
    compact: bool = False,
    storage_options: StorageOptions = None,
) -> Future[None]:
    """Takes a snapshot, and saves it on a background thread. Exit waits for it.

    Saves finish in the order of the calls. While two are pending, a third call waits its turn.
    `overlap` is as for `snapshot`, and `compact` and `storage_options` as for `save`.
    """
    name = path_of(path)
    if name is None:
        raise TypeError("save_async needs a path. For a stream, use snapshot(obj).save(stream)")
    if not (os.path.isabs(name) or is_url(name)):  # the folder may change before the save runs
        name = os.path.join(os.getcwd(), name)
    writer = Writer(name, checksum, progress, fsync, storage_options)
    if writer.is_safetensors:  # what the format cannot hold is refused now, and not in the future
        obj = SafetensorsFile(obj).plain_tensors()

    def capture() -> Callable[[], None]:
        captured = Snapshot(obj, pickle_module, pickle_protocol, overlap=overlap, compact=compact)

        def write() -> None:
            with captured:
                captured._write(writer)

        return write

    return background.queue.submit(identity_of(name), capture)
