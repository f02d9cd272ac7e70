"""Entries in `copyreg`'s table, which is the only hook into someone else's pickler.

The table is global, and other threads list and copy it. So an entry is never taken out again. For
all but the dump that wants it, it does what the pickler would have done without it.

Other pickles can tell in two ways. At protocols 0 and 1, an instance of an entered class is written
in protocol 2's form. And a class with marks and a `__reduce_ex__` of its own is asked for protocol
2. Without marks such a class gets no entry, so no rule applies to the object itself.
"""

from __future__ import annotations

import copyreg
import functools
import itertools
import operator
import sys
import threading
import weakref
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from .._compat import _system
from .._wire.objects import same
from ..pickling.pickler import INERT_REDUCERS
from ..pickling.rules.context import Reduced
from .callers import Anchor, anchor_of

_TABLE: dict[Any, Any] = copyreg.dispatch_table  # type: ignore[attr-defined]
_SAME_AT_EVERY_PROTOCOL = tuple(
    cls.__reduce_ex__
    for cls in (object, torch.Tensor, torch.nn.Parameter, UninitializedTensorMixin)
)

# The open Scope of each dump that is inside a root. `forwarding_reducer` passes objects to it.
open_scopes: dict[Anchor, Any] = {}


def forwarding_reducer(obj: object) -> Any:
    if open_scopes and (scope := open_scopes.get(anchor_of(sys._getframe().f_back))):
        return scope.reduce(obj)
    return obj.__reduce_ex__(2)  # a reducer is not told the protocol, and this one suits all


INERT_REDUCERS.append(forwarding_reducer)


def ignores_protocol(cls: type) -> bool:
    """Whether the class reduces alike at every protocol. A reducer in copyreg's table is not told
    the protocol, so only for such a class does an entry leave other people's pickles as they
    were."""
    return cls.__reduce_ex__ in _SAME_AT_EVERY_PROTOCOL


def register(cls: type) -> None:
    """Gives the class an entry, unless someone else's is there."""
    if cls in _TABLE:
        return
    try:
        lasting = operator.attrgetter(cls.__qualname__)(sys.modules[cls.__module__]) is cls
    except (AttributeError, KeyError):
        lasting = False
    _TABLE.setdefault(cls if lasting else _WeakKey.of(cls), forwarding_reducer)


class _WeakKey:
    """Equals a class that was made on the fly, without keeping it alive.

    The class that parametrize makes, for one, refers to its module and so to all of its weights.
    """

    _by_hash: dict[int, _WeakKey] = {}  # noqa: RUF012

    def __init__(self, cls: type) -> None:
        self._hash, self._class = hash(cls), weakref.ref(cls)

    @staticmethod
    def of(cls: type) -> _WeakKey:
        """A new class at a dead one's address takes over its entry, so the table does not grow."""
        key = _WeakKey._by_hash.get(hash(cls))
        if key is not None and key._class() is None and _TABLE.get(key) is forwarding_reducer:
            key._class = weakref.ref(cls)
        else:
            key = _WeakKey._by_hash[hash(cls)] = _WeakKey(cls)
        return key

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (other is not None and other is self._class())


class Probe:
    """Finds out whether a pickler reads copyreg's table itself.

    multiprocessing's pickler copies the table when it is made, so it never sees an entry that is
    added later. Each probe renews its own class's entry. If that one gets called, this pickler
    does see them.

    Like a ledger, it unpickles as the identity function.
    """

    _numbers = itertools.count()
    _lock = threading.RLock()

    def __init__(self) -> None:
        self.reads_copyreg = False
        with self._lock:
            self._number = next(self._numbers)
            _TABLE[Probe] = functools.partial(Probe._through_table, number=self._number)

    def _through_table(self, number: int) -> Reduced:
        self.reads_copyreg = number >= self._number
        return self.__reduce__()

    def __call__(self, value: object) -> object:
        return value

    def __reduce__(self) -> Reduced:
        return same, (same,)


_system.unlock_in_child(Probe._lock)
