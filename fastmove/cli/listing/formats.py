"""The listing of each format: what a reader's file holds, found without running any of it."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import CorruptDataError
from ...formats import not_checkpoints
from ...formats.dcp.reader import DcpReader
from ...formats.keyed import KeyedReader
from ...formats.legacy import LegacyReader
from ...formats.pickles import PickleReader
from ...formats.reader import Reader
from ...formats.record.reader import RecordReader
from ...formats.safetensors import DTYPES, SafetensorsReader
from ...formats.sharded import ShardedReader
from ...formats.torchzip.reader import ZipReader
from ...transfer.spans import Spans, Tally
from ...unpickling.opcodes.symbols import Node
from . import distributed
from .lister import Lister, Storage, Tensor, viewing


class Listing(NamedTuple):
    root: Any
    tensors: list[Tensor]  # also those that no key path leads to
    globals: set[str]  # the classes and functions that it names
    data: Sequence[Spans] = ()  # that lies apart from the pickles
    listers: Sequence[Lister] = ()  # which know the data that lies inside them
    checked: int = 0  # other parts, whose checksums the listing has compared
    unchecked: int = 0  # and those that have none

    def verify(self, tally: Tally) -> None:
        """Compares the data with its checksums, in bounded memory."""
        tally.checked += self.checked
        tally.unchecked += self.unchecked
        for spans in self.data:
            spans.verify(range(len(spans.sizes)), tally)
        for lister in self.listers:
            lister.verify(tally)


def listing_of(reader: Reader) -> Listing:
    """Call it once for a reader, instead of loading."""
    match reader:
        case ZipReader():
            return _of_zip(reader)
        case LegacyReader():
            reader.locate()
            return _of_keyed(reader)
        case RecordReader():
            return _of_record(reader)
        case PickleReader():
            return _of_pickle(reader)
        case SafetensorsReader():
            return _of_safetensors(reader)
        case ShardedReader():
            return _of_shards(reader)
        case DcpReader():
            return _of_distributed(reader)
    raise CorruptDataError(
        f"{reader.name} is a tar. Unpack it, or if torch 0.1 wrote it, load and save it again."
    )


def _lister_for(graph: bytes | memoryview) -> Lister:
    return Lister(io.BytesIO(graph), len(graph))


def _of_keyed(reader: KeyedReader) -> Listing:
    lister = _lister_for(reader.graph)
    root, storages = lister.run(), lister.keyed.values()
    numbers = reader.spans_of(list(lister.keyed), [storage.size for storage in storages])
    for storage, number in zip(storages, numbers):
        storage.span = reader.spans, number
    return Listing(root, lister.tensors, lister.globals, [reader.spans], [lister])


def _of_zip(reader: ZipReader) -> Listing:
    reader.read_graph(True)
    listing = _of_keyed(reader)
    if reader.is_script:
        lister = _lister_for(reader.member("constants.pkl", True))
        constants = lister.run()
        for key, storage in lister.keyed.items():
            number = reader.numbers.get(f"constants/{key}", reader.span_of(key))
            if number is None or reader.spans.sizes[number] != storage.size:
                raise ValueError(f"record constants/{key} is missing or has the wrong size")
            storage.span = reader.spans, number
        with contextlib.suppress(AttributeError):  # a root that is no module leaves them unnamed
            listing.root.pairs += "CONSTANTS", constants
        listing.tensors.extend(lister.tensors)
    for tensor in listing.tensors if reader.needs_byte_swap() else ():
        tensor.storage.is_swapped = True
    return listing


def _of_record(reader: RecordReader) -> Listing:
    """Leaves the source after the record."""
    spans, table, lister = reader.skip_data(), reader.index.table, _lister_for(reader.graph)
    lister.storages = list(map(Storage, table.sizes, table.locations))
    for number, stored in enumerate(lister.storages):
        if stored.size == spans.sizes[number]:  # not so if it is meta or out of band
            stored.span = spans, number
    for storage, view in zip(table.tensor_storages, table.tensor_views):
        lister.tensors.append(viewing(lister.storages[storage], *table.views[view].encode()))
    checked = int(bool(reader.header.checksummed))  # the graph
    counts = checked, 1 - checked + len(reader.index.outside)
    return Listing(lister.run(), lister.tensors, lister.globals, [spans], [lister], *counts)


def _of_pickle(reader: PickleReader) -> Listing:
    reader.check_head()
    source, file = reader.source, reader.source.file
    lister = Lister(file, source.measure() + file.tell() - source.position)
    try:
        return Listing(lister.run(), lister.tensors, lister.globals, (), [lister])
    except ValueError as error:
        raise CorruptDataError(
            f"{reader.name} is damaged or not a pickle: before byte {file.tell():,}, {error}."
        ) from None
    finally:  # however an array's bytes read as opcodes
        if not_checkpoints.JOBLIB_ARRAY in lister.globals:
            raise not_checkpoints.not_a_checkpoint(reader.name, not_checkpoints.JOBLIB) from None


def _of_safetensors(reader: SafetensorsReader) -> Listing:
    root = Node()
    for number, name in enumerate(reader.names):
        entry = reader.kinds[reader.kind_numbers[number]]
        storage = Storage(reader.spans.sizes[number], "cpu", (reader.spans, number))
        if (shape := entry.torch_shape()) is not None:
            dtype = str(DTYPES[entry.dtype]).removeprefix("torch.")
            tensor = Tensor(dtype, shape, storage.size, storage)
        else:  # it keeps the file's own dtype and shape
            tensor = Tensor(entry.dtype.lower(), entry.shape, storage.size, storage)
            tensor.oddity = f"a tensor of dtype {tensor.dtype} that torch cannot hold"
        root.pairs += name, tensor
    return Listing(root, [], set(), [reader.spans])


def _of_shards(reader: ShardedReader) -> Listing:
    listings = {file: listing_of(shard) for file, shard in reader.shards().items()}
    pairs = {file: getattr(listing.root, "pairs", ()) for file, listing in listings.items()}
    entries = {
        file: {key: value for key, value in zip(row[::2], row[1::2]) if type(key) is str}
        for file, row in pairs.items()
    }
    root = Node(pairs=[value for pair in reader.joined(entries).items() for value in pair])
    return _joined(root, list(listings.values()))


def _of_distributed(reader: DcpReader) -> Listing:
    parts = [Listing(None, [], set(), [reader.spans])]

    def list_zip(inner: ZipReader) -> Any:
        parts.append(_of_zip(inner))
        return parts[-1].root

    return _joined(distributed.root_of(reader, list_zip), parts)


def _joined(root: Any, parts: list[Listing]) -> Listing:
    return Listing(
        root,
        [],
        {name for part in parts for name in part.globals},
        [spans for part in parts for spans in part.data],
        [lister for part in parts for lister in part.listers],
        sum(part.checked for part in parts),
        sum(part.unchecked for part in parts),
    )
