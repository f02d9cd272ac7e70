"""Writing the files of torch.distributed.checkpoint through fastmove's own, with no rename."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter

from ..files.places import Place
from ..files.saving import Target
from ..formats.dcp.reader import METADATA
from ..transfer.checksum import crc32


class Files(FileSystem):
    """DCP's file system for a folder that exists and is empty. Each file is synced, and appears
    only when it is whole."""

    metadata_crc: int | None = None  # on the rank that writes it

    def __init__(self, place: Place, size: int) -> None:
        """`size` is roughly that of this rank's data."""
        self._place, self._size = place, size

    def writer(self) -> FileSystemWriter:
        # Copying ahead would initialise a GPU, and a real path would be stored in the metadata.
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
    """A file as DCP needs it: one that knows its position, and stays open when DCP closes it."""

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
