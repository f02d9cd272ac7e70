"""Applying the rules under someone else's pickler, while it saves one Relocatable.

Such a pickler consults `copyreg`, which is global and matches exact types. So a scope lends
`copyreg` a reducer for each type in its object, and that reducer acts only when it is called by
the very dump that opened the scope.
"""

from __future__ import annotations

import collections
import copyreg
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from .._wire import objects, session
from .callers import Anchor, anchor_of, dump_frame
from .context import SESSION, Reduced, Root
from .pickler import Lent
from .rules import BASIC_TYPES, Rule
from .rules.objects import amend, state_of
from .stream import StreamContext

_TABLE: dict[type, Any] = copyreg.dispatch_table  # type: ignore[attr-defined]

_open: weakref.WeakValueDictionary[Anchor, Scope] = weakref.WeakValueDictionary()
# Each pickler's memo keeps its own entry alive, from one root to the next.
_histories: weakref.WeakValueDictionary[Anchor, _History] = weakref.WeakValueDictionary()
_loans: collections.Counter[type] = collections.Counter()
_lock = threading.RLock()  # re-entered when the collector closes a scope
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def scope_at(frame: FrameType | None) -> Scope | None:
    return _open.get(anchor_of(frame))


class _Reducer(Lent):
    def _reduce_lent(self, obj: object) -> Any:
        scope = scope_at(dump_frame(sys._getframe().f_back))
        # Protocol 2's reduce values suit every protocol, and copy too.
        return obj.__reduce_ex__(2) if scope is None else scope.reduce(obj)

    __call__ = _reduce_lent


_REDUCER = _Reducer()


class _History(set[int]):
    """The storages written so far. Only a hint: it keeps a shared one from being copied again."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __reduce__(self) -> Reduced:
        return tuple, ()


class Scope(StreamContext):
    """Owned by the root's reduce value. It closes after the root's state, or when that is freed."""

    def __init__(self, frame: FrameType | None, protocol: int, pickle_module: Any) -> None:
        self._lent: set[type] = set()
        self._anchor = anchor_of(frame)
        self._history = _histories.setdefault(self._anchor, _History())
        super().__init__(protocol, pickle_module, True, self._history)
        self.depth = 1
        self.expects_loans = True
        self._rules: dict[type, Rule | None] = {}
        self._entered: object = None
        self._rules[_End] = lambda end, _: end.reach()
        self.lend((*BASIC_TYPES, _End))

    def rule_for(self, cls: type) -> Rule | None:
        if cls not in self._rules:
            self._rules[cls] = super().rule_for(cls)
        return self._rules[cls]

    def discover(self, root: object) -> set[type]:
        found = super().discover(root)
        self.lend(cls for cls in found - self._lent if self.rule_for(cls))
        return found

    def lend(self, classes: Iterable[type]) -> None:
        for cls in classes:
            with _lock:
                if _TABLE.setdefault(cls, _REDUCER) is _REDUCER:
                    self._lent.add(cls)
                    _loans[cls] += 1

    def reduce(self, obj: object) -> Any:
        try:
            rule = self.rule_for(type(obj))
            return rule(obj, self) if rule else self.usual(obj)
        except BaseException:
            self.close()  # a traceback holds this frame, and a retry must not find the scope open
            raise

    def reduce_entered(self, root: Root) -> Any:
        """For the mixin's `__reduce_ex__`. A subclass's own is running already, if it has one."""
        self._entered = root
        try:
            return self.reduce(root)
        finally:
            self._entered = None

    def _ask(self, obj: Any) -> Any:
        if obj is self._entered:
            return super(Root, obj).__reduce_ex__(self.protocol)  # type: ignore[misc]
        return super()._ask(obj)

    def enclose(self, root: Root) -> Any:
        """The root's reduce value, which keeps this scope open until the root is saved."""
        reduced = self.reduce_entered(root)
        if isinstance(reduced, str):
            return reduced
        reduced = amend(reduced, state_of(reduced))
        # Items come as iterators, which cannot be looked into.
        items = [None if part is None else list(part) for part in reduced[3:5]]
        self.discover((reduced[1], items, reduced[2]))
        state = reduced[2]
        reduced = (*reduced[:3], *(None if i is None else iter(i) for i in items), *reduced[5:])
        if type(state) is dict and len(reduced) == 5:
            carrier: Any = _State(state)
        else:
            reduced = amend(reduced, state, [(objects.same,)])
            carrier = _Steps(reduced[2])
        carrier.scope = self
        _open[self._anchor] = self
        return (*reduced[:2], carrier, *reduced[3:])

    def enclose_value(self, value: object, by_value: Callable[[], Reduced]) -> Reduced:
        """A reduce value that unpickles as `value`.

        Some picklers, such as multiprocessing's, copy `copyreg`'s table when they are made, and
        never see what is lent. They get `by_value()`. A type that is new tells the two apart.
        """
        probe = type("Probe", (), {"__reduce_ex__": lambda self, _: self.by_value()})()
        probe.by_value = by_value  # not on the class, which only the collector frees
        self._rules[type(probe)] = lambda *_: (objects.same, (value,))
        self.lend([type(probe)])
        self.discover(value)
        _open[self._anchor] = self
        self.expects_loans = False
        return self.ending(probe)

    def ending(self, value: object) -> Reduced:
        """Unpickles as `value`, once the uploads are done."""
        return session.finish, (SESSION, value, self._history, _End(self))

    def close(self) -> None:
        if _open.get(self._anchor) is self:
            del _open[self._anchor]
        with _lock:
            while self._lent:
                cls = self._lent.pop()
                _loans[cls] -= 1
                if not _loans[cls]:
                    del _loans[cls]
                    if _TABLE.get(cls) is _REDUCER:
                        del _TABLE[cls]

    __del__ = close


class _State(dict[str, Any]):
    """Still a dict, for a subclass's `__reduce_ex__` that looks at the state or edits it."""

    scope: Scope

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        return vars(self).pop("scope").ending(dict(self)) if vars(self) else (dict, (dict(self),))


class _Steps(tuple[Any, ...]):
    scope: Scope

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        return vars(self).pop("scope").ending(self[:]) if vars(self) else (tuple, (self[:],))


class _End:
    """The last thing that the pickler saves of a root."""

    def __init__(self, scope: Scope) -> None:
        self._scope: Scope | None = scope

    def reach(self) -> Reduced:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.close()
        return tuple, ()

    def __reduce__(self) -> Reduced:
        """Reached only by a pickler that has not seen what the scope lent to copyreg."""
        if self._scope is not None and self._scope.expects_loans:
            self._scope.warn(
                "this pickler has a dispatch_table of its own, so a Relocatable is written as "
                "torch would. Use fastmove.pickle.Pickler, or wrap it in fastmove.portable()."
            )
        return self.reach()
