"""Recognising dicts, plain values and NumPy's among a pickle's symbols."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...tensors.views import checked_shape
from ...unpickling.opcodes.symbols import Blob, Global, Latin, Node

UNKNOWN = object()

_MAX_INT_BITS = 2000  # torch's restricted unpickler reads none much longer
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_STRUCT_CODES = dict(zip("b1 i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), "?bBhHiIqQefd"))  # noqa: SIM905


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int


def maker_of(node: Node) -> str:
    """A node's maker under one spelling, whichever protocol and NumPy wrote it."""
    return node.maker.replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")


def pairs(value: Any) -> Iterator[tuple[Any, Any]]:
    """A symbol's keys with their values. One that is no mapping has none."""
    return zip(value.pairs[::2], value.pairs[1::2]) if isinstance(value, Node) else iter(())


def text_entries(value: Any) -> dict[str, Any]:
    """The entries whose keys are strings. Other keys are symbols, which may be costly to hash."""
    return {key: child for key, child in pairs(value) if type(key) is str}


def atom(value: Any, max_bytes: float = math.inf) -> Any:
    """The number, text, bytes, dtype or device that a symbol stands for, or else UNKNOWN."""
    try:
        match value:
            case Global():
                dtype = vars(torch).get(value[6:]) if value.startswith("torch.") else None
                return dtype if isinstance(dtype, torch.dtype) else UNKNOWN
            case Latin():
                return value.encode("latin-1")
            case None | float() | str():
                return value
            case int() if value.bit_length() <= _MAX_INT_BITS:
                return value
            case Blob() if value.size <= max_bytes and value.kind is not int:
                if value.kind is not str:
                    return value.kind(b"".join(value.chunks()))
                value.file.seek(value.offset)
                codec = value.codec if value.codec == "raw-unicode-escape" else "utf-8"
                return value.file.read(value.size).decode(codec, "surrogatepass")
            case Node():
                return _atom_from_call(value, max_bytes)
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, struct.error):
        pass
    return UNKNOWN


def _atom_from_call(node: Node, max_bytes: float) -> Any:
    match maker_of(node), node.arguments:
        case "builtins.bytes", ():
            return b""
        case "builtins.bytearray", ():
            return bytearray()
        case "builtins.bytearray", (Latin() | Blob() as data,):
            return bytearray(atom(data, max_bytes))
        case "builtins.complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case ("torch.device", (str(name),)) | ("fastmove._wire.session.device", (_, str(name), _)):
            return torch.device(name)
        case "torch.device", (str(name), int(index)):
            return torch.device(name, index)
        case "numpy.core.multiarray.scalar", (dtype, Latin() | Blob() as data):
            order, code = _numpy_dtype(dtype)
            return struct.unpack(order + _STRUCT_CODES[code], atom(data, 32))[0]
    return UNKNOWN


def array_parts(value: Any) -> list[Any]:
    """A NumPy array's shape, dtype, order and data, whichever protocol wrote it. Otherwise none."""
    if type(value) is not Node:
        return []
    match maker_of(value), value.arguments, value.states:
        case "numpy.core.multiarray._reconstruct", _, [(_, shape, dtype, is_fortran, *data)]:
            return [shape, dtype, "F" if is_fortran is True else "C", *data]
        case "numpy.core.numeric._frombuffer", (data, dtype, shape, *order), _:
            return [shape, dtype, *order, data]
    return []


def array(value: Any) -> Array | None:
    """The facts about a NumPy array."""
    if not (parts := array_parts(value)):
        return None
    shape, dtype = parts[:2]
    try:
        code, shape = _numpy_dtype(dtype)[1], checked_shape(shape)
    except ValueError:
        return None
    kind, width = code[0], int(code[1:])
    name = f"{_NUMPY_KINDS[kind]}{8 * width}" if kind in _NUMPY_KINDS else code
    name = {"b": "bool", "O": "object"}.get(kind, name)
    return Array(name, shape, math.prod(shape) * width * (4 if kind == "U" else 1))


def _numpy_dtype(value: Any) -> tuple[str, str]:
    """A dtype's byte order, and its code, such as `f4`."""
    match value:
        case Node(maker="numpy.dtype", arguments=(str(code), *_), states=[(_, order, *_)]):
            if re.fullmatch(r"[a-zA-Z]\d{1,18}", code):
                return ">" if order == ">" else "<", code
    raise ValueError
