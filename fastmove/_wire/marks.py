"""Attributes that are never pickled."""

from __future__ import annotations

import weakref

import torch
from torch.optim.lr_scheduler import LRScheduler

MARKS = "_fastmove_transient"

made = 0  # how many classes have gained marks, for those who cache the answer of may_be_marked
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
            _note(owner)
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
    _note(type(obj))


def _note(cls: type) -> None:
    global made
    if cls not in _noted:
        _noted.add(cls)
        made += 1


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
