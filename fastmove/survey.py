"""Listing and verifying a whole file, for the command line. Nothing that it names is run."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

from .errors import CorruptDataError, damaged
from .files.reading import opened
from .formats.base import Reader
from .formats.pickles import PickleReader
from .formats.record.reader import RecordReader
from .formats.safetensors import SafetensorsReader
from .formats.sniff import next_pickle, reader_for
from .formats.spans import Tally
from .transfer.media import Source


class Survey:
    """The objects in a file, with the structure checked and the data unread."""

    def __init__(self, source: Source) -> None:
        self.size = source.measure()
        self.readers: list[Reader] = [reader_for(source)]
        self.listings = [self.readers[0].listing()]
        self.format = self.readers[0].format
        may_go_on = isinstance(self.readers[0], (PickleReader, RecordReader))
        while may_go_on and source.file.tell() < self.size:
            self.readers.append(next_pickle(source.file))
            self.listings.append(self.readers[-1].listing())
        roots = [listing.root for listing in self.listings]
        self.root: Any = roots[0] if len(roots) == 1 else roots

    def globals(self) -> list[str]:
        """The classes and functions that its pickles name."""
        return sorted({name for listing in self.listings for name in listing.globals})

    def metadata(self) -> dict[str, str]:
        """That of a safetensors file."""
        reader = self.readers[0]
        return reader.metadata if isinstance(reader, SafetensorsReader) else {}

    def verify(self) -> Tally:
        tally = Tally()
        for reader in self.readers:
            reader.verify(tally)
        return tally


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
