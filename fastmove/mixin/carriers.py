"""The parts of a root's reduce value that carry a scope's steps to the pickler.

Each behaves like what it replaces, so code that uses the reduce value in any other way, such as a
subclass's `__reduce_ex__` or a copier that was mistaken for a pickler, gets the right values.
"""

from __future__ import annotations

import collections
import operator
import sys
from types import FrameType
from typing import Any, Protocol

from .._wire.objects import same
from ..pickling.rules.context import Reduced
from .callers import Kind, identify


class Steps(Protocol):
    """What a carrier needs of its scope."""

    protocol: int
    was_reached: bool

    def opening(self, frame: FrameType | None, then: object) -> Reduced: ...

    def around(self, value: object, token: object, frame: Any) -> Reduced: ...


class Opening:
    """Unpickles as `value`. Saving it opens the scope."""

    def __init__(self, value: Any, scope: Steps) -> None:
        self._value = value
        self._scope = scope

    def __call__(self, *arguments: Any) -> Any:
        return self._value(*arguments)

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        return self._scope.opening(sys._getframe().f_back, self._value)


class Carrier:
    """Unpickles as a root's state, which is saved inside the scope."""

    token: object
    facts: tuple[Any, Steps]

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        if "facts" not in vars(self):  # someone has made another of its type
            return same, (type(self).__bases__[-1](self),)
        state, scope = self.facts
        frame = sys._getframe().f_back
        if type(state) in LOOKALIKES and not _have_same_items(self, state):
            state = type(state)(self)  # only if edited, since others may share the original
        # With no wrappers in between, this guess at the caller is surer than the root's was.
        if identify(frame).kind is not Kind.PICKLER or protocol < scope.protocol:
            scope.was_reached = True
            return same, (state,)
        return scope.around(state, vars(self).pop("token", None), frame)


def _have_same_items(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        first, second = [*first, *first.values()], [*second, *second.values()]
    return len(first) == len(second) and all(map(operator.is_, first, second))


def carrier_for(state: Any, scope: Steps) -> Carrier:
    lookalike = LOOKALIKES.get(type(state))
    carrier: Carrier = lookalike(state) if lookalike else Carrier()
    carrier.facts = state, scope
    carrier.token = set()  # a pickler saves a set without running any Python
    return carrier


class _Mapping(Carrier):
    def copy(self: Any) -> Any:
        copied = type(self)(self)
        vars(copied).update(vars(self))
        return copied

    def __or__(self, other: Any) -> Any:
        copied = self.copy()
        copied |= other
        return copied

    __copy__ = copy


class _Dict(_Mapping, dict[Any, Any]):  # type: ignore[misc]
    pass


class _OrderedDict(_Mapping, collections.OrderedDict[Any, Any]):  # type: ignore[misc]
    pass


class _List(Carrier, list[Any]):
    pass


class _Tuple(Carrier, tuple[Any, ...]):
    pass


LOOKALIKES: dict[type, Any] = {
    dict: _Dict,
    collections.OrderedDict: _OrderedDict,
    list: _List,
    tuple: _Tuple,
}
