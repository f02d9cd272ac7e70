"""Cutting values out of a pickle without running it.

Each value on an unpickler's stack is made by one run of opcodes, and these runs nest. A run needs
nothing else but the runs of what it fetches from the memo. So a value is cut out by keeping those
runs, in their order and with their own opcodes: a restricted unpickler then judges what it would
have judged in the whole. Time and memory are linear in the number of opcodes.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import pickle
import pickletools
from collections.abc import Sequence
from typing import Any

from .decoding import OPCODES, Opcode, StackMachine, decode

Value = int  # the position of the opcode that makes it
_Run = tuple[int, int]  # from one position to another

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda self: "<an object>"})()

_OPCODES = {ord(code): opcode for code, opcode in OPCODES.items()}
_GET_CODES = pickle.BINGET + pickle.LONG_BINGET + pickle.GET
_CALLS = frozenset(("REDUCE", "NEWOBJ", "NEWOBJ_EX", "INST", "OBJ"))
_ORDERED_DICT = pickle.GLOBAL + b"collections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_NO_LITERALS = ("GLOBAL", "INST", "STACK_GLOBAL", "PERSID", "EXT1", "EXT2", "EXT4")


class Outline(StackMachine):
    """The values in a pickle. What is known of them is kept in columns: an object for each would
    keep the garbage collector busy for longer than the parsing takes."""

    # DUP would make two values of one run. No pickler writes it.
    opcodes = {code: op for code, op in OPCODES.items() if code != pickle.DUP}  # noqa: RUF012

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), len(data))
        self._data = data
        self.calls: list[Value] = []  # the values that a class or a function makes
        self.parts: dict[Value, tuple[Value, ...]] = {}  # that it was made from
        self.items: dict[Value, list[Value]] = {}  # that were added to it
        self.pairs: dict[Value, list[Value]] = {}  # keys and values in turn
        self._states: dict[Value, list[Value]] = {}
        self._starts: dict[Value, int] = {}  # of its run, if that starts before its own opcode
        self._ends: dict[Value, int] = {}  # of its run, if that is more than its own opcode
        self._changers: dict[Value, list[_Run]] = {}  # later runs that fetch it and change it
        self._literals: dict[Value, Any] = {}
        # The opcodes that a cut rewrites: where each starts and ends, and its value if it has one.
        self._notes: list[int] = []
        self.root: Value = self.run()
        self._note_starts, self._note_ends, self._note_values = (
            self._notes[column::3] for column in range(3)
        )
        del self._notes

    @staticmethod
    def of(data: bytes) -> Outline | None:
        """A pickle's outline, or None if no pickler would write it. An unpickler can say why."""
        with contextlib.suppress(EOFError, ValueError):
            return Outline(data)
        return None

    def make(
        self, opcode: Opcode, argument: Any, operands: Any, start: int, at: int, end: int
    ) -> Value:
        if start < at:
            self._starts[at], self._ends[at], self.parts[at] = start, end, tuple(operands)
            if opcode.name in _CALLS:
                self.calls.append(at)
        return at

    def change(self, opcode: Opcode, target: Value, operands: Any, start: int, end: int) -> None:
        if start <= target:
            self._ends[target] = end
        else:  # it was fetched from the memo
            self._changers.setdefault(target, []).append((start, end))
        if opcode.name.startswith("SET"):
            self.pairs.setdefault(target, []).extend(operands)
        elif opcode.name.startswith(("APPEND", "ADD")):
            self.items.setdefault(target, []).extend(operands)
        elif opcode.name == "BUILD":
            self._states.setdefault(target, []).extend(operands)

    def drop(self, opcode: Opcode, operands: Any, below: Any, start: int, end: int) -> None:
        """Picklers drop the result of calling a state's setter. That call belongs to the object
        below it on the stack, so the object's run is extended over it."""
        if below is not None and start <= below:
            self._ends[below] = end

    def note(self, opcode: Opcode, number: Any, value: Any, start: int, at: int, end: int) -> None:
        if start < at and start <= value:  # it goes into the memo at the end of its own run
            self._ends[value] = end
        self._notes += at, end, value

    def kind(self, value: Value) -> str:
        """The name of the opcode that made a value."""
        return _OPCODES[self._data[value]].name

    def _argument(self, value: Value) -> Any:
        with contextlib.suppress(ValueError):
            return next(pickletools.genops(self._data[value : self._end_of(value)]))[1]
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
            elif _OPCODES[self._data[value]].argument:
                found = self._argument(value)
                if kind.endswith("BINSTRING"):  # Python 2's, which a load takes for UTF-8
                    found = found.encode("latin-1").decode(errors="replace")
            self._literals[value] = found
        return self._literals[value]

    def entries(self, value: Value) -> tuple[list[Any], list[Value]]:
        """The keys of a dict, as literals, and its values."""
        pairs = self._all_pairs(value)
        return list(map(self.literal, pairs[:-1:2])), pairs[1::2]

    def _all_pairs(self, value: Value) -> list[Value]:
        own = self.parts.get(value, ()) if "DICT" in self.kind(value) else ()
        return [*own, *self.pairs.get(value, ())]

    def callee(self, call: Value) -> tuple[str, ...]:
        """The module and the name of the function or class that made a value, if it is a global."""
        if self.kind(call) not in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            return ()
        if "GLOBAL" not in self.kind(function := self.parts[call][0]):
            return ()
        if function not in self._literals:
            texts = [str(self.literal(part, False)) for part in self.parts.get(function, ())]
            self._literals[function] = tuple(texts or str(self._argument(function)).split(" ", 1))
        return self._literals[function]

    def cut(self, values: Sequence[Value]) -> bytes:
        """A pickle that builds these values and what they need, and nothing else. Given a single
        value, it loads as that value. If other runs come after the value's own, it is fetched again
        at the end, and a KeyError means that the pickler never put it in the memo."""
        runs, fetched = self._needs(values)
        wanted = [
            value for value in values[:1] if len(values) == 1 and runs[-1] != self._run_of(value)
        ]
        body, numbers = self._rewritten(runs, fetched.union(wanted))
        return b"".join([body, *(pickle.LONG_BINGET + numbers[v] for v in wanted), pickle.STOP])

    def cut_entries(self, value: Value, places: Sequence[int]) -> bytes:
        """As `cut`, a pickle of a dict with only these of its `entries`. An ordered one keeps its
        attributes, such as a state dict's versions."""
        is_ordered = self.callee(value) == ("collections", "OrderedDict")
        pairs, states = self._all_pairs(value), self._states.get(value, []) if is_ordered else []
        items = [item for place in places for item in pairs[2 * place : 2 * place + 2]]
        runs, fetched = self._needs([*items, *states])
        body, numbers = self._rewritten(runs, fetched.union(items, states))

        def pushing(item: Value) -> bytes:
            is_one_opcode = item not in self._ends and item not in numbers  # as a number is
            if is_one_opcode:
                return self._data[item : self._end_of(item)]
            return pickle.LONG_BINGET + numbers[item]

        parts = [body, _ORDERED_DICT if is_ordered else pickle.EMPTY_DICT]
        parts += pickle.MARK, *map(pushing, items), pickle.SETITEMS
        parts += (pushing(state) + pickle.BUILD for state in states)
        return b"".join([*parts, pickle.STOP])

    def _rewritten(self, runs: list[_Run], fetched: set[Value]) -> tuple[bytes, dict[Value, bytes]]:
        """The runs with a memo of only the fetched values, and the number of each in it."""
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
        return b"".join(parts), numbers

    def _run_of(self, value: Value) -> _Run:
        return self._starts.get(value, value), self._end_of(value)

    def _end_of(self, value: Value) -> int:
        self.file.seek(value)
        return self._ends.get(value) or next(decode(self.file, self.end))[2]

    def _notes_in(self, run: _Run) -> range:
        return range(*(bisect.bisect_left(self._note_starts, at) for at in run))

    def _needs(self, values: Sequence[Value]) -> tuple[list[_Run], set[Value]]:
        """The outermost runs that the values need, in order, and the values that those fetch.

        A run needs the runs of all that it fetches, and those that later change anything it holds.
        Runs nest, so `done` skips the notes that were visited, which keeps the time linear.
        """
        runs, fetched, changers = set(map(self._run_of, values)), set[Value](), dict(self._changers)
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
                        more = [*more, self._run_of(value)]
                    pending += more
                    runs.update(more)
                index = done.get(index, index + 1)
            done.update(dict.fromkeys(passed, index))
        outermost: list[_Run] = []
        for run in sorted(runs, key=lambda run: (run[0], -run[1])):
            if not outermost or run[0] >= outermost[-1][1]:
                outermost.append(run)
        return outermost, fetched
