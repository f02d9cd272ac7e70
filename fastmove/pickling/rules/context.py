"""What a rule may ask of the pickler that it serves."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._wire.session import Session
from ...errors import warn

Reduced = tuple[Any, ...]
# The fields of a View as an unnamed tuple, which is much cheaper to make.
Description = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int, int]
Described = tuple[torch.UntypedStorage, Description]


class Parts(NamedTuple):
    """A reduce value, with names for its parts."""

    function: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: Any = None
    pairs: Any = None
    setter: Any = None


class Root:
    """The base of Relocatable and of portable()'s wrapper.

    It has no `__slots__`. With them, an instance's layout would differ from that of a class without
    the mixin, and assigning to `__class__`, as FSDP2 and lazy modules do, would be refused.
    """


class Call:
    """Unpickles as the result of a call."""

    __slots__ = ("_reduced",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        return self._reduced


class Later:
    """Has its reduce value made only when a pickler gets to it."""

    __slots__ = ("_arguments", "_make")

    def __init__(self, make: Callable[..., Reduced], *arguments: Any) -> None:
        self._make = make
        self._arguments = arguments

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        return self._make(*self._arguments)


SESSION = Call(Session)


class _WithToken(tuple[Any, ...]):
    token: object


def with_token(reduced: Reduced, token: object) -> Reduced:
    """Ties a token's life to a reduce value, which a pickler frees as soon as it has saved it."""
    holder = _WithToken(reduced)
    holder.token = token
    return holder


class Extent:
    """True while a pickler is saving a certain reduce value."""

    def __init__(self) -> None:
        self._token: Callable[[], object] = lambda: None

    def __bool__(self) -> bool:
        return self._token() is not None

    def cover(self, reduced: Reduced) -> Reduced:
        if self:
            return reduced
        token = set[None]()
        self._token = weakref.ref(token)
        return with_token(reduced, token)


class Context(abc.ABC):
    """The state of one dump, and the services that it offers to the rules."""

    # Whether stock torch.load should open the result without fastmove wherever it can.
    for_torch = False

    def __init__(self, protocol: int, pickle_module: Any) -> None:
        self.protocol = protocol
        self.pickle_module = pickle_module

    # Made on first use, because a dump may have a context for each of thousands of roots.
    @functools.cached_property
    def _root(self) -> Extent:
        return Extent()

    @functools.cached_property
    def _met(self) -> set[int]:
        return set()

    @functools.cached_property
    def without_optimizer(self) -> set[int]:
        """The ids of schedulers whose optimizer is transient, and of those nested in them."""
        return set()

    @property
    def inside_root(self) -> bool:
        return bool(self._root)

    def enter_root(self, reduced: Reduced) -> Reduced:
        return self._root.cover(reduced)

    def meets_again(self, obj: object) -> bool:
        """Whether this was asked of the object before. Its memo keeps a pickler from reducing an
        object twice, unless the arguments of its reduce value lead back to it."""
        again = id(obj) in self._met
        self._met.add(id(obj))
        return again

    @abc.abstractmethod
    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        """A call that rebuilds a bare tensor: an exact Tensor or Parameter."""

    @abc.abstractmethod
    def storage(self, storage: torch.UntypedStorage) -> Reduced: ...

    @abc.abstractmethod
    def can_pickle(self, value: object, owner: object) -> bool:
        """Whether this pickler can save a value, supposing that it can save its owner."""

    def handle(self, storage: torch.UntypedStorage) -> object:
        """What to put into a reduce value in place of a storage."""
        return storage

    def stock_reduce(self, obj: object) -> Any:
        """The reduce value that the object would have without fastmove."""
        return obj.__reduce_ex__(self.protocol)

    def warn(self, message: str) -> None:
        warn(message)
