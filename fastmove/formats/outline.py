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
from array import array
from collections.abc import Sequence
from typing import Any

Value = int  # the position of the opcode that makes it
_Run = tuple[int, int]  # from one position to another

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda self: "<an object>"})()

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_GETS = frozenset(("BINGET", "LONG_BINGET", "GET"))
_GET_CODES = pickle.BINGET + pickle.LONG_BINGET + pickle.GET
_NOTED = _GETS | {"BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE", "PROTO", "FRAME"}
_ADDS = frozenset(("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS"))
_CHANGES = _ADDS | {"BUILD", "READONLY_BUFFER", "POP", "POP_MARK"}
_CALLS = frozenset(("REDUCE", "NEWOBJ", "NEWOBJ_EX", "INST", "OBJ"))
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_NO_LITERALS = ("GLOBAL", "INST", "STACK_GLOBAL", "PERSID", "EXT1", "EXT2", "EXT4")


def _shape(opcode: pickletools.OpcodeInfo) -> tuple[str, int, int]:
    """Its name, the bytes of its argument, and how many values it takes (-1: up to the mark)."""
    count = len(opcode.stack_before) - (opcode.name in _CHANGES and opcode.name != "POP")
    is_marked = pickletools.markobject in opcode.stack_before
    return opcode.name, opcode.arg.n if opcode.arg else 0, -1 if is_marked else count


_SHAPES = {code: _shape(opcode) for code, opcode in _OPCODES.items()}


class Outline:
    """The values in a pickle. What is known of them is kept in columns: an object for each would
    keep the garbage collector busy for longer than the parsing takes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.calls: list[Value] = []
        self.parts: dict[Value, tuple[Value, ...]] = {}  # that it was made from
        self.items: dict[Value, list[Value]] = {}  # that were added to it
        self.pairs: dict[Value, list[Value]] = {}  # keys and values in turn
        self._starts: dict[Value, int] = {}  # of its run, if that starts before its own opcode
        self._ends: dict[Value, int] = {}
        self._changers: dict[Value, list[_Run]] = {}  # later runs that fetch it and change it
        self._literals: dict[Value, Any] = {}
        # The opcodes that a cut rewrites: where each starts and ends, and its value or else -1.
        self._note_starts, self._note_ends, self._note_values = (array("q") for _ in range(3))
        self.root = self._parse()

    @staticmethod
    def of(data: bytes) -> Outline | None:
        """None if it is not laid out as picklers do it. An unpickler can then say what is wrong."""
        with contextlib.suppress(LookupError, ValueError):
            return Outline(data)
        return None

    def _parse(self) -> Value:
        data, ends, end = self._data, self._ends, 0
        stack: list[Value] = []
        starts: list[int] = []  # of the run behind each entry of the stack
        marks: list[tuple[int, list[Value], list[int]]] = []
        memo: dict[int, Value] = {}
        while True:
            at = start = end
            name, width, count = _SHAPES[data[at]]
            end = at + 1 + width if width >= 0 else self._end_of(name, at + 1, width)
            if name in _NOTED:
                value = -1
                if name in _GETS:
                    stack.append(value := memo[self._index(at, end)])
                    starts.append(at)
                elif name not in ("PROTO", "FRAME"):
                    value = stack[-1]
                    memo[len(memo) if name == "MEMOIZE" else self._index(at, end)] = value
                    if starts[-1] <= value:  # else it was fetched
                        ends[value] = end
                self._note_starts.append(at)
                self._note_ends.append(end)
                self._note_values.append(value)
                continue
            if name == "MARK":
                marks.append((at, stack, starts))
                stack, starts = [], []
                continue
            if name == "STOP":
                return stack[-1]
            if name == "DUP":
                raise ValueError
            parts: list[Value] = []
            if count < 0 or (name == "POP" and not stack):
                parts, (start, stack, starts) = stack, marks.pop()
            elif count:
                start, parts = starts[-count], stack[-count:]
                del stack[-count:], starts[-count:]
            if name not in _CHANGES:
                stack.append(at)
                starts.append(start)
                ends[at] = end
                if start < at:
                    self._starts[at], self.parts[at] = start, tuple(parts)
                if name in _CALLS:
                    self.calls.append(at)
            elif stack or not name.startswith("POP"):  # what is dropped was a state's setter
                self._change(stack[-1], (starts[-1], end), name, parts)

    def _change(self, value: Value, run: _Run, name: str, parts: list[Value]) -> None:
        if run[0] <= value:
            self._ends[value] = run[1]
        elif not name.startswith("POP"):
            self._changers.setdefault(value, []).append(run)
        if name in _ADDS:
            (self.pairs if name.startswith("SET") else self.items).setdefault(value, []).extend(
                parts
            )

    def _end_of(self, name: str, at: int, width: int) -> int:
        if width == pickletools.UP_TO_NEWLINE:
            end = self._data.index(b"\n", at) + 1
            return self._data.index(b"\n", end) + 1 if name in ("GLOBAL", "INST") else end
        end = at + _COUNT_BYTES[width]
        return end + int.from_bytes(self._data[at:end], "little")

    def _index(self, at: int, end: int) -> int:
        if self._data[at] not in b"pg":
            return int.from_bytes(self._data[at + 1 : end], "little")
        if not 0 <= (index := int(self._data[at + 1 : end])) < 1 << 32:  # larger ones can collide
            raise ValueError
        return index

    def kind(self, value: Value) -> str:
        """The name of the opcode that made it."""
        return _SHAPES[self._data[value]][0]

    def _argument(self, value: Value) -> Any:
        with contextlib.suppress(ValueError):
            return next(pickletools.genops(self._data[value : self._ends[value]]))[1]
        return UNKNOWN

    def literal(self, value: Value, tuples: bool = True) -> Any:
        """A number, a text, a constant or a flat tuple of these. Anything else is UNKNOWN."""
        kind = self.kind(value)
        if kind in _NO_LITERALS or ("TUPLE" in kind and not tuples):
            return UNKNOWN
        if value not in self._literals:
            found = _CONSTANTS.get(kind, UNKNOWN)
            if "TUPLE" in kind:
                items = tuple(self.literal(part, False) for part in self.parts.get(value, ()))
                found = UNKNOWN if UNKNOWN in items else items
            elif _OPCODES[self._data[value]].arg:
                found = self._argument(value)
                if kind.endswith("BINSTRING"):  # Python 2's, which a load takes for UTF-8
                    found = found.encode("latin-1").decode(errors="replace")
            self._literals[value] = found
        return self._literals[value]

    def callee(self, call: Value) -> tuple[str, ...]:
        """The module and the name of the function that made a value, if it is a global."""
        if self.kind(call) != "REDUCE" or "GLOBAL" not in self.kind(
            function := self.parts[call][0]
        ):
            return ()
        if function not in self._literals:
            texts = [str(self.literal(part, False)) for part in self.parts.get(function, ())]
            self._literals[function] = tuple(texts or str(self._argument(function)).split(" ", 1))
        return self._literals[function]

    def cut(self, values: Sequence[Value]) -> bytes:
        """A pickle that builds these values and what they need, and nothing else. Of a single
        value, it gives that one. Raises KeyError if that would need it to be in the memo."""
        runs, fetched = self._needs(values)
        wanted = [
            value for value in values[:1] if len(values) == 1 and runs[-1] != self._run(value)
        ]
        fetched.update(wanted)
        data, numbers = self._data, dict[Value, bytes]()
        parts = [data[:2]] if data.startswith(pickle.PROTO) else []
        for position, end in runs:
            for index in self._notes_in((position, end)):
                at, value = self._note_starts[index], self._note_values[index]
                parts.append(data[position:at])
                position = self._note_ends[index]
                if data[at] in _GET_CODES:
                    parts.append(pickle.LONG_BINGET + numbers[value])
                elif value in fetched and value not in numbers:
                    numbers[value] = len(numbers).to_bytes(4, "little")
                    parts.append(pickle.LONG_BINPUT + numbers[value])
            parts.append(data[position:end])
        parts += (pickle.LONG_BINGET + numbers[value] for value in wanted)
        return b"".join([*parts, pickle.STOP])

    def _run(self, value: Value) -> _Run:
        return self._starts.get(value, value), self._ends[value]

    def _notes_in(self, run: _Run) -> range:
        return range(*(bisect.bisect_left(self._note_starts, at) for at in run))

    def _needs(self, values: Sequence[Value]) -> tuple[list[_Run], set[Value]]:
        """The outermost runs that the values need, in order, and what those fetch."""
        runs, fetched, changers = set(map(self._run, values)), set[Value](), dict(self._changers)
        pending = list(runs)
        done: dict[int, int] = {}  # from a note that was visited to one that may not have been
        while pending:
            notes = self._notes_in(pending.pop())
            index, passed = notes.start, []
            while index < notes.stop:
                passed.append(index)
                if index not in done:
                    value = self._note_values[index]
                    more = changers.pop(value, [])
                    if self._data[self._note_starts[index]] in _GET_CODES and value not in fetched:
                        fetched.add(value)
                        more = [*more, self._run(value)]
                    pending += more
                    runs.update(more)
                index = done.get(index, index + 1)
            done.update(dict.fromkeys(passed, index))
        outermost: list[_Run] = []
        for run in sorted(runs, key=lambda run: (run[0], -run[1])):
            if not outermost or run[0] >= outermost[-1][1]:
                outermost.append(run)
        return outermost, fetched
