"""Following a pickle's opcodes without running it: nothing that it names is imported or called.

`decode` splits a pickle into opcodes, and `StackMachine` keeps the stack and the memo as an
unpickler would. Subclasses decide what stands for a value. Time and memory are linear in the
number of opcodes, because long arguments stay in the file.
"""

from __future__ import annotations

import contextlib
import io
import pickletools
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from ...errors import CorruptDataError

# Python hashes a tuple by a recursion that it does not check, so a deep one crashes the process.
# csrc/scan.cpp has the same number, and counts as `StackMachine` does.
MAX_DEPTH = 10_000
_TOO_DEEP = (
    f"its values are nested more than {MAX_DEPTH:,} deep, which can crash Python. If you trust it, "
    "open it with torch.load or pickle.load, and save it less deeply nested."
)
STEP_BYTES = 1 << 20
_SHORT_BYTES = 1024

# What follows an opcode: nothing, a number, a length and that many bytes, or lines of text.
NOTHING, NUMBER, COUNTED, LINES = range(4)
# What an opcode does. MAKE pushes a new value, and CHANGE acts on the one below its operands.
MAKE, CHANGE, DROP, PUT, GET, MARK, HEADER, STOP = range(8)
UP_TO_MARK = -1

_ROLES = {
    **dict.fromkeys(("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS"), CHANGE),
    **dict.fromkeys(("BUILD", "READONLY_BUFFER"), CHANGE),
    **dict.fromkeys(("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"), PUT),
    **dict.fromkeys(("BINGET", "LONG_BINGET", "GET", "DUP"), GET),
    **dict.fromkeys(("POP", "POP_MARK"), DROP),
    **dict.fromkeys(("PROTO", "FRAME"), HEADER),
    "MARK": MARK,
    "STOP": STOP,
}
_UNSIGNED = {"1": "<B", "2": "<H", "4": "<I", "8": "<Q"}


@dataclass(frozen=True, slots=True)
class Opcode:
    name: str
    role: int
    operands: int  # how many values it takes from the stack, or UP_TO_MARK
    argument: str  # as pickletools names it, such as "uint2" or "unicodestring4"
    layout: int
    width: int  # the bytes of a NUMBER, or of the length of a COUNTED argument
    unpack: Callable[[bytes], tuple[Any, ...]]  # of those bytes


def _opcode(info: pickletools.OpcodeInfo) -> Opcode:
    role, argument = _ROLES.get(info.name, MAKE), info.arg.name if info.arg else ""
    is_marked = pickletools.markobject in info.stack_before
    operands = UP_TO_MARK if is_marked else len(info.stack_before) - (role == CHANGE)
    if info.arg is None or info.arg.n == pickletools.UP_TO_NEWLINE:
        layout, number = LINES if info.arg else NOTHING, ""
    else:
        layout = NUMBER if info.arg.n > 0 else COUNTED
        number = {"int4": "<i", "float8": ">d"}.get(argument, _UNSIGNED[argument[-1]])
    form = struct.Struct(number)
    return Opcode(info.name, role, operands, argument, layout, form.size, form.unpack)


OPCODES = {info.code.encode("latin-1"): _opcode(info) for info in pickletools.opcodes}


def decode(
    file: IO[bytes], end: int, opcodes: dict[bytes, Opcode] = OPCODES
) -> Iterator[tuple[Opcode, Any, int]]:
    """Each opcode of one pickle, its argument, and the position after both. Nothing is read past
    STOP. Raises EOFError if the pickle is cut, and ValueError at a byte that is not in `opcodes`.

    An argument is None, a number, bytes, or the slice of the file where long bytes lie. That of
    GLOBAL and INST is a pair of lines."""
    read, position = file.read, file.tell()
    while opcode := opcodes.get(code := read(1)):
        layout = opcode.layout
        argument: Any = None
        if layout == NOTHING:
            position += 1
            if opcode.role == STOP:
                yield opcode, None, position
                return
        elif layout == LINES:
            argument, position = _line(file, position + 1)
            if opcode.argument.endswith("pair"):
                second, position = _line(file, position)
                argument = argument, second
        else:
            try:
                (argument,) = opcode.unpack(read(opcode.width))
            except struct.error:
                raise EOFError from None
            position += 1 + opcode.width
            if layout == COUNTED:
                size = argument
                position += size
                if size <= _SHORT_BYTES:
                    if len(argument := read(size)) < size:
                        raise EOFError
                elif position > end:
                    raise EOFError
                else:
                    argument = slice(position - size, position)
                    file.seek(position)
        yield opcode, argument, position
    raise ValueError(f"{code!r} is not an opcode") if code else EOFError


def _line(file: IO[bytes], start: int) -> tuple[bytes | slice, int]:
    """A line without its newline, and the position after that."""
    end = start
    while line := file.readline(STEP_BYTES):
        end += len(line)
        if line.endswith(b"\n"):
            return line[:-1] if end - 1 - start <= _SHORT_BYTES else slice(start, end - 1), end
    raise EOFError


def read_one_pickle(file: IO[bytes]) -> bytes:
    """The next pickle of a file that can seek, and not a byte more. If it is cut or malformed, all
    that is left: an unpickler can then say what is wrong."""
    start, size = file.tell(), -1
    with contextlib.suppress(EOFError, ValueError, OSError):  # a wrong length can make a seek fail
        size = max(end for _, _, end in decode(file, sys.maxsize)) - start
    file.seek(start)
    return file.read(size)


class TooDeepError(CorruptDataError):
    """A pickle is nested too deeply. The message names no file, since a StackMachine knows none."""


def check_depth(graph: bytes) -> None:
    """Raises TooDeepError. If the pickle is malformed, an unpickler can say what is wrong."""
    with contextlib.suppress(EOFError, ValueError):
        StackMachine(io.BytesIO(graph), len(graph)).run()


class StackMachine:
    """Runs pickles from a file's position on, with stand-ins for their values.

    Each entry of the stack is made by one *run* of opcodes, and these runs nest. The methods that
    a subclass fills in are told where the opcode starts (`at`) and ends (`end`), and where its run
    starts (`start`), which is that of its first operand, or its mark.

    A value is one level deeper than the deepest that goes into it. One from the memo is as deep as
    when it was put there, which for a list, a dict or an object is before it was filled. So a long
    chain of links to earlier objects, which a pickler writes without recursion, is no nesting.
    """

    opcodes = OPCODES  # any other is malformed

    def __init__(self, file: IO[bytes], end: int) -> None:
        self.file = file
        self.end = end

    def make(
        self, opcode: Opcode, argument: Any, operands: Any, start: int, at: int, end: int
    ) -> Any:
        """Returns what stands for a new value."""

    def change(self, opcode: Opcode, target: Any, operands: Any, start: int, end: int) -> None:
        """Hears of items or a state for `target`. `start` is that of the target's own run."""

    def drop(self, opcode: Opcode, operands: Any, below: Any, start: int, end: int) -> None:
        """Hears of dropped values. `below` is the value now on top, if there is one, whose run
        starts at `start`."""

    def note(self, opcode: Opcode, number: Any, value: Any, start: int, at: int, end: int) -> None:
        """Hears of a value that goes to or comes from the memo, and of PROTO and FRAME."""

    def run(self) -> Any:
        """Reads one pickle. Raises EOFError if it is cut, ValueError if it is malformed, and
        TooDeepError."""
        try:
            return self._run()
        except (LookupError, TypeError, AttributeError):
            raise ValueError("an opcode or a call does not get what it needs") from None

    def _run(self) -> Any:
        """Keeps the stack as an unpickler does, and calls the method for each opcode's role."""
        stack: list[Any] = []  # above the last mark
        starts: list[int] = []  # of the run behind each entry of the stack
        depths: list[int] = []  # of each entry of the stack
        marks: list[tuple[int, list[Any], list[int], list[int]]] = []  # with the lists below each
        memo: dict[int, Any] = {}
        memo_depths: dict[int, int] = {}
        make, note, at = self.make, self.note, self.file.tell()
        for opcode, argument, end in decode(self.file, self.end, self.opcodes):
            role = opcode.role
            if role <= DROP:  # it has operands
                operands: Any
                if not (count := opcode.operands):
                    operands, start, depth = (), at, 0
                elif count == UP_TO_MARK or (role == DROP and not stack):  # POP can take a mark
                    depth = max(depths) + 1 if depths else 0
                    operands, (start, stack, starts, depths) = stack, marks.pop()
                elif count == 1:  # the most frequent, and quicker without slices
                    operands, start, depth = [stack.pop()], starts.pop(), depths.pop() + 1
                else:
                    operands, start = stack[-count:], starts[-count]
                    depth = max(depths[-count:]) + 1
                    del stack[-count:], starts[-count:], depths[-count:]
                if depth > MAX_DEPTH and role != DROP:
                    raise TooDeepError(_TOO_DEEP)
                if role == MAKE:
                    stack.append(make(opcode, argument, operands, start, at, end))
                    starts.append(start)
                    depths.append(depth)
                elif role == CHANGE:
                    self.change(opcode, stack[-1], operands, starts[-1], end)
                    depths[-1] = max(depths[-1], depth)
                else:
                    below, start = (stack[-1], starts[-1]) if stack else (None, start)
                    self.drop(opcode, operands, below, start, end)
            elif role == PUT:
                index = argument if type(argument) is int else _memo_index(argument, len(memo))
                value = memo[index] = stack[-1]
                memo_depths[index] = depths[-1]
                note(opcode, index, value, starts[-1], at, end)
            elif role == GET:
                if argument is None:  # DUP
                    value, depth = stack[-1], depths[-1]
                else:
                    index = argument if type(argument) is int else _memo_index(argument, 0)
                    value, depth = memo[index], memo_depths[index]
                stack.append(value)
                depths.append(depth)
                starts.append(at)
                note(opcode, argument, value, at, at, end)
            elif role == MARK:
                marks.append((at, stack, starts, depths))
                stack, starts, depths = [], [], []
            elif role == HEADER:
                note(opcode, argument, None, at, at, end)
            at = end
        return stack[-1]


def _memo_index(digits: bytes | None, following: int) -> int:
    """Protocol 0 writes an index in digits, and MEMOIZE means the `following` one."""
    index = following if digits is None else int(digits)
    if not 0 <= index < 1 << 32:  # larger ones can be made to collide
        raise ValueError("a memo index is out of range")
    return index
