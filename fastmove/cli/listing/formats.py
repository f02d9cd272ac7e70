"""The listing of each format: what a reader's file holds, found without running any of it."""

from __future__ import annotations

import copy
import io
import itertools
from typing import Any

from ...errors import CorruptDataError
from ...formats.dcp.reader import DcpReader
from ...formats.keyed import KeyedReader
from ...formats.legacy import LegacyReader
from ...formats.not_checkpoints import JOBLIB, JOBLIB_ARRAY, not_a_checkpoint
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
from .values import text_entries


class Listing:
    """Gathers, over all of a file's pickles and shards, what lies beside their symbols."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # also those that no key path leads to
        self._listers: list[Lister] = []  # which know the data that lies inside the pickles
        self._spans: list[Spans] = []  # the data that lies apart from them
        self._other_parts = Tally()  # such as a record's graph, which its reader has checked

    def globals(self) -> list[str]:
        """The classes and functions that the pickles name."""
        return sorted({name for lister in self._listers for name in lister.globals})

    def verify(self) -> Tally:
        """Compares the data with its checksums, in bounded memory."""
        tally = copy.copy(self._other_parts)
        for spans in self._spans:
            spans.verify(range(len(spans.sizes)), tally)
        for lister in self._listers:
            lister.verify(tally)
        return tally

    def add(self, reader: Reader) -> Any:
        """Returns the symbol of a reader's object. Call it once for a reader, instead of a load."""
        match reader:
            case ZipReader():
                return self._add_zip(reader)
            case LegacyReader():
                reader.locate()
                return self._add_keyed(reader)
            case RecordReader():
                return self._add_record(reader)
            case PickleReader():
                return self._add_pickle(reader)
            case SafetensorsReader():
                self._spans.append(reader.spans)
                return _safetensors_root(reader)
            case ShardedReader():
                shards = reader.shards().items()
                entries = {file: text_entries(self.add(shard)) for file, shard in shards}
                root = Node(pairs=[*itertools.chain(*reader.joined(entries).items())])
            case DcpReader():
                self._spans.append(reader.spans)
                root = distributed.root_of(reader, self._add_zip)
            case _:
                cure = "Unpack it, or if torch 0.1 wrote it, load and save it again."
                raise CorruptDataError(f"{reader.name} is a tar. {cure}")
        self.tensors.clear()  # what a shard holds beside the joined root is no part of the object
        return root

    def _run(self, lister: Lister) -> Any:
        root = lister.run()
        self._listers.append(lister)
        self.tensors += lister.tensors
        return root

    def _add_keyed(self, reader: KeyedReader) -> Any:
        root = self._run(lister := _lister_for(reader.graph))
        storages = lister.keyed.values()
        numbers = reader.spans_of(list(lister.keyed), [storage.size for storage in storages])
        for storage, number in zip(storages, numbers):
            storage.span = reader.spans, number
        self._spans.append(reader.spans)
        return root

    def _add_zip(self, reader: ZipReader) -> Any:
        reader.read_graph(True)
        earlier = len(self.tensors)
        root = self._add_keyed(reader)
        if reader.is_script:
            constants = self._run(lister := _lister_for(reader.member("constants.pkl", True)))
            for key, storage in lister.keyed.items():
                number = reader.numbers.get(f"constants/{key}", reader.span_of(key))
                if number is None or reader.spans.sizes[number] != storage.size:
                    raise ValueError(f"record constants/{key} is missing or has the wrong size")
                storage.span = reader.spans, number
            if isinstance(root, Node):  # a root that is no module leaves them unnamed
                root.pairs += "CONSTANTS", constants
        for tensor in self.tensors[earlier:] if reader.needs_byte_swap() else ():
            tensor.storage.is_swapped = True
        return root

    def _add_record(self, reader: RecordReader) -> Any:
        """Leaves the source after the record."""
        spans, table, lister = reader.skip_data(), reader.index.table, _lister_for(reader.graph)
        lister.storages = list(map(Storage, table.sizes, table.locations))
        for number, stored in enumerate(lister.storages):
            if stored.size == spans.sizes[number]:  # not so if it is meta or out of band
                stored.span = spans, number
        for storage, view in zip(table.tensor_storages, table.tensor_views):
            lister.tensors.append(viewing(lister.storages[storage], *table.views[view].encode()))
        self._spans.append(spans)
        is_graph_checked = bool(reader.header.checksummed)
        self._other_parts.checked += is_graph_checked
        self._other_parts.unchecked += (not is_graph_checked) + len(reader.index.outside)
        return self._run(lister)

    def _add_pickle(self, reader: PickleReader) -> Any:
        reader.check_head()
        source, file = reader.source, reader.source.file
        lister = Lister(file, source.measure() + file.tell() - source.position)
        try:
            return self._run(lister)
        except ValueError as error:
            raise CorruptDataError(
                f"{reader.name} is damaged or not a pickle: before byte {file.tell():,}, {error}."
            ) from None
        finally:  # joblib puts an array's bytes among the opcodes, so anything may have happened
            if JOBLIB_ARRAY in lister.globals:
                raise not_a_checkpoint(reader.name, JOBLIB) from None


def _lister_for(graph: bytes | memoryview) -> Lister:
    return Lister(io.BytesIO(graph), len(graph))


def _safetensors_root(reader: SafetensorsReader) -> Node:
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
    return root
