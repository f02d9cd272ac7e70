"""Editing reduce values, and the rule for objects of no special kind."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..._wire import marks
from ..._wire import objects as wire
from ..context import Context, Reduced

Step = tuple[Any, ...]  # a function of the loaded object, then its other arguments


def reduce_object(obj: object, context: Context) -> Any:
    reduced = context.usual(obj)
    if isinstance(reduced, str):
        return reduced
    steps = [(marks.note_class,)] if marks.MARKS in getattr(obj, "__dict__", ()) else []
    return amend(reduced, marks.without_marked(obj, state_of(reduced)), steps)


def following(reduced: Reduced) -> Reduced:
    """Gives an object device values of its own: the memo may have one from outside any Root."""
    state = state_of(reduced)
    if type(state) is not dict or torch.device not in map(type, state.values()):
        return reduced
    fresh = {k: torch.device(str(v)) for k, v in state.items() if type(v) is torch.device}
    return amend(reduced, {**state, **fresh})


def inside_root(rule: Callable[[Any, Context], Any]) -> Callable[[Any, Context], Any]:
    """Wraps a rule so that `context.depth` counts its object until the pickler has saved it."""

    def reduce_root(obj: object, context: Context) -> Any:
        reduced = rule(obj, context)
        if isinstance(reduced, str):
            return reduced
        counted = _Counted(following(reduced))
        counted.context = context
        context.depth += 1
        return counted

    return reduce_root


class _Counted(tuple[Any, ...]):
    context: Context

    def __del__(self) -> None:
        self.context.depth -= 1


def state_of(reduced: Reduced) -> Any:
    return reduced[2] if len(reduced) > 2 else None


def amend(
    reduced: Reduced, state: Any, after: Sequence[Step] = (), before: Sequence[Step] = ()
) -> Reduced:
    """The reduce value with another state, and with steps to run around the setting of it."""
    function, arguments, _, items, pairs, setter = (*reduced, None, None, None, None)[:6]
    if after or before:
        setting = [] if state is None else [(setter or wire.set_state, state)]
        state, setter = (*before, *setting, *after), wire.run
    return (function, arguments, state, items, pairs, *([setter] if setter else []))


def reserving_ids(hook_tables: Iterable[Any]) -> list[Step]:
    ids = [key for hooks in hook_tables if hooks for key in hooks if type(key) is int]
    return [(wire.reserve_hook_ids, max(ids))] if ids else []


def overrides(cls: type, base: type, *names: str) -> bool:
    return any(getattr(cls, name, None) is not getattr(base, name, None) for name in names)


def slots_of(obj: object) -> dict[str, Any]:
    names = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
    return {name: getattr(obj, name) for name in names if hasattr(obj, name)}
