"""Opening a pickled DistributedDataParallel as its inner module, where there is no process group.

An unpickler hands an object out before it has read its state, so the inner module cannot take the
wrapper's place at once. The wrapper is built as a stand-in, which is exchanged after the load.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..errors import warn
from ..pickling.walk import walk

_Swap = Callable[[Any], Any]


class Unwrapper:
    """Gives one load its stand-ins, and exchanges them at its end."""

    def __init__(self) -> None:
        self._classes: dict[type, type] = {}  # each real one's stand-in
        self._wrappers: list[Any] = []

    def class_for(self, found: Any) -> Any:
        """What the unpickler should get for a global."""
        is_wrapper = isinstance(found, type) and DistributedDataParallel in found.__mro__
        if not is_wrapper or _has_group():
            return found
        if found not in self._classes:
            self._classes[found] = _stand_in(found, self._wrappers)
        return self._classes[found]

    def finished(self, result: Any) -> Any:
        """The loaded object, with each wrapper that could not be set up replaced by its module."""
        if not self._classes:
            return result
        new = {id(stand_in): real for real, stand_in in self._classes.items()}
        new |= {id(wrapper): wrapper.module for wrapper in self._wrappers}
        result = _replace_everywhere(result, new)
        if self._wrappers:
            self._wrappers.clear()  # a class holds the list, and only the collector frees a class
            warn(
                "there is no process group, so a DistributedDataParallel model is loaded as its "
                "inner module. To keep the wrapper, call torch.distributed.init_process_group "
                "before loading."
            )
        return result


def _has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _stand_in(real: Any, wrappers: list[Any]) -> type:
    """A subclass of `real`. An instance whose setup fails for want of a group joins `wrappers`."""

    def set_state(self: Any, state: Any) -> None:
        try:
            real.__setstate__(self, state)
        except Exception:
            if _has_group() or type(state) is not dict or "module" not in state.get("_modules", ()):
                raise
            vars(self).update(state, forward=state["_modules"]["module"])
            wrappers.append(self)
        else:  # a subclass may do without a group, or start one
            if type(self) is stand_in:
                self.__class__ = real

    members = {"__setstate__": set_state, "__slots__": (), "__module__": real.__module__}
    stand_in: type = type(real)(real.__name__, (real,), members)
    return stand_in


def _replace_everywhere(root: Any, new: dict[int, Any]) -> Any:
    """Wherever the root holds an object whose id is in `new`, puts the value for that id. Tuples
    are made anew, and all else is changed in place. Returns the root, which may be replaced too."""
    seen: dict[int, Any] = {}
    walk(root, seen)
    tuples: dict[int, Any] = {}

    def swap(value: Any) -> Any:
        while id(value) in new:  # a wrapper may wrap another
            value = new[id(value)]
        if not issubclass(type(value), tuple) or id(value) not in seen:
            return value
        if id(value) not in tuples:
            items = list(map(swap, value))
            is_same = all(a is b for a, b in zip(items, value))
            tuples[id(value)] = value if is_same else tuple.__new__(type(value), items)
        return tuples[id(value)]

    try:
        compiled = [obj for obj in seen.values() if id(_compiled_from(obj)) in new]
        for obj in seen.values():
            _swap_items(obj, swap)
            _swap_items(_attributes(obj), swap)
            _swap_slots(obj, swap)
        for obj in compiled:  # its forward is still bound to the wrapper, until it is set up again
            obj.__setstate__(vars(obj))
        return swap(root)
    finally:  # `swap` refers to itself, so only the collector would free these
        for table in (seen, tuples, new):
            table.clear()


def _compiled_from(obj: Any) -> Any:
    """The original of a module from torch.compile. Else None."""
    is_module = issubclass(type(obj), torch.nn.Module)
    return _attributes(obj).get("_modules", {}).get("_orig_mod") if is_module else None


def _attributes(obj: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(obj, "__dict__")
    except Exception:  # a proxy's may be a property
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _swap_items(obj: Any, swap: _Swap) -> None:
    if issubclass(type(obj), dict):
        pairs = list(dict.items(obj))
    elif issubclass(type(obj), (list, collections.deque)):
        pairs = list(enumerate(obj))
    else:
        return
    for key, value in pairs:
        if (other := swap(value)) is not value:
            obj[key] = other


def _swap_slots(obj: Any, swap: _Swap) -> None:
    for name in copyreg._slotnames(type(obj)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):  # it is not set
            value = object.__getattribute__(obj, name)
            if (other := swap(value)) is not value:
                object.__setattr__(obj, name, other)
