"""Reading a pickle as inert symbols: nothing that it names is imported, called or even hashed.

Time and memory are linear in the number of opcodes. Long values stay in the file.
"""

from __future__ import annotations

import codecs
import pickle
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

STEP_BYTES = 1 << 20
_SHORT_BYTES = 1024
_MAX_GLOBALS = 1 << 15

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The width of each kind of length prefix, the codec of the text after it, and the value's type.
_COUNTED: dict[str, tuple[int, str | None, type]] = {
    **{f"bytes{n}": (n, None, bytes) for n in (1, 4, 8)},
    **{f"unicodestring{n}": (n, "utf-8", str) for n in (1, 4, 8)},
    **{f"string{n}": (n, "latin-1", str) for n in (1, 4)},
    "bytearray8": (8, None, bytearray),
    "long4": (4, None, int),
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


class Machine:
    """Runs pickles from a file's position on. Subclasses give meaning to calls and ids."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self.file = file
        self.end = end
        self.globals: set[str] = set()

    def call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        return made_by(function, arguments)

    def persistent(self, identifier: Any) -> Any:
        return made_by(None, (identifier,))

    def discard(self, value: Any) -> None:
        """Hears of a value that was built and then dropped."""

    def run(self) -> Any:
        """Reads one pickle. Raises EOFError if it is cut, and ValueError if it is malformed."""
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        read: Callable[[int], bytes] = self.file.read
        try:
            while (code := read(1)) != pickle.STOP:
                if not code:
                    raise EOFError
                if (opcode := _OPCODES.get(code)) is None:
                    raise ValueError(f"{code!r} is not an opcode")
                self._step(opcode.name, self._argument(opcode.arg) if opcode.arg else None)
            return self._stack.pop()
        except (LookupError, TypeError, AttributeError):
            raise ValueError("an opcode or a call does not get what it needs") from None

    def _argument(self, kind: Any) -> Any:
        if kind.name in _COUNTED:
            width, codec, cls = _COUNTED[kind.name]
            return self._counted(int.from_bytes(self._take(width), "little"), codec, cls)
        if kind.name == "stringnl_noescape_pair":
            return self._global(f"{self._line()}.{self._line()}")
        if kind.n == pickletools.UP_TO_NEWLINE:
            return self._line(kind.name)
        try:
            return kind.reader(self.file)
        except ValueError:
            raise EOFError from None

    def _global(self, name: str) -> Global:
        self.globals.add(found := Global(name))
        if len(self.globals) > _MAX_GLOBALS:
            raise ValueError(f"it names over {_MAX_GLOBALS:,} classes and functions")
        return found

    def _take(self, size: int) -> bytes:
        if len(data := self.file.read(size)) < size:
            raise EOFError
        return data

    def _counted(self, size: int, codec: str | None, cls: type) -> str | Blob:
        if codec and size <= _SHORT_BYTES:
            data = self._take(size)
            return data.decode(codec, "surrogatepass") if codec == "utf-8" else _old_text(data)
        start = self.file.tell()
        if start + size > self.end:
            raise EOFError
        self.file.seek(start + size)
        return Blob(self.file, start, size, codec, cls)

    def _line(self, kind: str = "") -> Any:
        start = self.file.tell()
        while not (line := self.file.readline(STEP_BYTES)).endswith(b"\n"):
            if not line:
                raise EOFError
        size = self.file.tell() - start - 1
        codec = "raw-unicode-escape" if kind == "unicodestringnl" else "utf-8"
        if size > _SHORT_BYTES:
            return Blob(self.file, start, size, codec, str if "string" in kind else int)
        text = line[:-1].decode(codec)
        if kind.startswith("decimal"):
            return text == "01" if text in ("00", "01") else int(text.removesuffix("L"))
        if kind == "floatnl":
            return float(text)
        return text[1:-1] if kind == "stringnl" else text

    def _marked(self) -> list[Any]:
        values, self._stack = self._stack, self._outer.pop()
        return values

    def _last(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _step(self, name: str, argument: Any) -> None:
        stack, value = self._stack, argument
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if not 0 <= index < 1 << 32:  # larger ones can be made to collide
                    raise ValueError("a memo index is out of range")
                self._memo[index] = stack[-1]
                return
            case "BINGET" | "LONG_BINGET" | "GET":
                value = self._memo[argument]
            case "MARK":
                self._outer.append(stack)
                self._stack = []
                return
            case "TUPLE":
                value = tuple(self._marked())
            case "FROZENSET":
                value = Node(items=self._marked(), maker="builtins.frozenset")
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                value = tuple(self._last(int(name[-1])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *keywords = self._last(3 if name == "NEWOBJ_EX" else 2)
                if type(arguments) is not tuple:
                    raise TypeError
                value = self.call(function, arguments)
                if keywords:
                    value.states += keywords
            case "INST" | "OBJ":
                value = made_by(argument, tuple(self._marked()))
            case "BINPERSID":
                value = self.persistent(stack.pop())
            case "PERSID":
                value = self.persistent(argument)
            case "EXT1" | "EXT2" | "EXT4":
                value = made_by(None)
            case "STACK_GLOBAL":
                parts = self._last(2)
                if any(type(part) is not str for part in parts):  # or names could double each time
                    raise TypeError
                value = self._global(".".join(parts))
            case "EMPTY_SET":
                value = Set()
            case "EMPTY_LIST" | "LIST":
                value = self._marked() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                value = Node(pairs=self._marked() if name == "DICT" else [])
            case "NEXT_BUFFER":
                value = OUT_OF_BAND
            case "DUP":
                value = stack[-1]
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                value = _CONSTANTS[name]
            case _ if argument is None or name in ("PROTO", "FRAME"):
                self._change(name, argument)
                return
        self._stack.append(value)

    def _change(self, name: str, argument: Any) -> None:
        """The opcodes that push nothing."""
        match name:
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._last(1) if name == "APPEND" else self._marked()
                target = self._stack[-1]
                (target if isinstance(target, list) else target.items).extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._last(2) if name == "SETITEM" else self._marked()
                if len(values) % 2:
                    raise TypeError
                self._stack[-1].pairs.extend(values)
            case "BUILD":
                state = self._stack.pop()
                self._stack[-1].states.append(state)
            case "POP" if self._stack:
                # A state setter is called with the object and its state, and its result dropped.
                self.discard(self._stack[-1])
                dropped: Any = getattr(self._stack.pop(), "arguments", ())
                if len(dropped) == 2 and isinstance(dropped[0], Node):
                    dropped[0].states.append(dropped[1])
            case "POP" | "POP_MARK":
                self._marked()
            case "PROTO" if argument > pickle.HIGHEST_PROTOCOL:
                raise ValueError(f"it has protocol {argument}")
            case "FRAME" if self.file.tell() + argument > self.end:
                raise EOFError


def _old_text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. torch reads it as UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Latin(data.decode("latin-1"))
