"""The header that each checkpoint carries, and reading it without going through the rest."""

from __future__ import annotations

import contextlib
import io
import pickle
import pickletools
import struct
from typing import Any, NamedTuple

from .. import _torch
from ..files.places import Place
from ..files.reading import opened
from ..into import RUN_KEY
from ..loading import load
from ..transfer.checksum import crc32

_VERSION = 2
_HEAD_BYTES = 4096
_ZIP_END, _ZIP_END_BYTES = b"PK\5\6", 22


class RunHeader(NamedTuple):
    step: int
    serial: int  # counts the folder's saves, because steps can go back and clocks can too
    loss: float | None = None
    is_finished: bool = True
    metadata_crc: int | None = None

    def stored(self) -> dict[str, Any]:
        fields = {"version": _VERSION, **self._asdict()}
        return {**fields, "crc": _crc_of(fields)}


def _crc_of(fields: dict[str, Any]) -> int:
    return crc32(repr(list(fields.values())).encode())


def read_header(file: Place) -> RunHeader | None:
    """None if it is of a later version. For somebody else's file this may raise anything."""
    stored = _first_dict(file) or load(
        file.path, select=(RUN_KEY, "header"), storage_options=file.options
    )
    if stored["version"] > _VERSION:
        return None
    return RunHeader(*(stored[name] for name in RunHeader._fields))


def _first_dict(file: Place) -> dict[str, Any] | None:
    """From version 2 on, the header is the first dict that the file's pickle completes, and has a
    checksum of its own. None if it is not found there, or if the zip has lost its end."""
    with opened(file.path, file.options) as source:
        head = source.read_at(0, _HEAD_BYTES)
        end = source.read_at(max(source.measure() - _ZIP_END_BYTES, 0), len(_ZIP_END))
    with contextlib.suppress(Exception):
        graph = head[30 + sum(struct.unpack_from("<HH", head, 26)) :]  # past the member's header
        stops = ("SETITEMS", "GLOBAL")  # the latter, so that nothing is ever called
        at = next(at for opcode, _, at in pickletools.genops(graph) if opcode.name in stops)
        assert at is not None
        fields = _torch.RestrictedUnpickler(io.BytesIO(graph[: at + 1] + pickle.STOP)).load()
        if end == _ZIP_END and fields.pop("crc") == _crc_of(fields):
            return fields
    return None
