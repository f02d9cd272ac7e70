"""The files of torch.distributed.checkpoint, written and read through fastmove's own.

DCP's writer needs a rename, and its reader checks no checksum and lets `.metadata` run code.
"""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter

from .. import _torch
from ..errors import damaged
from ..files.names import shown
from ..files.places import Place
from ..files.reading import opened
from ..files.saving import Target
from ..formats.torchzip.reader import ZipReader
from ..tensors.placement import Placement
from ..transfer.checksum import crc32
from ..transfer.media import MemorySource
from ..transfer.spans import read_at
from ..unpickling.contents import LoadOptions
from .folder import METADATA

_PACKAGE = "torch.distributed.checkpoint."
_DESCRIPTIONS = (f"{_PACKAGE}metadata", f"{_PACKAGE}filesystem")
_FUNCTIONS = (("torch", "Size"), _torch.METADATA_FUNCTION)


class Files(FileSystem):
    """A folder that exists and is empty. Each file is synced, and appears only when it is whole."""

    metadata_crc: int | None = None  # on the rank that writes it

    def __init__(self, place: Place, size: int) -> None:
        """`size` is roughly that of this rank's data."""
        self._place, self._size = place, size

    def writer(self) -> FileSystemWriter:
        # To copy ahead, it would initialise a GPU. It gets no path, which it would store.
        writer = FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
        writer.fs, writer.path = self, ""  # type: ignore[assignment]
        return writer

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        name = path.removesuffix(".tmp")
        target = Target((self._place / name).path, True, self._place.options)
        with target.opened(0 if name == METADATA else self._size) as file:
            yield (stream := _Stream(file, name == METADATA))
        self.metadata_crc = stream.crc

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        pass


class _Stream(io.RawIOBase):
    """It knows its position, and closing it leaves the file open."""

    def __init__(self, file: Any, checksum: bool) -> None:
        self._file, self._position = file, 0
        self.crc = 0 if checksum else None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._position += (size := memoryview(data).nbytes)
        self.crc = None if self.crc is None else crc32(data, self.crc)
        return size

    def tell(self) -> int:
        return self._position


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in (*_DESCRIPTIONS, "torch", "torch.serialization") and "." not in name:
            found = super().find_class(module, name)
            is_ours = isinstance(found, type) and found.__module__ in _DESCRIPTIONS
            is_data = is_ours and (
                hasattr(found, "__match_args__") or hasattr(found, "__members__")
            )
            if is_data or isinstance(found, torch.dtype) or (module, name) in _FUNCTIONS:
                return found
        raise pickle.UnpicklingError(f"{METADATA} names {module!r} {name!r}, which is not allowed")


def read_metadata(place: Place, crc: int | None) -> Any:
    with _missing_is_damage(place), opened((place / METADATA).path, place.options) as source:
        data = bytes(source.read(source.measure()))
    if crc32(data) != crc:
        raise damaged(source.name, "it does not match its checksum")
    return _MetadataUnpickler(io.BytesIO(data)).load()


@torch.no_grad()
def read_tensors(place: Place, metadata: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Fills this rank's part of each. DCP's planner says where that lies."""
    planner = DefaultLoadPlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors, metadata)
    by_file = collections.defaultdict(list)
    for item in planner.create_local_plan().items:
        by_file[metadata.storage_data[item.storage_index].relative_path].append(item)
    for name, items in by_file.items():
        with _missing_is_damage(place), opened((place / name).path, place.options) as source:
            for item in items:
                where = metadata.storage_data[item.storage_index]
                data = read_at(source, where.offset, where.length)
                reader = ZipReader(MemorySource(data, source.name, io.BytesIO(data)))
                tensor = reader.load(LoadOptions(Placement("cpu"), weights_only=True))
                spans = zip(item.storage_offsets, item.lengths)
                part = tensor[tuple(slice(start, start + length) for start, length in spans)]
                planner.resolve_tensor(item).copy_(part)


@contextlib.contextmanager
def _missing_is_damage(place: Place) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise damaged(shown(place.path), f"{error.filename} is missing") from None
