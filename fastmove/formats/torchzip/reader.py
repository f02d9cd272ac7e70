"""A zip's records as the storages of a checkpoint."""

from __future__ import annotations

import mmap
import sys
from typing import Any

import torch

from ...errors import CorruptDataError, damaged
from ...tensors.placement import META, Placement
from ...tensors.table import Contents, Table
from ...transfer.engine import CPU, Progress
from ...transfer.media import FileSource
from ..limits import check_opcodes
from .members import Records

_NEWEST_VERSION = 10  # of torch's own container


def is_torchscript(records: Records) -> bool:
    return "constants.pkl" in records.numbers


def read_graph(records: Records, checksum: bool) -> bytes:
    """`data.pkl`, after the checks that torch makes of the other small records."""
    version = _small(records, ".data/version", checksum) or _small(records, "version", checksum)
    if "data.pkl" not in records.numbers or version is None:
        raise CorruptDataError(
            f"{records.name} is a zip but not a torch checkpoint: it lacks data.pkl or version."
        )
    alignment = _small(records, ".storage_alignment", checksum)
    if not (version.strip().isdigit() and int(version) > 0) or not (alignment or b"0").isdigit():
        raise damaged(records.name, "its version or its alignment is not a number")
    if int(version) > _NEWEST_VERSION:
        raise CorruptDataError(f"{records.name} has zip version {int(version)}. Upgrade fastmove.")
    if _small(records, "byteorder", checksum) not in (None, b"little", b"big"):
        raise damaged(records.name, "its byte order is neither little nor big")
    for name in (".data/serialization_id", ".format_version"):
        if not (_small(records, name, checksum) or b"").isascii():
            raise damaged(records.name, f"record {name} is not text")
    return read_pickle(records, "data.pkl", checksum)


def read_pickle(records: Records, name: str, checksum: bool) -> bytes:
    graph = records.read(records.numbers[name], checksum)
    check_opcodes(graph, records.source.measure(), records.name)
    return graph


def needs_byte_swap(records: Records) -> bool:
    order = _small(records, "byteorder", False)
    if order is None:
        default = torch.serialization.get_default_load_endianness()
        order = (default.name.lower() if default else "little").encode()
    return order not in (sys.byteorder.encode(), b"native")


def _small(records: Records, name: str, checksum: bool) -> bytes | None:
    number = records.numbers.get(name)
    if number is not None and not 0 < records.sizes[number] <= 64:
        raise damaged(records.name, f"record {name} has {records.sizes[number]:,} bytes")
    return None if number is None else records.read(number, checksum)


def numbers_of(records: Records, keys: list[str], sizes: list[int]) -> list[int]:
    """The record behind each key, which must have the size that the pickle gives it."""
    numbers = []
    for key, size in zip(keys, sizes):
        number = records.numbers.get("data/" + key)
        if number is None:
            raise damaged(records.name, f"record data/{key} is missing")
        if records.sizes[number] != size:
            cause = f"record data/{key} needs {size:,} bytes and has {records.sizes[number]:,}"
            raise damaged(records.name, cause)
        numbers.append(number)
    if len(set(numbers)) != len(numbers):  # keys that are not UTF-8 may decode alike
        raise damaged(records.name, "two of its storages name the same record")
    return numbers


class ZipStore:
    def __init__(self, records: Records, mapped: bool, checksum: bool, progress: Progress) -> None:
        self._records = records
        self._checksum = checksum and not mapped
        self._progress = progress
        self._mapping: Any = None
        source = records.source
        if mapped and isinstance(source, FileSource):
            shared = torch.serialization.get_default_mmap_options() == mmap.MAP_SHARED
            # By descriptor: the path may have been replaced since the directory was read.
            path = f"/proc/self/fd/{source.descriptor}"
            self._mapping = torch.UntypedStorage.from_file(path, shared, source.measure())

    def __call__(self, keys: list[str], table: Table, placement: Placement) -> Contents:
        records = self._records
        numbers = numbers_of(records, keys, table.sizes)
        devices = {name: placement.route(name).device for name in dict.fromkeys(table.locations)}
        borrowed = {}
        if self._mapping is not None:
            for index, (number, location) in enumerate(zip(numbers, table.locations)):
                start, size = records.offsets[number], records.sizes[number]
                # Other zip writers compress, and do not align.
                if (
                    size
                    and devices[location] == CPU
                    and records.is_stored(number)
                    and not start % 16
                ):
                    borrowed[index] = self._mapping[start : start + size]
        contents = Contents(
            table,
            placement,
            lambda pieces: records.fill(numbers, pieces, self._checksum, self._progress),
            borrowed,
        )
        if META in devices.values():
            for index, number in enumerate(numbers):
                if (storage := contents.storage(index)).device == META:
                    storage._checkpoint_offset = records.offsets[number]  # as torch does
        return contents
