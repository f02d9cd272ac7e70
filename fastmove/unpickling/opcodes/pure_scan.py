"""csrc/scan.cpp in Python, except that it calls no pickle simple.

Only a simple pickle skips torch's restricted unpickler, so with this scan none does.
"""

from __future__ import annotations

import contextlib
import io
from typing import Any, NamedTuple

from .decoding import LINES, OPCODES, PUT, Opcode, StackMachine

_MAX_DIMENSIONS = 64
_MAX_NAME_BYTES = 256

_INTEGERS = frozenset(("BININT", "BININT1", "BININT2"))
_TUPLES = frozenset(("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"))
_TEXTS = frozenset(("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"))
_BOOLEANS = {"NEWTRUE": True, "NEWFALSE": False}


class _UndecodedName(NamedTuple):
    name: bytes


class _NumberedStorage(NamedTuple):
    number: int
    kind: str


def scan(graph: bytes) -> tuple[Any, ...]:
    scanner, end = _Scanner(graph), 0
    with contextlib.suppress(EOFError, ValueError):  # what was found so far still holds
        scanner.run()
        end = scanner.file.tell()
    storages = [[row[column] for row in scanner.storages.values()] for column in range(1, 5)]
    views = [(*view[:2], list(view[2]), list(view[3]), *view[4:]) for view in scanner.view_numbers]
    names = list(map(_decoded, scanner.globals))
    return end, False, False, names, *storages, views, scanner.tensor_storages, scanner.tensor_views


class _Scanner(StackMachine):
    """Collects globals, storages and views. On its stack, text is bytes, and None stands for any
    value that does not matter."""

    # The opcodes of the binary protocols, and INT, with which Python 2 wrote a large int in them.
    opcodes = {  # noqa: RUF012
        code: opcode
        for code, opcode in OPCODES.items()
        if opcode.name in ("GLOBAL", "INT")
        or (opcode.layout != LINES and opcode.name not in ("DUP", "LIST", "DICT"))
    }

    def __init__(self, graph: bytes) -> None:
        super().__init__(io.BytesIO(graph), len(graph))
        self._graph, self._memo_size = graph, 0
        self.globals: dict[bytes, None] = {}
        self.storages: dict[bytes, tuple[int, str, str, str, int]] = {}
        self.view_numbers: dict[tuple[Any, ...], int] = {}
        self.tensor_storages: list[int] = []
        self.tensor_views: list[int] = []

    def make(
        self, opcode: Opcode, argument: Any, operands: Any, start: int, at: int, end: int
    ) -> Any:
        name = opcode.name
        if name in _INTEGERS or name in _TEXTS:  # a long text is a slice, and so is no name
            return argument
        if name in _TUPLES:
            if len(operands) >= 6 and type(operands[0]) is _NumberedStorage:
                self._add_tensor(*operands[:7])
            return tuple(operands)
        if name == "BINPERSID":
            return self._add_storage(operands[0])
        if name == "GLOBAL":
            self.globals[lines := self._graph[at + 1 : end - 1]] = None
            return _UndecodedName(lines)
        if name == "STACK_GLOBAL" and type(operands[1]) is bytes:
            return _UndecodedName(operands[1])
        if name == "LONG1" and len(argument) <= 8:
            return int.from_bytes(argument, "little", signed=True)
        return _BOOLEANS.get(name)

    def note(self, opcode: Opcode, number: Any, value: Any, start: int, at: int, end: int) -> None:
        if opcode.role == PUT and number >= self._memo_size:
            if number > self._memo_size + 1:  # picklers count up from 0 or 1
                raise ValueError("a memo index is out of range")
            self._memo_size = number + 1

    def _add_storage(self, identifier: Any) -> _NumberedStorage | None:
        if type(identifier) is not tuple or len(identifier) < 5 or identifier[0] != b"storage":
            return None
        kind, key, location, count = identifier[1:5]
        texts = kind.name if type(kind) is _UndecodedName else None, key, location
        # Passing over a storage would leave its size unchecked.
        if not (_is_size(count) and all(map(_is_name, texts))):
            raise ValueError("a storage is described wrongly")
        row = len(self.storages), _decoded(kind.name), _decoded(key), _decoded(location), count
        return _NumberedStorage(*self.storages.setdefault(key, row)[:2])

    def _add_tensor(
        self, storage: _NumberedStorage, offset: Any, size: Any, stride: Any, *rest: Any
    ) -> None:
        if not (_is_size(offset) and _are_sizes(size) and _are_sizes(stride)):
            return
        if len(size) == len(stride):
            dtype = rest[2].name if len(rest) > 2 and type(rest[2]) is _UndecodedName else b""
            view = storage.kind, _decoded(dtype[:_MAX_NAME_BYTES]), size, stride, offset
            number = self.view_numbers.setdefault((*view, rest[0] is True), len(self.view_numbers))
            self.tensor_storages.append(storage.number)
            self.tensor_views.append(number)


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")


def _is_name(value: Any) -> bool:
    return type(value) is bytes and len(value) <= _MAX_NAME_BYTES


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _are_sizes(value: Any) -> bool:
    return type(value) is tuple and len(value) <= _MAX_DIMENSIONS and all(map(_is_size, value))
