"""Editing reduce values, and the rule for objects of no special kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..._wire import marks
from ..._wire import objects as wire
from .context import Context, Parts, Reduced, Root
from .transients import without_marked

Step = tuple[Any, ...]  # a function of the loaded object, then its other arguments


def reduce_object(obj: object, context: Context) -> Any:
    reduced = context.stock_reduce(obj)
    if isinstance(reduced, str) or not marks.marked(obj):
        return reduced
    # A root meets a rule in any case. Other classes do only once they are known to have marks.
    noted = marks.MARKS in getattr(obj, "__dict__", ()) and not isinstance(obj, Root)
    state = without_marked(obj, state_of(reduced), context, reduced[1])
    return amend(reduced, state, [(marks.note_class,)] if noted else [])


def following(reduced: Reduced) -> Reduced:
    """Gives the state new `torch.device` objects. Those inside a root follow the tensors on
    loading, but one that the memo already has from outside would be written as it was there."""
    state = state_of(reduced)
    if type(state) is not dict or torch.device not in map(type, state.values()):
        return reduced
    fresh = {k: torch.device(str(v)) for k, v in state.items() if type(v) is torch.device}
    return amend(reduced, {**state, **fresh})


def inside_root(rule: Callable[[Any, Context], Any]) -> Callable[[Any, Context], Any]:
    """Wraps a rule so that `context.inside_root` is true until the pickler has saved its object."""

    def reduce_root(obj: object, context: Context) -> Any:
        reduced = rule(obj, context)
        return reduced if isinstance(reduced, str) else context.enter_root(following(reduced))

    return reduce_root


def state_of(reduced: Reduced) -> Any:
    return reduced[2] if len(reduced) > 2 else None


def amend(
    reduced: Reduced, state: Any, after: Sequence[Step] = (), before: Sequence[Step] = ()
) -> Reduced:
    """The reduce value with another state, and with steps to run around the setting of it."""
    function, arguments, _, items, pairs, setter = Parts(*reduced)
    if after or before:
        setting = [] if state is None else [(setter or wire.set_state, state)]
        state, setter = (*before, *setting, *after), wire.run
    length = 6 if setter else min(max(len(reduced), 3), 5)
    return (function, arguments, state, items, pairs, setter)[:length]


def reserving_ids(hook_tables: Iterable[Any]) -> list[Step]:
    ids = [key for hooks in hook_tables if hooks for key in hooks if type(key) is int]
    return [(wire.reserve_hook_ids, max(ids))] if ids else []


def overrides(cls: type, base: type, *names: str) -> bool:
    return any(getattr(cls, name, None) is not getattr(base, name, None) for name in names)
