"""What all formats have in common: the options of a load, and the reader."""

from __future__ import annotations

import abc
import pickle
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..tensors.placement import Placement
from ..tensors.table import Allocation, Table
from ..transfer.engine import CPU, Pieces, Progress
from ..transfer.media import Source
from . import dtypes
from .casts import Cast, read_casts
from .deferred import Deferred, Stored
from .listing.tensors import Listing
from .selection import Path, indexed
from .spans import Spans, Tally, resumed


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


class Reader(abc.ABC):
    """One saved object. Making a reader checks the structure, and reads no tensor's data."""

    format: str  # as `inspect` prints it
    can_map = False
    depth = 0  # how many keys of `select` its `load` has followed

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name

    def measure(self) -> int:
        return self.source.measure()

    def finish(self) -> None:  # noqa: B027
        """After the last read, leaves a stream where the format's own loader would."""

    def load_part(self, options: LoadOptions) -> Any:
        """`load`, and then whatever it has left undone of `select` and `dtype`."""
        others = dtypes.live_tensors() if options.dtype and not options.weights_only else {}
        result = indexed(self.load(options), options.select, self.depth, self.name)
        if options.dtype:
            dtypes.convert_in_place(result, options.dtype, others)
        return result

    @abc.abstractmethod
    def load(self, options: LoadOptions) -> Any:
        """It may save work by looking at `select`, `dtype` and `deferred`, but need not."""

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
    has_tensors = True  # whether `build` takes the table's tensors, and not only its storages

    def load(self, options: LoadOptions) -> Any:
        table, numbers, later = self.table, self.span_numbers, set[int]()
        self.old_dtypes: dict[int, torch.dtype] = {}  # of the storages that are converted
        if options.dtype:
            table, self.old_dtypes = dtypes.retyped(table, options.dtype, self.fixed(options))
        elif options.deferred is not None and self.depth == len(options.select):
            fixed = self.fixed(options)
            later = {i for i, at in enumerate(table.locations) if i not in fixed and at != "meta"}
            locations = ["meta" if i in later else at for i, at in enumerate(table.locations)]
            table = replace(table, locations=locations)
        if not self.has_tensors:
            table = Table(table.sizes, table.locations)
        allocation = self.fetch(table, numbers, options, self.old_dtypes)
        for i in later:
            assert options.deferred is not None
            stored = Stored(self.spans, numbers[i], self.table.locations[i])
            options.deferred[allocation.storage(i)] = stored
        return self.build(allocation, options)

    def fixed(self, options: LoadOptions) -> Container[int]:
        """The storages that `build` needs as they are stored: neither converted nor deferred."""
        return ()

    def fetch(
        self,
        table: Table,
        numbers: Sequence[int],
        options: LoadOptions,
        old_dtypes: Mapping[int, torch.dtype],
    ) -> Allocation:
        """Chooses a destination for each storage, and moves its bytes there."""
        with options.placement as placement:
            mapped = self._mapped(table, numbers, placement, old_dtypes) if options.mmap else None
            allocation = Allocation(table, placement, mapped)
            pieces, casts = allocation.destinations, []
            if old_dtypes and options.dtype:
                pieces.sizes = list(pieces.sizes)
                for i, old in old_dtypes.items():
                    end = pieces.sizes[i] // options.dtype.itemsize * old.itemsize
                    where = pieces.addresses[i], pieces.devices[i]
                    casts += [Cast(numbers[i], 0, end, old, options.dtype, *where)] if end else []
                    pieces.sizes[i] = 0
            self.read(numbers, pieces, options)
            if casts:
                progress = resumed(options.progress, sum(pieces.sizes))
                read_casts(self.spans, casts, options.checksum, progress)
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
        self, table: Table, numbers: Sequence[int], placement: Placement, but: Container[int]
    ) -> dict[int, torch.UntypedStorage]:
        devices = {name: placement.route(name).device for name in set(table.locations)}
        on_host = [
            i for i, name in enumerate(table.locations) if devices[name] == CPU and i not in but
        ]
        storages = self.spans.mapped([numbers[i] for i in on_host])
        return {i: storage for i, storage in zip(on_host, storages) if storage is not None}


def require_trust(reader: Reader, options: LoadOptions) -> None:
    """For a format that no restricted unpickler reads."""
    if options.weights_only:
        raise pickle.UnpicklingError(
            f"{reader.name} is a {reader.format}, not a torch checkpoint, and loading it can run "
            "any code. If you trust it, pass weights_only=False."
        )
