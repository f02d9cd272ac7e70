"""What all formats have in common: the options of a load, the reader, and what that returns."""

from __future__ import annotations

import abc
import pickle
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..tensors.placement import Placement
from ..tensors.table import Allocation, Table
from ..transfer.engine import Pieces, Progress
from ..transfer.media import Source
from .selection import Path
from .spans import Spans

if TYPE_CHECKING:
    from .deferred import Deferred

OldDtypes = Mapping[int, torch.dtype]  # of the storages that are converted as they are read


@dataclass
class LoadOptions:
    placement: Placement
    weights_only: bool = False
    pickle_module: Any = pickle
    keywords: dict[str, Any] = field(default_factory=dict)  # for the unpickler
    buffers: Iterable[Any] | None = None  # out of band
    find_class: Callable[[str, str], Any] | None = None  # replaces the unpickler's own
    checksum: bool = True
    mmap: bool = False
    progress: Progress = None
    select: Path = ()
    dtype: torch.dtype | None = None
    deferred: Deferred | None = None  # gets the storages that can be left in the file


class Contents(NamedTuple):
    """A saved object, or the selected part of one, before any of its data is read.

    A format that does not list its storages apart has an empty table, and `build` does it all.
    """

    build: Callable[[Allocation, OldDtypes], Any]  # makes the object around the filled storages
    unfollowed: Path  # the last keys of `select`, which only the built object can follow
    table: Table = Table()
    spans: Spans | None = None
    numbers: Sequence[int] = ()  # the span of each storage of the table
    takes_tensors: bool = True  # whether `build` takes the table's tensors, or only its storages
    fixed: Container[int] = ()  # the storages that `build` needs as stored, and at once
    read: Callable[[Pieces], None] | None = None  # for a format that has no `spans` to read from
    rows: Mapping[Any, int] | None = None  # in the table, if it is a flat dict of tensors
    is_all_new: bool = False  # `build` cannot link the object to tensors that exist already


class Reader(abc.ABC):
    """One saved object. Making a reader checks the structure, and reads no tensor's data."""

    format: str  # as `inspect` prints it
    can_map = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name

    def measure(self) -> int:
        return self.source.measure()

    def finish(self) -> None:  # noqa: B027
        """After the last read, leaves a stream where the format's own loader would."""

    @abc.abstractmethod
    def contents(self, options: LoadOptions) -> Contents:
        """For `steps.load`. It follows `select` as far as the format shows without building."""


def require_trust(reader: Reader, options: LoadOptions) -> None:
    """For a format that no restricted unpickler reads."""
    if options.weights_only:
        raise pickle.UnpicklingError(
            f"{reader.name} is a {reader.format}, not a torch checkpoint, and loading it can run "
            "any code. If you trust it, pass weights_only=False."
        )
