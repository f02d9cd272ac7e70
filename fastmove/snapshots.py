"""Capturing an object as it is now, to restore it or save it later."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .checkpoint import Writer
from .files import background
from .files.names import identity_of, is_url, path_of
from .files.progress import ProgressArgument
from .files.saving import StorageOptions
from .formats.safetensors_writer import SafetensorsFile
from .formats.snapshot import SnapshotReader
from .formats.torchzip.splitters import splitter_for
from .into import Keys, fill
from .overlap import Optimizers, Overlap
from .pickling.graph import Graph
from .pickling.pickler import chosen_module, unpickling_module
from .tensors.placement import MapLocation, placement_for
from .transfer.hostcopy import HostCopy
from .unpickling.contents import LoadOptions


class Snapshot:
    """An object at one moment, held in host memory until `close`. `fastmove.snapshot` makes one."""

    def __init__(
        self,
        obj: object,
        pickle_module: Any = pickle,
        pickle_protocol: int = 2,
        *,
        overlap: Optimizers = None,
        compact: bool = False,
    ) -> None:
        self._module = chosen_module(pickle_module)
        splitter = splitter_for(pickle_protocol, self._module, compact)
        graph = splitter.graph(obj).frozen()
        copy = Overlap(obj, splitter.storages, overlap, splitter.boxes)
        self._held: tuple[Graph, Overlap] | None = graph, copy

    def _complete(self) -> tuple[Graph, HostCopy]:
        """References of one's own, so that a `close` on another thread frees nothing in use."""
        held = self._held
        if held is None:
            raise ValueError("the snapshot is closed")
        return held[0], held[1].wait()

    def _reader(self) -> SnapshotReader:
        graph, copy = self._complete()
        return SnapshotReader(graph.joined(), copy)

    def wait(self) -> None:
        """Blocks until the copy from the devices is complete. Other methods do so themselves."""
        self._complete()

    def restore(self, map_location: MapLocation = None, *, share: bool = False) -> Any:
        """A new copy of the object. With `share`, its CPU tensors are not copied: they use the
        snapshot's own memory, keep it alive, and change the snapshot if they are changed."""
        module = unpickling_module(self._module)
        options = LoadOptions(placement_for(map_location), pickle_module=module, mmap=share)
        return self._reader().load(options)

    def _skeleton(self) -> bytes:
        assert self._held
        return self._held[0].skeleton()

    def _staged(self) -> Any:
        """The object on the CPU, in the snapshot's own memory, for a writer of ours. A child that
        is forked meanwhile gets no copy of pinned memory, and so must never see the result."""
        graph, copy = self._complete()
        reader = SnapshotReader(graph.joined(), copy, with_children=False)
        return reader.load(LoadOptions(placement_for("cpu"), mmap=True))

    def restore_into(self, target: Any, *, strict: bool = True) -> Keys:
        """`fastmove.load_into`, from a snapshot of state dicts."""
        options = LoadOptions(placement_for(), pickle_module=unpickling_module(self._module))
        return fill(target, self._reader(), options, strict, atomic=False)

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
        background.queue.wait_for(path_of(path))
        try:
            self._write(writer)
        except BaseException:
            writer.target.give_up()
            raise

    def _write(self, writer: Writer) -> None:
        if writer.is_safetensors:
            writer.write_safetensors(self._staged())
        else:
            graph, copy = self._complete()
            writer.write(graph, copy.pieces())

    def close(self) -> None:
        """Returns the memory to the pool. `fastmove.empty_cache()` releases it from there."""
        self._held = None

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def snapshot(
    obj: object, *, pickle_module: Any = pickle, overlap: Optimizers = None, compact: bool = False
) -> Snapshot:
    """Captures an object as it is now. Training may change all of it on the next line.

    The host does not wait for GPU tensors: later work on the current streams runs after the copy.
    `overlap` is one optimizer or several, whose parameters and state you promise to change only in
    `step()`. Then only `step()` waits for those, and forward and backward run beside their copy.
    `compact` is as for `save`.
    """
    return Snapshot(obj, pickle_module, overlap=overlap, compact=compact)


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
