"""Listing and verifying a whole file, for the command line. Nothing that it names is run."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ...errors import CorruptDataError, damaged
from ...files.names import is_url, path_of
from ...files.reading import is_distributed_folder, opened
from ...formats.dcp.reader import MARK, METADATA
from ...formats.legacy import LegacyReader
from ...formats.not_checkpoints import is_promising
from ...formats.pickles import PickleReader
from ...formats.reader import Reader
from ...formats.record.reader import RecordReader
from ...formats.safetensors import SafetensorsReader
from ...formats.sharded import ShardedReader
from ...formats.sniff import next_pickle, reader_for
from ...reading.renaming import RenameError
from ...transfer.media import Source
from ...transfer.spans import Tally
from . import folders
from .formats import listing_of

if TYPE_CHECKING:
    from ...files.remote import Remote


class Survey:
    """The objects in a file, with the structure checked and the data unread."""

    def __init__(self, source: Source) -> None:
        self.size = source.measure()
        self.readers: list[Reader] = [reader_for(source)]
        self.listings = [listing_of(self.readers[0])]
        self.format = self.readers[0].format
        may_go_on = isinstance(self.readers[0], (PickleReader, RecordReader))
        while may_go_on and source.file.tell() < self.size:
            self.readers.append(next_pickle(source.file))
            self.listings.append(listing_of(self.readers[-1]))
        roots = [listing.root for listing in self.listings]
        self.root: Any = roots[0] if len(roots) == 1 else roots

    def globals(self) -> list[str]:
        """The classes and functions that its pickles name."""
        return sorted({name for listing in self.listings for name in listing.globals})

    def shards(self) -> list[Reader]:
        reader = self.readers[0]
        return list(reader.shards().values()) if isinstance(reader, ShardedReader) else []

    def metadata(self) -> dict[str, str]:
        """That of a safetensors file, or of all such shards."""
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

    def verify(self) -> Tally:
        tally = Tally()
        for listing in self.listings:
            listing.verify(tally)
        return tally


@contextlib.contextmanager
def surveying(path: str) -> Iterator[Survey]:
    """Inside the block, a ValueError means that the file is damaged."""
    path = path_of(path) or path
    if not is_url(path):
        if os.path.basename(path) == METADATA and not os.path.lexists(path):
            path = os.path.dirname(path) or os.curdir  # whose shards make that damage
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


def files_below(path: str) -> Iterator[tuple[str, bool]] | None:
    """Each file in a folder, and whether it may be a checkpoint. None if the path is no folder.
    The files of a distributed checkpoint are given as one, by the name of their `.metadata`.
    A run's mark also comes by itself, since reading the checkpoint takes only its header."""
    if not is_url(path := path_of(path) or path):
        return _judged(folders.files_in(path), folders.is_checkpoint) if is_folder(path) else None
    with contextlib.suppress(OSError):  # reading it will say why
        if remote := _remote_folder(path):  # a look into each would take a request
            return _judged(remote.files(), lambda file: is_promising(file.partition("?")[0]))
    return None


def is_folder(path: str) -> bool:
    return bool(_remote_folder(path)) if is_url(path) else os.path.isdir(path)


def _remote_folder(url: str) -> Remote | None:
    from ...files.remote import Remote  # importing fsspec takes a while

    with contextlib.suppress(OSError, ImportError):  # reading it will say why
        if (remote := Remote(url, None)).is_folder():
            return remote
    return None


def _judged(
    files: Iterable[str], is_checkpoint: Callable[[str], bool]
) -> Iterator[tuple[str, bool]]:
    distributed = set()
    for file in files:
        name = os.path.basename(file.partition("?")[0] if is_url(file) else file)
        if not is_distributed_folder([name]):
            yield file, is_checkpoint(file)
        elif (metadata := METADATA.join(file.rsplit(name, 1))) not in distributed:
            distributed.add(metadata)
            yield metadata, True
        if name == MARK:
            yield file, True
