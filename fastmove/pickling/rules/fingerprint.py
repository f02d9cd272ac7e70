"""A short, repeatable digest of a function that is not being saved."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import torch

_MAX_DEPTH = 8
_MAX_ELEMENTS = 1 << 16
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range)


def fingerprint(function: object) -> str:
    """Covers its code, defaults, closure and the globals that it reads. Never an address."""
    return hashlib.sha256("\0".join(_parts(function, 0, {}, set())).encode()).hexdigest()[:16]


def _parts(value: Any, depth: int, seen: dict[int, object], names: set[str]) -> Iterator[str]:
    if type(value) in _LITERALS:
        yield repr(value)
        return
    yield type(value).__qualname__
    if depth < _MAX_DEPTH and id(value) not in seen:
        seen[id(value)] = value
        if isinstance(value, types.CodeType):
            names.update(value.co_names)
        for child in _children(value, names):
            yield from _parts(child, depth + 1, seen, names)


def _children(value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, types.FunctionType):
        code = value.__code__
        read = [value.__globals__.get(name) for name in code.co_names]
        return [code, value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ()), *read]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # empty
            return [value.cell_contents]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
        return [value.__name__]
    if isinstance(value, (set, frozenset)):
        return sorted(repr(item) for item in value if type(item) in _LITERALS)
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, (list, tuple)):
        return list(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return [value.tobytes()] if not value.dtype.hasobject else []
    if type(value) is torch.Tensor and value.is_cpu and value.numel() <= _MAX_ELEMENTS:
        return [value.tolist()] if value.layout is torch.strided and not value.is_quantized else []
    # Of other objects only settings and what the code names: they may hold a whole trainer.
    attributes = getattr(value, "__dict__", {}).items()
    return [item for name, item in attributes if name in names or type(item) in _LITERALS]
