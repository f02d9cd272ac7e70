"""Reading a pickle as inert symbols: nothing that it names is imported, called or even hashed.

Time and memory are linear in the number of opcodes. Long values stay in the file.
"""

from __future__ import annotations

import codecs
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from .decoding import COUNTED, HEADER, NUMBER, STEP_BYTES, Opcode, StackMachine

_MAX_GLOBALS = 1 << 15

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# For each kind of counted argument: the codec of its bytes, and the value's type.
_KINDS: dict[str, tuple[str | None, type]] = {
    "bytes": (None, bytes),
    "bytearray": (None, bytearray),
    "long": (None, int),
    "unicodestring": ("utf-8", str),
    "string": ("latin-1", str),
}
OUT_OF_BAND = object()


class Global(str):
    """The dotted name of a class or a function."""


class Latin(str):
    """Bytes in the form that they have up to protocol 2: a character for each."""


class Set(list[Any]):
    """The members of a set."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An object or a dict, as all that went into it."""

    arguments: Any = ()
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)  # keys and values in turn
    states: list[Any] = field(default_factory=list)
    maker: str = "builtins.dict"  # the name of its class, or of the function that returns it


def made_by(function: Any, arguments: Any = ()) -> Node:
    return Node(arguments, maker=function if type(function) is Global else "an unnamed class")


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes or text that were left in the file."""

    file: IO[bytes]
    offset: int
    size: int
    codec: str | None = None
    kind: type = bytes  # of the value

    def chunks(self, step_bytes: int = STEP_BYTES) -> Iterator[bytes]:
        """Moves the file's position. Text counts as Latin-1, the form of bytes up to protocol 2."""
        decoder = codecs.getincrementaldecoder(self.codec)() if self.codec else None
        end = self.offset + self.size
        for start in range(self.offset, end, step_bytes):
            self.file.seek(start)
            data = self.file.read(min(step_bytes, end - start))
            yield decoder.decode(data).encode("latin-1") if decoder else data


class Machine(StackMachine):
    """Runs pickles from a file's position on. Subclasses give meaning to calls and ids."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        super().__init__(file, end)
        self.globals: set[str] = set()

    def call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        return made_by(function, arguments)

    def persistent(self, identifier: Any) -> Any:
        return made_by(None, (identifier,))

    def discard(self, value: Any) -> None:
        """Hears of a value that was built and then dropped."""

    def make(
        self, opcode: Opcode, argument: Any, operands: Any, start: int, at: int, end: int
    ) -> Any:
        match name := opcode.name:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(operands)
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                return _CONSTANTS[name]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *keywords = operands
                if type(arguments) is not tuple:
                    raise TypeError
                value = self.call(function, arguments)
                if keywords:
                    value.states += keywords
                return value
            case "GLOBAL":
                return self._global([line.decode() for line in argument])
            case "STACK_GLOBAL":
                return self._global(operands)
            case "INST":
                return made_by(self._global([line.decode() for line in argument]), tuple(operands))
            case "OBJ" | "EXT1" | "EXT2" | "EXT4":
                return made_by(None, tuple(operands))
            case "BINPERSID":
                return self.persistent(operands[0])
            case "PERSID":
                return self.persistent(self._line(opcode.argument, argument))
            case "EMPTY_LIST" | "LIST":
                return list(operands)
            case "EMPTY_DICT" | "DICT":
                return Node(pairs=list(operands))
            case "EMPTY_SET":
                return Set()
            case "FROZENSET":
                return Node(items=operands, maker="builtins.frozenset")
            case "NEXT_BUFFER":
                return OUT_OF_BAND
        if opcode.layout == COUNTED:
            return self._counted(opcode.argument, argument, end)
        return argument if opcode.layout == NUMBER else self._line(opcode.argument, argument)

    def change(self, opcode: Opcode, target: Any, operands: Any, start: int, end: int) -> None:
        match opcode.name:
            case "APPEND" | "APPENDS" | "ADDITEMS":
                (target if isinstance(target, list) else target.items).extend(operands)
            case "SETITEM" | "SETITEMS":
                if len(operands) % 2:
                    raise TypeError
                target.pairs.extend(operands)
            case "BUILD":
                target.states.extend(operands)

    def drop(self, opcode: Opcode, operands: Any, below: Any, start: int, end: int) -> None:
        """A state setter is called with the object and its state, and its result is dropped."""
        if opcode.name == "POP" and operands:
            self.discard(operands[0])
            arguments: Any = getattr(operands[0], "arguments", ())
            if len(arguments) == 2 and isinstance(arguments[0], Node):
                arguments[0].states.append(arguments[1])

    def note(self, opcode: Opcode, number: Any, value: Any, start: int, at: int, end: int) -> None:
        if opcode.role == HEADER:
            if opcode.name == "PROTO" and number > pickle.HIGHEST_PROTOCOL:
                raise ValueError(f"it has protocol {number}")
            if opcode.name == "FRAME" and end + number > self.end:
                raise EOFError

    def _global(self, parts: list[Any]) -> Global:
        if any(type(part) is not str for part in parts):  # or names could double each time
            raise TypeError
        self.globals.add(found := Global(".".join(parts)))
        if len(self.globals) > _MAX_GLOBALS:
            raise ValueError(f"it names over {_MAX_GLOBALS:,} classes and functions")
        return found

    def _counted(self, kind: str, data: bytes | slice, end: int) -> str | int | Blob:
        codec, cls = _KINDS[kind[:-1]]
        if isinstance(data, slice):
            return Blob(self.file, data.start, end - data.start, codec, cls)
        if codec:
            return data.decode(codec, "surrogatepass") if codec == "utf-8" else _old_text(data)
        if kind == "long1":
            return int.from_bytes(data, "little", signed=True)
        return Blob(self.file, end - len(data), len(data), codec, cls)

    def _line(self, kind: str, line: bytes | slice) -> Any:
        codec = "raw-unicode-escape" if kind == "unicodestringnl" else "utf-8"
        if isinstance(line, slice):
            cls = str if "string" in kind else int
            return Blob(self.file, line.start, line.stop - line.start, codec, cls)
        text = line.decode(codec)
        if kind.startswith("decimal"):
            return text == "01" if text in ("00", "01") else int(text.removesuffix("L"))
        if kind == "floatnl":
            return float(text)
        return text[1:-1] if kind == "stringnl" else text


def _old_text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. torch reads it as UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Latin(data.decode("latin-1"))
