"""What a file of any format holds, found with the structure checked and the data unread."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from ..errors import CorruptDataError, cut_short, damaged
from ..formats import pickles, record, safetensors
from ..formats.listing.tensors import Rebuilder, Storage, Tensor, viewing
from ..formats.sniff import Format, sniff
from ..formats.torchzip import reader as store
from ..formats.torchzip.members import Records
from ..transfer.media import Source, open_source
from . import checks
from .checks import Tally


@dataclass
class Survey:
    format: str
    size: int
    # The root of each object in the file, and all of its tensors.
    objects: list[tuple[Any, list[Tensor]]] = field(default_factory=list)
    # Each reads some of the data. They work only while the file is open.
    checks: list[Callable[[Tally], None]] = field(default_factory=list)


@contextlib.contextmanager
def surveying(path: str) -> Iterator[Survey]:
    if not stat.S_ISREG(os.stat(path).st_mode):  # before opening, which blocks on a named pipe
        raise OSError("it is not a regular file")
    with open(path, "rb") as file:
        source = open_source(file)
        kind = sniff(source)
        survey = Survey(kind.value, source.measure())
        if kind is Format.TAR:
            raise CorruptDataError(
                f"{path} is a tar. Unpack it, or if torch 0.1 wrote it, load and save it again."
            )
        try:
            if kind is Format.ZIP:
                _zip(survey, source, file)
            elif kind is Format.LEGACY:
                _legacy(survey, file, path)
            elif kind is Format.SAFETENSORS:
                survey.objects.append((safetensors.listing(source), []))
            else:
                _pickles(survey, file, path)
            yield survey
        except EOFError:
            raise CorruptDataError(
                f"{path} is cut short or damaged: a pickle in it ends early. "
                "Check that it was written and copied completely."
            ) from None
        except ValueError as error:
            raise damaged(path, str(error)) from None


def _run(survey: Survey, machine: Rebuilder) -> None:
    survey.objects.append((machine.run(), machine.tensors))
    if machine.inline or machine.out_of_band:
        survey.checks.append(functools.partial(checks.inline, machine.inline, machine.out_of_band))


def _in_memory(graph: bytes | memoryview) -> Rebuilder:
    return Rebuilder(io.BytesIO(graph), len(graph))


def _zip(survey: Survey, source: Source, file: IO[bytes]) -> None:
    records = Records(source)
    survey.checks.append(functools.partial(checks.zip_records, records, file))
    machine = _in_memory(store.read_graph(records, True))
    _run(survey, machine)
    sizes = [storage.size for storage, _ in machine.keyed.values()]
    store.numbers_of(records, list(machine.keyed), sizes)
    if store.is_torchscript(records):
        survey.format = "torchscript"
        machine = _in_memory(store.read_pickle(records, "constants.pkl", True))
        constants = machine.run()
        for key, (storage, _) in machine.keyed.items():
            number = records.numbers.get(f"constants/{key}", records.numbers.get(f"data/{key}"))
            if number is None or records.sizes[number] != storage.size:
                raise ValueError(f"record constants/{key} is missing or has the wrong size")
        root, tensors = survey.objects[0]
        with contextlib.suppress(AttributeError):  # a root that is no module leaves them unnamed
            root.pairs += "CONSTANTS", constants
        tensors += machine.tensors


def _legacy(survey: Survey, file: IO[bytes], name: str) -> None:
    """Five pickles, then each storage after its count."""
    machine = Rebuilder(file, survey.size)
    for _ in ("magic", "version", "system"):
        machine.run()
    _run(survey, machine)
    keys = machine.run()
    if type(keys) is not list or any(type(key) is not str for key in keys):
        raise ValueError("its list of storages is malformed")
    if sorted(keys) != sorted(machine.keyed):
        raise ValueError("its list of storages and its pickle disagree")
    for key in keys:
        storage, width = machine.keyed[key]
        size = 0 if storage.device == "meta" else storage.size
        if 8 + size > (remaining := survey.size - file.tell()):
            raise cut_short(name, f"storage {key}", 8 + size, remaining)
        if int.from_bytes(file.read(8), "little") * width != storage.size:
            raise ValueError(f"storage {key} does not have the size that its pickle gives")
        file.seek(size, os.SEEK_CUR)


def _pickles(survey: Survey, file: IO[bytes], name: str) -> None:
    """Records and ordinary pickles, one after another."""
    while (start := file.tell()) < survey.size:
        head = file.read(2 + len(record.SIGNATURE))
        file.seek(start)
        if pickles.is_record(head):
            _record(survey, file)
            continue
        # A record with a damaged signature may still be a well-formed pickle.
        innocent = Exception()
        if (error := pickles.diagnosed(innocent, head, name)) is not innocent:
            raise error
        try:
            _run(survey, Rebuilder(file, survey.size))
        except ValueError as error:
            raise CorruptDataError(
                f"{name} is damaged or not a pickle: before byte {file.tell():,}, {error}."
            ) from None


def _record(survey: Survey, file: IO[bytes]) -> None:
    start = file.tell()
    reader = record.Reader(open_source(file))
    header, table = reader.header, reader.index.table
    data_start = file.tell()
    file.seek(header.data_bytes, os.SEEK_CUR)
    crcs = reader.read_trailer()
    machine = _in_memory(reader.graph)
    machine.storages = list(map(Storage, table.sizes, table.locations))
    for storage, view in zip(table.tensor_storages, table.tensor_views):
        machine.tensors.append(viewing(machine.storages[storage], *table.views[view].encode()[:4]))
    _run(survey, machine)
    survey.checks.append(
        functools.partial(checks.record_data, reader.index, crcs, file, start, data_start)
    )
