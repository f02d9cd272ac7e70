"""Listing and verifying a whole file, for the command line. Nothing that it names is run."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from typing import Any

from .errors import CorruptDataError, damaged
from .files.reading import opened
from .formats.base import Reader
from .formats.listing.tensors import Listing
from .formats.pickles import PickleReader
from .formats.record.reader import RecordReader
from .formats.safetensors import SafetensorsReader
from .formats.sniff import next_pickle, reader_for
from .formats.spans import Tally, read_at
from .formats.torchzip.reader import ZipReader
from .transfer.media import Source


class Survey:
    """The objects in a file, with the structure checked and the data unread."""

    def __init__(self, source: Source) -> None:
        self.size = source.measure()
        self.readers: list[Reader] = [reader_for(source)]
        self.listings = [_listing(self.readers[0])]
        self.format = self.readers[0].format
        may_go_on = isinstance(self.readers[0], (PickleReader, RecordReader))
        while may_go_on and source.file.tell() < self.size:
            self.readers.append(next_pickle(source.file))
            self.listings.append(_listing(self.readers[-1]))
        roots = [listing.root for listing in self.listings]
        self.root: Any = roots[0] if len(roots) == 1 else roots

    def globals(self) -> list[str]:
        """The classes and functions that its pickles name."""
        machines = (getattr(reader, "_machine", None) for reader in self.readers)
        return sorted({name for machine in machines if machine for name in machine.globals})

    def metadata(self) -> dict[str, str]:
        """That of a safetensors file."""
        if not isinstance(reader := self.readers[0], SafetensorsReader):
            return {}
        length = int.from_bytes(read_at(reader.source, 0, 8), "little")
        found = json.loads(read_at(reader.source, 8, length)).get("__metadata__")
        return {k: v for k, v in found.items() if type(v) is str} if type(found) is dict else {}

    def verify(self) -> Tally:
        tally = Tally()
        for reader in self.readers:
            reader.verify(tally)
        return tally


def _listing(reader: Reader) -> Listing:
    """With the facts that the format keeps outside its pickle."""
    listing = reader.listing()
    if isinstance(reader, RecordReader):
        for tensor, view in zip(listing.tensors, reader.table.tensor_views):
            tensor.flags |= reader.table.views[view].flags
    if isinstance(reader, ZipReader) and reader._needs_byte_swap():
        for tensor in listing.tensors:
            tensor.storage.is_swapped = True
    return listing


@contextlib.contextmanager
def surveying(path: str) -> Iterator[Survey]:
    """Inside the block, a ValueError means that the file is damaged."""
    mode = os.stat(path).st_mode  # before opening, which blocks on a named pipe
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError("it is not a regular file")
    with opened(path) as source:
        try:
            yield Survey(source)
        except EOFError:
            raise CorruptDataError(
                f"{path} is cut short or damaged: a pickle in it ends early. "
                "Check that it was written and copied completely."
            ) from None
        except ValueError as error:
            raise damaged(path, str(error)) from None
