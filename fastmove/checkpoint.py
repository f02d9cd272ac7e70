"""`save`: torch's signature and file format, on fastmove's engine."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.serialization import config

from ._compat import _torch
from .files import background
from .files.names import is_url, path_of
from .files.progress import ProgressArgument, reporting
from .files.saving import StorageOptions, Target
from .formats.safetensors_writer import SafetensorsFile
from .formats.torchzip.splitters import TorchSplitter, splitter_for
from .formats.torchzip.writer import Archive, checked_alignment
from .loading import load as load  # stored pickles name it here
from .pickling.graph import Graph
from .pickling.pickler import chosen_module
from .transfer import hold_storages
from .transfer.engine import Pieces

_torch_save = torch.serialization.save  # `torch.save` itself may have been set to the one below


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    checksum: bool | None = None,
    progress: ProgressArgument = False,
    fsync: bool | None = None,
    compact: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Like `torch.save`. A path is replaced atomically: if this fails, the old file stays whole.

    `progress` is True for a bar, or a function of the bytes done and their total. By default a file
    is synced before it replaces another, so that a power loss leaves one of them. `fsync=True` also
    syncs a new file, and the folder. `checksum` defaults to torch's `get_crc32_options()`.
    `compact` writes only the bytes that the tensors reach, so offsets and strides may change.
    `f` may be a URL, for whose fsspec back end `storage_options` are. A name that ends in
    .safetensors gets that format, which holds only a flat dict of dense tensors.
    """
    module = chosen_module(pickle_module)
    writer = Writer(f, checksum, progress, fsync, storage_options, not _disable_byteorder_record)
    by_torch = _torch.serialization_state.skip_data or not _use_new_zipfile_serialization
    if by_torch and compact:
        raise ValueError(
            "compact=True does not work with torch's legacy format or under skip_data, where "
            "torch does the writing. Leave out one or the other."
        )
    if by_torch and writer.is_safetensors:
        raise ValueError(
            "a .safetensors file cannot have torch's legacy format or be written under skip_data. "
            "Use a name that ends in .pt."
        )

    def write() -> None:
        if writer.is_safetensors:
            writer.write_safetensors(obj)
        elif by_torch:
            with writer.target.opened() as file:
                _torch_save(obj, file, module, pickle_protocol, _use_new_zipfile_serialization)
        else:
            writer.write_object(obj, splitter_for(pickle_protocol, module, compact))

    writer.run(write)


class Writer:
    """One save's target and options, as they stand at its call. Another thread may do the writing,
    and would not see torch's settings for this one."""

    def __init__(
        self,
        f: Any,
        checksum: bool | None,
        progress: ProgressArgument,
        fsync: bool | None,
        storage_options: StorageOptions,
        byteorder: bool = True,
    ) -> None:
        self.target = Target(f, fsync, storage_options)
        self._path = path_of(f)
        name = self._path or ""
        name = name.partition("?")[0] if is_url(name) else name
        self.is_safetensors = name.lower().endswith(".safetensors")
        self._checksum = bool(config.save.compute_crc32 if checksum is None else checksum)
        self._progress = progress
        self._layout = checked_alignment(config.save.storage_alignment), byteorder

    def run(self, write: Callable[[], None]) -> None:
        """Saves on the caller's thread, after any background save to the same path."""
        try:
            background.queue.wait_for(self._path)
            write()
        except BaseException:
            self.target.give_up()
            raise

    def write_object(self, obj: object, splitter: TorchSplitter) -> None:
        graph = splitter.graph(obj)
        hold_storages.holding(splitter.storages, lambda: self.write(graph, splitter.pieces()))

    def write(self, graph: Graph, storages: Pieces) -> None:
        archive = Archive(graph, storages, *self._layout)
        with (
            self.target.opened(archive.size) as file,
            reporting(self._progress, archive.size, "saving") as report,
        ):
            archive.write(self.target.sink_for(file), self._checksum, report)

    def write_safetensors(self, state: object) -> None:
        contents = SafetensorsFile(state)
        with (
            self.target.opened(contents.size) as file,
            reporting(self._progress, contents.size, "saving") as report,
        ):
            sink = self.target.sink_for(file)
            hold_storages.holding(contents.storages, lambda: contents.write(sink, report))
