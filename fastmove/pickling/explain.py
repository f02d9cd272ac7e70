"""Saying where in an object pickling failed. Nothing here runs unless it did.

The path comes from pickling the object a second time, so its `__getstate__` runs twice.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from .._wire.errors import explained
from ..tensors.containers import ATOMS
from .pickler import Discard, DryContext, RuleContext, dump
from .rules.transients import MEMBER_TABLES

_CURE = "Remove it, or mark it with fastmove.transient() to load it as None."
_FUNCTION_CURE = (
    "Define it at module level, pass pickle_module=cloudpickle, or mark it with "
    "fastmove.transient() to load it as None."
)


def raise_explained(root: object, context: RuleContext) -> NoReturn:
    """For the error being handled, raises a PicklingError with the path to the culprit if it can.

    No frame keeps the error in a local: its traceback has the frame, and that cycle would keep the
    object alive until the next collection.
    """
    if message := _message(sys.exc_info()[1], root, context):
        raise explained(sys.exc_info()[0], message) from sys.exc_info()[1]
    raise


def _message(error: Any, root: object, context: RuleContext) -> str | None:
    trail = [] if isinstance(error, (MemoryError, OSError, Warning)) else _trail(root, context)
    if not trail:
        return None
    culprit = trail[-1]
    kind = type(culprit)
    name = kind.__qualname__
    if kind.__module__ != "builtins":
        name = f"{kind.__module__}.{name}"
    cure = _FUNCTION_CURE if callable(culprit) and hasattr(culprit, "__qualname__") else _CURE
    if (
        isinstance(culprit, (torch.Tensor, torch.amp.GradScaler))
        and type(error) is pickle.PicklingError
    ):
        cure = ""  # a rule's own refusal has its own cure
    cause = str(error).rstrip(".")
    return f"cannot pickle {_path(trail)} ({name}): {cause}. {cure}".rstrip()


def _trail(root: object, context: RuleContext) -> list[Any]:
    """The objects from the root to the culprit, found by pickling again in Python."""
    trail: list[Any] = []
    base: Any = context.pickle_module.Pickler
    in_python = issubclass(base, pickle._Pickler)

    class Tracer(base if in_python else pickle._Pickler):  # type: ignore[misc]
        def __init__(self, file: Any, protocol: int) -> None:
            super().__init__(file, protocol)
            if not in_python:  # borrow what a C pickler's subclass, such as cloudpickle's, adds
                model = base(file, protocol)
                for name in ("reducer_override", "dispatch_table"):
                    if hasattr(model, name):
                        setattr(self, name, getattr(model, name))

        def save(self, obj: object, save_persistent_id: bool = True) -> None:
            trail.append(obj)
            super().save(obj, save_persistent_id)
            trail.pop()

    try:
        dump(root, Discard(), DryContext(context.protocol, context.pickle_module), Tracer)
    except RecursionError:
        pass
    except Exception:
        return trail[:]
    finally:
        trail.clear()  # the class refers to it, and only the collector frees a class
    return []


def path_to(root: object, part: object) -> str | None:
    """The shortest path to this tensor, or to one on this storage."""
    found, parents = [root], {id(root): root}
    for last in found:  # which grows meanwhile
        if isinstance(last, torch.Tensor):
            with contextlib.suppress(RuntimeError):  # it may have no storage
                if last is part or last.untyped_storage() is part:
                    trail: list[Any] = [last]
                    while trail[-1] is not root:
                        trail.append(parents[id(trail[-1])])
                    return _path(trail[::-1])
        for _, child in () if isinstance(last, (type, types.ModuleType)) else _members(last):
            if type(child) not in ATOMS and id(child) not in parents:
                parents[id(child)] = last
                found.append(child)
    return None


def _path(trail: list[Any]) -> str:
    """Names each step after the live objects, skipping the copies and wrappers in between."""
    path = "obj"
    if type(trail[0]).__module__ not in ("builtins", "collections", "fastmove.module"):
        path = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(trail[0]).__name__).lower().strip("_")
    position = 0
    while position < len(trail) - 1:
        labels = {id(child): label for label, child in reversed(list(_members(trail[position])))}
        later = range(position + 1, len(trail))
        found = next((i for i in later if id(trail[i]) in labels), None)
        if found is None:  # a state that __getstate__ made up: go by its own keys
            position += 1
        else:
            path += labels[id(trail[found])]
            position = found
    return path


def _members(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, dict):
        for key, value in obj.items():
            yield f"[{key!r}]" if isinstance(key, (str, int, tuple)) else "[...]", value
            yield ".keys()[...]", key
    elif isinstance(obj, (list, tuple, set, frozenset, collections.deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(obj))
    for name, value in getattr(obj, "__dict__", {}).items():
        if isinstance(obj, torch.nn.Module) and name in MEMBER_TABLES:
            yield from ((f"[{k}]" if k.isdigit() else f".{k}", v) for k, v in value.items())
        else:
            yield f".{name}", value
    for base in type(obj).__mro__:
        for name in vars(base).get("__slots__", ()):
            yield f".{name}", getattr(obj, name, None)
