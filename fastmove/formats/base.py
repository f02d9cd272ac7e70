"""What all formats have in common: the options of a load, and the reader."""

from __future__ import annotations

import abc
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..tensors.placement import Placement
from ..tensors.table import Allocation, Table
from ..transfer.engine import CPU, Pieces, Progress
from ..transfer.media import Source
from .listing.tensors import Listing
from .spans import Spans, Tally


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


class Reader(abc.ABC):
    """One saved object. Making a reader checks the structure, and reads no tensor's data."""

    format: str  # as `inspect` prints it
    can_map = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name

    @abc.abstractmethod
    def load(self, options: LoadOptions) -> Any: ...

    @abc.abstractmethod
    def listing(self) -> Listing:
        """What it holds, found without running any of it. Call it once, instead of `load`."""

    @abc.abstractmethod
    def verify(self, tally: Tally) -> None:
        """Compares the data with its checksums, in bounded memory. Call `listing` first."""


class TableReader(Reader):
    """For a format that lists its storages apart from its graph, so that they move in one batch."""

    table: Table
    spans: Spans
    span_numbers: Sequence[int]  # for each storage of the table

    def load(self, options: LoadOptions) -> Any:
        return self.build(self.fetch(self.table, self.span_numbers, options), options)

    def fetch(self, table: Table, numbers: Sequence[int], options: LoadOptions) -> Allocation:
        """Chooses a destination for each storage, and moves its bytes there."""
        with options.placement as placement:
            mapped = self._mapped(table, numbers, placement) if options.mmap else None
            allocation = Allocation(table, placement, mapped)
            self.read(numbers, allocation.destinations, options)
            allocation.finish()
        return allocation

    def read(self, numbers: Sequence[int], destinations: Pieces, options: LoadOptions) -> None:
        """Reads each span into its destination, which has the same size or else is empty."""
        checksum = options.checksum and not options.mmap
        self.spans.read(numbers, destinations, checksum, options.progress)

    @abc.abstractmethod
    def build(self, allocation: Allocation, options: LoadOptions) -> Any:
        """The object, around its filled storages."""

    def verify(self, tally: Tally) -> None:
        self.spans.verify(range(len(self.spans.sizes)), tally)

    def _mapped(
        self, table: Table, numbers: Sequence[int], placement: Placement
    ) -> dict[int, torch.UntypedStorage]:
        devices = {name: placement.route(name).device for name in set(table.locations)}
        on_host = [i for i, name in enumerate(table.locations) if devices[name] == CPU]
        storages = self.spans.mapped([numbers[i] for i in on_host])
        return {i: storage for i, storage in zip(on_host, storages) if storage is not None}


def require_trust(reader: Reader, options: LoadOptions) -> None:
    """For a format that no restricted unpickler reads."""
    if options.weights_only:
        raise pickle.UnpicklingError(
            f"{reader.name} is a {reader.format}, not a torch checkpoint, and loading it can run "
            "any code. If you trust it, pass weights_only=False."
        )
