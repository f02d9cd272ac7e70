"""The header that each checkpoint carries, and reading it without going through the rest."""

from __future__ import annotations

import contextlib
import io
import pickle
import pickletools
import struct
from typing import Any, NamedTuple

from ..errors import damaged
from ..files.places import Place
from ..files.reading import opened
from ..formats.torchzip.layout import LOCAL_MAGIC
from ..loading import load
from ..reading.optimizer_state import RUN_KEY
from ..transfer.checksum import crc32
from ..unpickling.opcodes.decoding import decode
from ..unpickling.opcodes.symbols import Machine

_VERSION = 3
_HEAD_BYTES = 4096
_ZIP_END, _ZIP_END_BYTES = b"PK\5\6", 22


class RunHeader(NamedTuple):
    step: int
    serial: int  # counts the folder's saves, because steps can go back and clocks can too
    loss: float | None = None
    is_finished: bool = True
    metadata_crc: int | None = None
    is_finite: bool = True  # whether all parameters are; taken to be so before version 3

    def stored(self) -> dict[str, Any]:
        fields = {"version": _VERSION, **self._asdict()}
        return {**fields, "crc": _crc_of(fields)}

    def replacing(self, captured: RunHeader, graph: bytes) -> bytes:
        """A pickle that starts with the captured header, with this one's `is_finite` instead.

        The background thread finds that out only after the pickle has been made. Protocol 2 has no
        frames, so a value's opcode can be exchanged for one of another length.
        """
        old, new = captured.stored(), self.stored()
        for key in ("is_finite", "crc") if old != new else ():
            before, found, rest = graph.partition(_opcode(key))
            graph = before + found + rest.replace(_opcode(old[key]), _opcode(new[key]), 1)
        return graph


def _opcode(value: str | int) -> bytes:
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _crc_of(fields: dict[str, Any]) -> int:
    return crc32(repr(list(fields.values())).encode())


def read_header(file: Place) -> RunHeader | None:
    """Returns None for a header of a later version. Somebody else's file may raise anything."""
    stored = _first_dict(file) or load(
        file.path, select=(RUN_KEY, "header"), storage_options=file.options
    )
    if stored["version"] > _VERSION:
        return None
    stored = {"is_finite": True, **stored}
    return RunHeader(*(stored[name] for name in RunHeader._fields))


def _first_dict(file: Place) -> dict[str, Any] | None:
    """From version 2 on, the header is the first dict that the file's pickle completes, and has a
    checksum of its own. None if it is not found there, or if the zip has lost its end."""
    with opened(file.path, file.options) as source:
        head = source.read_at(0, _HEAD_BYTES)
        end = source.read_at(max(source.measure() - _ZIP_END_BYTES, 0), len(_ZIP_END))
        # Damaged first bytes could otherwise make our file pass for somebody else's.
        if end == _ZIP_END and not head.startswith(LOCAL_MAGIC):
            raise damaged(source.name, "it ends as a zip does, but its first bytes are wrong")
    with contextlib.suppress(Exception):
        graph = head[30 + sum(struct.unpack_from("<HH", head, 26)) :]  # past the member's header
        opcodes = decode(io.BytesIO(graph), len(graph))
        length = next(after for opcode, _, after in opcodes if opcode.name == "SETITEMS")
        pairs = Machine(io.BytesIO(graph[:length] + pickle.STOP), length + 1).run().pairs
        fields = dict(zip(pairs[::2], pairs[1::2]))
        if end == _ZIP_END and fields.pop("crc") == _crc_of(fields):
            keys = zip(fields, ("version", *RunHeader._fields))  # which that CRC does not cover
            return fields if all(found == known for found, known in keys) else None
    return None
