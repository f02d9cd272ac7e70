"""`save`: torch's signature and file format, on fastmove's engine."""

from __future__ import annotations

import pickle
from typing import Any

import torch
from torch.utils.serialization import config

from . import _torch
from .files import background
from .files.names import is_url, path_of
from .files.progress import ProgressArgument, reporting
from .files.saving import StorageOptions, Target
from .formats.safetensors_writer import SafetensorsFile
from .formats.torchzip.splitters import splitter_for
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
    background.queue.wait_for(path_of(f))
    by_torch = _torch.serialization_state.skip_data
    by_torch = by_torch or not _use_new_zipfile_serialization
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
    try:
        if writer.is_safetensors:
            writer.write_safetensors(obj)
            return
        if by_torch:
            with writer.target.opened() as file:
                _torch_save(obj, file, module, pickle_protocol, _use_new_zipfile_serialization)
            return
        splitter = splitter_for(pickle_protocol, module, compact)
        graph = splitter.graph(obj)
        hold_storages.holding(splitter.storages, lambda: writer.write(graph, splitter.pieces()))
    except BaseException:
        writer.target.give_up()
        raise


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
        name = path_of(f) or ""
        name = name.partition("?")[0] if is_url(name) else name
        self.is_safetensors = name.lower().endswith(".safetensors")
        self._checksum = bool(config.save.compute_crc32 if checksum is None else checksum)
        self._progress = progress
        self._layout = checked_alignment(config.save.storage_alignment), byteorder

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
