"""csrc/scan.cpp in Python, except that it calls no pickle simple.

So it vouches for nothing, and a restricted load always runs on torch's unpickler.
"""

from __future__ import annotations

import contextlib
import pickle as op
from typing import Any, NamedTuple

_MAX_DIMENSIONS = 64
_MAX_NAME_BYTES = 256

# Opcodes by the number of bytes that follow: a number, or the length of what comes after those.
_INTEGERS = {op.BININT1: 1, op.BININT2: 2, op.BININT: 4}
_PUTS = {op.BINPUT: 1, op.LONG_BINPUT: 4}
_GETS = {op.BINGET: 1, op.LONG_BINGET: 4}
_TEXTS = {op.BINUNICODE: 4, op.SHORT_BINUNICODE: 1, op.SHORT_BINSTRING: 1, op.BINSTRING: 4}
_BLOBS = {op.SHORT_BINBYTES: 1, op.BINBYTES: 4, op.LONG4: 4}
_BLOBS |= {op.BINUNICODE8: 8, op.BINBYTES8: 8, op.BYTEARRAY8: 8}
# Opcodes by the number of values that they take. None stands for all that lie above the mark.
_TUPLES = {op.EMPTY_TUPLE: 0, op.TUPLE1: 1, op.TUPLE2: 2, op.TUPLE3: 3, op.TUPLE: None}
_STORES = {op.APPEND: 1, op.SETITEM: 2, op.BUILD: 1, op.APPENDS: None, op.SETITEMS: None}
# Those whose result does not matter: the bytes that follow, the values taken, the values given.
_OTHERS: dict[bytes, tuple[int, int | None, int]] = {
    **dict.fromkeys((op.NONE, op.EMPTY_LIST, op.EMPTY_DICT), (0, 0, 1)),
    **dict.fromkeys((op.EMPTY_SET, op.NEXT_BUFFER), (0, 0, 1)),
    op.BINFLOAT: (8, 0, 1),
    op.EXT1: (1, 0, 1),
    op.EXT2: (2, 0, 1),
    op.EXT4: (4, 0, 1),
    op.REDUCE: (0, 2, 1),
    op.NEWOBJ: (0, 2, 1),
    op.NEWOBJ_EX: (0, 3, 1),
    op.FROZENSET: (0, None, 1),
    op.OBJ: (0, None, 1),
    op.POP: (0, 1, 0),
    op.POP_MARK: (0, None, 0),
    op.ADDITEMS: (0, None, 0),
    op.PROTO: (1, 0, 0),
    op.FRAME: (8, 0, 0),
    op.READONLY_BUFFER: (0, 0, 0),
}


class _Global(NamedTuple):
    name: bytes


class _Storage(NamedTuple):
    number: int
    kind: str


class _MalformedError(Exception):
    pass


def scan(pickle: bytes) -> tuple[Any, ...]:
    scanner, end = _Scanner(pickle), 0
    with contextlib.suppress(_MalformedError, IndexError):  # what was found so far still holds
        end = scanner.run()
    storages = [[row[column] for row in scanner.storages.values()] for column in range(1, 5)]
    views = [(*view[:2], list(view[2]), list(view[3]), *view[4:]) for view in scanner.view_numbers]
    names = list(map(_decoded, scanner.globals))
    return end, False, False, names, *storages, views, scanner.tensor_storages, scanner.tensor_views


class _Scanner:
    """On its stack, text is bytes, and None is any value that does not matter."""

    def __init__(self, pickle: bytes) -> None:
        self._pickle, self._position = pickle, 0
        self._stack: list[Any] = []  # above the last mark
        self._below: list[list[Any]] = []
        self._memo: list[Any] = []
        self._remembered = 0
        self.globals: dict[bytes, None] = {}
        self.storages: dict[bytes, tuple[int, str, str, str, int]] = {}
        self.view_numbers: dict[tuple[Any, ...], int] = {}
        self.tensor_storages: list[int] = []
        self.tensor_views: list[int] = []

    def run(self) -> int:
        while (code := self._read(1)) != op.STOP:
            if code in _PUTS:
                self._remember(self._number(_PUTS[code]))
            elif code in _GETS:
                self._stack.append(self._memo[self._number(_GETS[code])])
            elif code in _INTEGERS:
                self._stack.append(self._number(_INTEGERS[code], code == op.BININT))
            elif code in _TUPLES:
                values = tuple(self._take(_TUPLES[code]))
                if len(values) >= 6 and type(values[0]) is _Storage:
                    self._describe(*values[:7])
                self._stack.append(values)
            elif code in _TEXTS:  # enough of it to see that it is too long for a name
                start = self._skip(self._number(_TEXTS[code]))
                end = min(self._position, start + _MAX_NAME_BYTES + 1)
                self._stack.append(self._pickle[start:end])
            elif code in _OTHERS:
                size, taken, given = _OTHERS[code]
                self._skip(size)
                self._take(taken)
                self._stack += [None] * given
            else:
                self._step(code)
        return self._position

    def _step(self, code: bytes) -> None:
        value: Any = None
        if code == op.MARK:
            self._below.append(self._stack)
            self._stack = []
            return
        if code in _STORES:
            self._take(_STORES[code])
            value = self._stack.pop()
        elif code == op.MEMOIZE:
            self._remember(self._remembered)
            return
        elif code in (op.NEWTRUE, op.NEWFALSE):
            value = code == op.NEWTRUE
        elif code == op.BINPERSID:
            value = self._storage(self._stack.pop())
        elif code == op.LONG1:
            value = self._number(size := self._number(1), signed=True)
            value = value if size <= 8 else None
        elif code == op.GLOBAL:
            value = _Global(self._line() + b"\n" + self._line())
            self.globals[value.name] = None
        elif code == op.STACK_GLOBAL:
            name = self._take(2)[1]
            value = _Global(name) if type(name) is bytes else None
        elif code in _BLOBS:
            self._skip(self._number(_BLOBS[code]))
        elif code == op.INT:
            self._line()
        else:
            raise _MalformedError
        self._stack.append(value)

    def _skip(self, size: int) -> int:
        start = self._position
        self._position += size
        if self._position > len(self._pickle):
            raise _MalformedError
        return start

    def _read(self, size: int) -> bytes:
        return self._pickle[self._skip(size) : self._position]

    def _number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self._read(size), "little", signed=signed)

    def _line(self) -> bytes:
        if (end := self._pickle.find(b"\n", self._position)) < 0:
            raise _MalformedError
        return self._read(end + 1 - self._position)[:-1]

    def _take(self, count: int | None) -> list[Any]:
        if count is None:
            values, self._stack = self._stack, self._below.pop()
            return values
        return [self._stack.pop() for _ in range(count)][::-1]

    def _remember(self, index: int) -> None:
        if index > len(self._memo) + 1:  # picklers count up from 0 or 1
            raise _MalformedError
        self._memo += [None] * (index + 1 - len(self._memo))
        self._memo[index] = self._stack[-1]
        self._remembered += 1

    def _storage(self, identifier: Any) -> _Storage | None:
        if type(identifier) is not tuple or len(identifier) < 5 or identifier[0] != b"storage":
            return None
        kind, key, location, count = identifier[1:5]
        texts = kind.name if type(kind) is _Global else None, key, location
        # Passing over a storage would leave its size unchecked.
        if not (_is_size(count) and all(map(_is_name, texts))):
            raise _MalformedError
        row = len(self.storages), _decoded(kind.name), _decoded(key), _decoded(location), count
        return _Storage(*self.storages.setdefault(key, row)[:2])

    def _describe(self, storage: _Storage, offset: Any, size: Any, stride: Any, *rest: Any) -> None:
        if not (_is_size(offset) and _are_sizes(size) and _are_sizes(stride)):
            return
        if len(size) == len(stride):
            dtype = rest[2].name if len(rest) > 2 and type(rest[2]) is _Global else b""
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
