"""Looking through an object without running any of its code."""

from __future__ import annotations

import collections
import copyreg
import gc
import types
from typing import Any

import torch

from .._wire.marks import MARKS, marked
from ..tensors.containers import ATOMS

_BY_NAME = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_NOT_FOLLOWED = (*_BY_NAME, types.FrameType, types.GeneratorType, types.TracebackType)
_SEQUENCES = frozenset((list, tuple, set, frozenset, collections.deque))
_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_MAPPINGS = frozenset((dict, collections.OrderedDict))


def walk(root: object, seen: dict[int, object]) -> list[Any]:
    """What a pickler may reach, literals and containers aside, in about the order it would.

    `seen` keeps what was visited alive, so that an id is not taken for a later object's.
    """
    stack, found, are_atoms = [root], [], ATOMS.issuperset
    while stack:
        obj: Any = stack.pop()
        cls = type(obj)
        if cls in ATOMS or id(obj) in seen:
            continue
        if cls in _TENSORS and not obj.__dict__:
            found.append(obj)
            children = []
        elif cls in _MAPPINGS or cls in _SEQUENCES:
            # `vars` would make a dict for each of the many empty ordered ones in a module.
            has_attributes = cls is collections.OrderedDict and (obj or any(gc.get_referents(obj)))
            if not (obj or has_attributes):
                continue
            if cls not in _MAPPINGS:
                children = [] if are_atoms(map(type, obj)) else list(obj)
            elif not are_atoms(map(type, obj)):
                children = [part for pair in list(obj.items()) for part in pair]
            else:
                children = [] if are_atoms(map(type, obj.values())) else list(obj.values())
            if has_attributes:
                children += vars(obj).values()
        elif cls is types.FunctionType and "<" in obj.__qualname__:  # saved by value, if at all
            found.append(obj)
            children = [obj.__defaults__, *(obj.__closure__ or ())]
        elif issubclass(cls, _NOT_FOLLOWED):
            continue
        else:
            found.append(obj)
            children = _attributes(obj)
        seen[id(obj)] = obj
        if children:
            stack += reversed(children)
    return found


def _attributes(obj: Any) -> list[Any]:
    cls = type(obj)
    try:
        attributes = object.__getattribute__(obj, "__dict__")
    except Exception:  # a proxy's may be a property
        attributes = None
    if not isinstance(attributes, dict):
        if cls.__module__ == "numpy" and cls.__name__ == "ndarray" and obj.dtype == object:
            return list(obj.flat)
        return gc.get_referents(obj)
    if MARKS in attributes or hasattr(cls, MARKS):
        names = marked(obj)
        children = [value for name, value in attributes.items() if name not in names]
    else:
        children = list(attributes.values())
    if cls in _TENSORS:
        return children
    if issubclass(cls, torch.Tensor):  # its referents would include its gradient
        slots = copyreg._slotnames(cls)  # type: ignore[attr-defined]
        return children + [getattr(obj, name, None) for name in slots]
    # Slots, and the items of a container's subclass.
    return children + [other for other in gc.get_referents(obj) if other is not attributes]
