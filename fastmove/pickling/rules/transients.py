"""Leaving marked attributes out of a state.

They are found by name. Another attribute may hold the very same object, so identity never decides.
"""

from __future__ import annotations

import collections
import copy
import copyreg
import dataclasses
import operator
from collections.abc import Collection
from typing import Any

import torch

from ..._wire import marks
from ...tensors.containers import ATOMS
from .context import Context

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_MAX_DEPTH = 4


def slots_of(obj: object) -> dict[str, Any]:
    names = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
    return {name: getattr(obj, name) for name in names if hasattr(obj, name)}


def blank_out(attributes: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A copy with None for the named attributes."""
    attributes = copy.copy(attributes)
    attributes.update({name: None for name in names if name in attributes})
    return attributes


def without_marked(
    obj: object,
    state: Any,
    context: Context,
    arguments: tuple[Any, ...] = (),
    names: Collection[str] | None = None,
) -> Any:
    """The state with None for the marked attributes, however `__getstate__` has arranged it.

    It warns if one is not found by name, and the state or the arguments may hold it nonetheless.
    """
    names = marks.marked(obj) if names is None else names
    if not names:
        return state
    search = _Blanker(obj, frozenset(names))
    if getattr(getattr(type(obj), "__getstate__", None), "__module__", "") == "dataclasses":
        fields = (field.name for field in dataclasses.fields(obj))  # type: ignore[arg-type]
        state = list(search.blank(dict(zip(fields, state)), 0).values())
    elif type(state) is tuple and len(state) == 2 and all(map(_may_be_attributes, state)):
        state = tuple(search.blank(part, 0) for part in state)  # a __dict__, and slots
    else:
        state = search.blank(state, 0)
    search.unnamed += arguments
    # A property's value is kept under some other name, if at all.
    properties = {name for name in names if type(getattr(type(obj), name, None)) is property}
    for name in sorted(search.missing | properties - search.found):
        if name in properties or search.may_hold(name):
            context.warn(
                f"{type(obj).__name__}.{name} is marked transient, but the object's state "
                "does not have it by that name, so it may be saved all the same. Keep it "
                "under its name in a dict, or leave it out there and do not mark it."
            )
    return state


def _may_be_attributes(part: object) -> bool:
    return part is None or type(part) is dict


class _Blanker:
    def __init__(self, obj: object, names: frozenset[str]) -> None:
        self._names = names
        self._tables = MEMBER_TABLES if isinstance(obj, torch.nn.Module) else ()
        self._attributes = {**getattr(obj, "__dict__", {}), **slots_of(obj)}
        for table in self._tables:
            self._attributes.update(self._attributes.get(table, ()))
        # What belongs to the attributes themselves is never entered: its keys are not ours.
        values = self._attributes.values()
        self._theirs = {*map(id, values)}
        self._theirs |= {id(vars(v)) for v in values if type(v).__dictoffset__ and v is not obj}
        self.missing = {name for name in names if self._attributes.get(name) is not None}
        self.found: set[str] = set()
        self.unnamed: list[object] = []  # the values that no attribute's name accounts for

    def blank(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if id(value) not in self._theirs and depth < _MAX_DEPTH:
            if cls in (dict, collections.OrderedDict) or (not depth and issubclass(cls, dict)):
                return self._blank_dict(value, depth)
            if cls in (list, tuple):
                items = [self.blank(item, depth + 1) for item in value]
                return value if all(map(operator.is_, items, value)) else cls(items)
        self.unnamed.append(value)
        return value

    def _blank_dict(self, mapping: dict[Any, Any], depth: int) -> dict[Any, Any]:
        result = copy.copy(mapping)
        for key, value in mapping.items():
            # Further down, a name may be someone else's. So there the value has to match as well.
            if key in self._names and (not depth or value is self._attributes.get(key)):
                result[key] = None
                self.missing.discard(key)
                self.found.add(key)
            elif type(key) is str and key in self._tables and isinstance(value, dict):
                result[key] = blank_out(value, self._names)
                self.missing -= value.keys()
            elif key in self._names or key not in self._attributes:
                result[key] = self.blank(value, depth + 1)
            elif value is not self._attributes[key]:  # made from the attribute, or only named alike
                count = len(self.unnamed)
                result[key] = self.blank(value, depth + 1)
                marked = {id(self._attributes[name]) for name in self.missing}
                self.unnamed[count:] = [v for v in self.unnamed[count:] if id(v) in marked]
        # What has not changed keeps its identity: something else may hold it too.
        return mapping if all(map(operator.is_, result.values(), mapping.values())) else result

    def may_hold(self, name: str) -> bool:
        """Whether an unnamed value is the attribute, or could have been made from it."""
        return any(
            value is self._attributes[name]
            or not (type(value) in ATOMS or isinstance(value, type) or id(value) in self._theirs)
            for value in self.unnamed
        )
