"""Attributes that are never pickled."""

from __future__ import annotations

import copy
import inspect
import weakref
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

MARKS = "_fastmove_transient"

_noted: weakref.WeakSet[type] = weakref.WeakSet()
# A scheduler's __dict__ is its state_dict(), which would pass a mark on to other schedulers.
aside: weakref.WeakKeyDictionary[LRScheduler, tuple[str, ...]] = weakref.WeakKeyDictionary()


def transient(owner: object, *names: str) -> None:
    """Marks attributes of a class, or of one object, as never pickled. They load as None.

    Use it for what only makes sense at run time, such as a hook handle, a lock or a cache.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError("transient() takes the owner, then the names of its attributes as strings")
    if isinstance(owner, torch.nn.Module):  # a compiled wrapper's attributes are its original's
        owner = vars(owner).get("_modules", {}).get("_orig_mod", owner)
    if isinstance(owner, LRScheduler):
        aside[owner] = tuple(dict.fromkeys((*aside.get(owner, ()), *names)))
        return
    try:
        marks = tuple(dict.fromkeys((*vars(owner).get(MARKS, ()), *names)))
        if isinstance(owner, type):
            setattr(owner, MARKS, marks)
        else:
            vars(owner)[MARKS] = marks
            note_class(owner)
    except TypeError:
        kind = owner if isinstance(owner, type) else type(owner)
        raise TypeError(
            f"{kind.__name__} cannot hold a mark, because it is built in or has no __dict__. "
            "Mark a class that is defined in Python instead."
        ) from None


def note_class(obj: object) -> None:
    """Records that this object's class has marked instances, so that picklers look at them."""
    _noted.add(type(obj))


def may_be_marked(cls: type) -> bool:
    return hasattr(cls, MARKS) or cls in _noted


def marked(obj: object) -> tuple[str, ...]:
    names: tuple[str, ...] = getattr(obj, "__dict__", {}).get(MARKS, ())
    if aside and isinstance(obj, LRScheduler):
        names += aside.get(obj, ())
    if hasattr(type(obj), MARKS):
        for cls in type(obj).__mro__:
            names += vars(cls).get(MARKS, ())
    return names


def blank_out(state: Any, names: tuple[str, ...]) -> Any:
    """A copy of a state, which is a dict or a pair of them, with None for the named attributes."""
    if not names:
        return state
    if type(state) is tuple and len(state) == 2:
        return tuple(blank_out(part, names) for part in state)
    if not isinstance(state, dict):
        return state
    state = copy.copy(state)
    state.update({name: None for name in names if name in state})
    return state


def without_marked(obj: object, state: Any) -> Any:
    """Like `blank_out`, also for a state that the object's `__getstate__` has rearranged."""
    names = marked(obj)
    if not names:
        return state
    present = {name: inspect.getattr_static(obj, name, None) for name in names}
    present |= {
        k: getattr(obj, k, None) for k, v in present.items() if inspect.ismemberdescriptor(v)
    }
    if isinstance(state, dict) and all(k in state or v is None for k, v in present.items()):
        return blank_out(state, names)
    own = {id(value) for value in getattr(obj, "__dict__", {}).values()}
    # A number cannot be told from an equal one elsewhere, so only its key gives it away.
    targets = {id(v) for v in present.values() if not isinstance(v, (int, float))}

    def scrub(value: Any, depth: int) -> Any:
        if id(value) in targets:
            return None
        if depth == 0 or id(value) in own or type(value) not in (dict, list, tuple):
            return value
        if type(value) is not dict:
            return type(value)(scrub(item, depth - 1) for item in value)
        return {k: None if k in names else scrub(v, depth - 1) for k, v in value.items()}

    return blank_out(scrub(state, 3), names)
