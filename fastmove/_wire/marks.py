"""Attributes that are never pickled."""

from __future__ import annotations

import weakref
from typing import Any

MARKS = "_fastmove_transient"

_noted: weakref.WeakSet[type] = weakref.WeakSet()


def transient(owner: object, *names: str) -> None:
    """Marks attributes of a class, or of one object, as never pickled. They load as None.

    Use it for what only makes sense at run time, such as a hook handle, a lock or a cache.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError("transient() takes the owner, then the names of its attributes as strings")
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
    return {**state, **{name: None for name in names if name in state}}
