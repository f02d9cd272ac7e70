"""Cutting values out of a pickle without running it.

Each value on an unpickler's stack is made by one run of opcodes, and these runs nest. A run needs
nothing else but the runs of what it fetches from the memo. So a value is cut out by keeping those
runs, in their order and with their own opcodes: a restricted unpickler then judges what it would
have judged in the whole. Time and memory are linear in the number of opcodes.
"""

from __future__ import annotations

import bisect
import contextlib
import pickle
import pickletools
from collections.abc import Iterable, Sequence
from typing import Any

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda self: "<an object>"})()

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# By code: the name, the bytes of the argument, and how many values it takes (-1: up to the mark).
_SHAPES = {
    code: (
        opcode.name,
        opcode.arg.n if opcode.arg else 0,
        -1 if pickletools.markobject in opcode.stack_before else len(opcode.stack_before),
    )
    for code, opcode in _OPCODES.items()
}
_PUTS = frozenset(("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"))
_GETS = frozenset(("BINGET", "LONG_BINGET", "GET"))
_ADDS = frozenset(("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS"))
_CHANGES = _ADDS | {"BUILD", "READONLY_BUFFER", "POP", "POP_MARK"}
_CALLS = frozenset(("REDUCE", "NEWOBJ", "NEWOBJ_EX", "INST", "OBJ"))
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_NO_LITERALS = ("GLOBAL", "INST", "PERSID", "EXT1", "EXT2", "EXT4")


class Value:
    """The run of opcodes from `start` to `end`. The one at `at` makes the value from `parts`."""

    __slots__ = ("at", "changers", "end", "items", "kind", "pairs", "parts", "same", "start")

    def __init__(self, kind: str, start: int, at: int, end: int, parts: Sequence[Value]) -> None:
        self.kind, self.start, self.at, self.end, self.parts = kind, start, at, end, parts
        self.same: Value | None = None  # what it fetches from the memo
        self.items: list[Value] | None = None
        self.pairs: list[Value] | None = None  # keys and values in turn
        self.changers: list[Value] | None = None  # later runs that fetch it and change it

    @property
    def made(self) -> Value:
        return self.same or self


class Outline:
    """The values in a pickle."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.calls: list[Value] = []
        # The opcodes that a cut rewrites, in order: where each starts, and its end, name and value.
        self._starts: list[int] = []
        self._notes: list[tuple[int, str, Value | None]] = []
        self._literals: dict[Value, Any] = {}
        self.root, self.end = self._parse()

    @staticmethod
    def of(data: bytes) -> Outline | None:
        """None if it is not laid out as picklers do it. An unpickler can then say what is wrong."""
        with contextlib.suppress(LookupError, ValueError):
            return Outline(data)
        return None

    def _parse(self) -> tuple[Value, int]:
        data, end = self._data, 0
        stack: list[Value] = []
        marks: list[tuple[int, list[Value]]] = []
        memo: dict[int, Value] = {}
        while True:
            at = start = end
            name, width, count = _SHAPES[data[at]]
            end = at + 1 + width if width >= 0 else self._end_of(name, at + 1, width)
            if name in _PUTS:
                memo[len(memo) if name == "MEMOIZE" else self._index(at, end)] = stack[-1].made
                stack[-1].end = end
                self._note(at, end, "PUT", stack[-1].made)
            elif name in _GETS:
                stack.append(Value(name, at, at, end, ()))
                stack[-1].same = memo[self._index(at, end)]
                self._note(at, end, "GET", stack[-1].same)
            elif name == "MARK":
                marks.append((at, stack))
                stack = []
            elif name in ("PROTO", "FRAME"):
                self._note(at, end, name, None)
            elif name == "STOP":
                return stack[-1], end
            elif name == "DUP":
                raise ValueError
            else:
                parts: Sequence[Value] = ()
                count -= count > 0 and name in _CHANGES and name != "POP"  # what is changed stays
                if count < 0 or (name == "POP" and not stack):
                    parts, (start, stack) = stack, marks.pop()
                elif count:
                    start, parts = stack[-count].start, stack[-count:]
                    del stack[-count:]
                if name not in _CHANGES:
                    stack.append(Value(name, start, at, end, parts))
                    if name in _CALLS:
                        self.calls.append(stack[-1])
                elif stack or not name.startswith("POP"):  # what is dropped was a state's setter
                    _change(stack[-1], name, parts, end)

    def _end_of(self, name: str, at: int, width: int) -> int:
        if width == pickletools.UP_TO_NEWLINE:
            end = self._data.index(b"\n", at) + 1
            return self._data.index(b"\n", end) + 1 if name in ("GLOBAL", "INST") else end
        end = at + _COUNT_BYTES[width]
        return end + int.from_bytes(self._data[at:end], "little")

    def _index(self, at: int, end: int) -> int:
        text = self._data[at + 1 : end]
        index = int(text) if self._data[at] in b"pg" else int.from_bytes(text, "little")
        if not 0 <= index < 1 << 32:  # larger ones can be made to collide
            raise ValueError
        return index

    def _note(self, at: int, end: int, name: str, value: Value | None) -> None:
        self._starts.append(at)
        self._notes.append((end, name, value))

    def _argument(self, value: Value) -> Any:
        with contextlib.suppress(ValueError):
            return next(pickletools.genops(self._data[value.at : value.end]))[1]
        return UNKNOWN

    def literal(self, value: Value, tuples: bool = True) -> Any:
        """A number, a text, a constant or a flat tuple of these. Anything else is UNKNOWN."""
        value = value.made
        if "TUPLE" in value.kind and not tuples:
            return UNKNOWN
        if value not in self._literals:
            found = _CONSTANTS.get(value.kind, UNKNOWN)
            if "TUPLE" in value.kind:
                items = tuple(self.literal(part, False) for part in value.parts)
                found = UNKNOWN if UNKNOWN in items else items
            elif _OPCODES[self._data[value.at]].arg and value.kind not in _NO_LITERALS:
                found = self._argument(value)
                if value.kind.endswith("BINSTRING"):  # Python 2's, which a load takes for UTF-8
                    found = found.encode("latin-1").decode(errors="replace")
            self._literals[value] = found
        return self._literals[value]

    def callee(self, call: Value) -> tuple[Any, Any] | None:
        """The module and the name of the function that made a value, if it is a global."""
        function = call.parts[0].made if call.kind == "REDUCE" else call
        if function is call or "GLOBAL" not in function.kind:
            return None
        if function not in self._literals:
            texts = [str(self.literal(part, False)) for part in function.parts]
            self._literals[function] = tuple(texts or str(self._argument(function)).split(" ", 1))
        return self._literals[function]

    def cut(self, values: Iterable[Value]) -> bytes:
        """A pickle that builds these values and what they need, and nothing else. Of a single
        value, it gives that one."""
        values = [value.made for value in values]
        runs, fetched = self._needs(values)
        if values and runs[-1] is not values[0]:
            fetched.add(values[0])
        data, numbers = self._data, dict[Value | None, int]()
        parts = [data[:2]] if data.startswith(pickle.PROTO) else []
        for run in runs:
            position = run.start
            for index in self._notes_in(run):
                parts.append(data[position : self._starts[index]])
                position, name, value = self._notes[index]
                if name == "GET":
                    parts.append(pickle.LONG_BINGET + numbers[value].to_bytes(4, "little"))
                elif value in fetched and value not in numbers:
                    parts.append(pickle.LONG_BINPUT + len(numbers).to_bytes(4, "little"))
                    numbers[value] = len(numbers)
            parts.append(data[position : run.end])
        if len(values) == 1 and runs[-1] is not values[0]:
            parts.append(pickle.LONG_BINGET + numbers[values[0]].to_bytes(4, "little"))
        return b"".join([*parts, pickle.STOP])

    def _notes_in(self, run: Value) -> range:
        return range(*(bisect.bisect_left(self._starts, at) for at in (run.start, run.end)))

    def _needs(self, values: list[Value]) -> tuple[list[Value], set[Value | None]]:
        """The outermost runs that the values need, in order, and what those fetch."""
        pending, runs, fetched = list(values), set(values), set[Value | None]()
        entered: set[Value] = set()
        done: dict[int, int] = {}  # from a note that was visited to one that may not have been
        while pending:
            notes = self._notes_in(pending.pop())
            index, passed = notes.start, []
            while index < notes.stop:
                passed.append(index)
                _, name, value = self._notes[index]
                if value and index not in done:
                    if name == "GET":
                        fetched.add(value)
                    if value not in entered:
                        entered.add(value)
                        more = {*(value.changers or ()), *([value] if name == "GET" else ())} - runs
                        pending += more
                        runs |= more
                index = done.get(index, index + 1)
            done.update(dict.fromkeys(passed, index))
        outermost: list[Value] = []
        for run in sorted(runs, key=lambda run: (run.start, -run.end)):
            if not outermost or run.start >= outermost[-1].end:
                outermost.append(run)
        return outermost, fetched


def _change(top: Value, name: str, parts: Sequence[Value], end: int) -> None:
    top.end, made = end, top.made
    if top is not made and not name.startswith("POP"):
        made.changers = made.changers or []
        made.changers.append(top)
    if name.startswith("SETITEM"):
        made.pairs = made.pairs or []
        made.pairs += parts
    elif name in _ADDS:
        made.items = made.items or []
        made.items += parts
