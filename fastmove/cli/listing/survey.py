"""Listing and verifying a whole file, for the command line. Nothing that it names is run."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

from ...errors import CorruptDataError, damaged
from ...files.names import is_url, path_of
from ...files.reading import opened
from ...formats.dcp.reader import MARK, METADATA, DcpReader
from ...formats.legacy import LegacyReader
from ...formats.pickles import PickleReader
from ...formats.reader import Reader
from ...formats.record.reader import RecordReader
from ...formats.safetensors import SafetensorsReader
from ...formats.sharded import ShardedReader
from ...formats.sniff import next_pickle, reader_for
from ...reading.renaming import RenameError
from ...transfer.media import Source
from .formats import Listing


class Survey:
    """The objects in a file, with the structure checked and the data unread."""

    def __init__(self, source: Source) -> None:
        self.size = source.measure()
        self.readers: list[Reader] = [reader_for(source)]
        self.listing = Listing()
        roots = [self.listing.add(self.readers[0])]
        self.format = self.readers[0].format
        may_go_on = isinstance(self.readers[0], (PickleReader, RecordReader))
        while may_go_on and source.file.tell() < self.size:
            self.readers.append(next_pickle(source.file))
            roots.append(self.listing.add(self.readers[-1]))
        self.root: Any = roots[0] if len(roots) == 1 else roots

    def shards(self) -> list[Reader]:
        reader = self.readers[0]
        return list(reader.shards().values()) if isinstance(reader, ShardedReader) else []

    def other_files(self) -> list[str]:
        """The names of the files beside the first that belong to it, apart from DCP's shards."""
        if isinstance(reader := self.readers[0], DcpReader):
            return [MARK.join(reader.name.rsplit(METADATA, 1))] if reader.ranks else []
        return [shard.name for shard in self.shards()]

    def metadata(self) -> dict[str, str]:
        """The metadata of a safetensors file, or of all such shards."""
        readers = (r for r in self.shards() or self.readers if isinstance(r, SafetensorsReader))
        return {key: text for reader in readers for key, text in reader.metadata.items()}

    def warnings(self) -> list[str]:
        """What is amiss, though the file opens."""
        reader = self.readers[0]
        if warning := reader.warning():
            return [warning]
        if isinstance(reader, LegacyReader) and (rest := self.size - (reader.end or self.size)):
            return [f"{rest:,} bytes follow its first object, and were not looked at."]
        return []


@contextlib.contextmanager
def surveying(path: str) -> Iterator[Survey]:
    """Inside the block, a ValueError means that the file is damaged."""
    path = path_of(path) or path
    if not is_url(path):
        if os.path.basename(path) == METADATA and not os.path.lexists(path):
            path = os.path.dirname(path) or os.curdir  # which reports its absence as damage
        mode = os.stat(path).st_mode  # before opening, which blocks on a named pipe
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise OSError("it is not a regular file")
    with opened(path) as source, blaming(source.name):
        yield Survey(source)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns what a listing raises for damage into an error that names the file."""
    try:
        yield
    except EOFError:
        raise CorruptDataError(
            f"{name} is cut short or damaged: a pickle in it ends early. "
            "Check that it was written and copied completely."
        ) from None
    except RenameError:
        raise
    except ValueError as error:
        raise damaged(name, str(error)) from None
