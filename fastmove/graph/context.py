"""What a rule may ask of the pickler that it serves."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import torch

from .._wire.session import Session
from ..errors import warn

Reduced = tuple[Any, ...]
# The fields of a View as a plain tuple, which is much cheaper to make.
Description = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int, int]


class Root:
    """The base of Relocatable and of portable()'s wrapper."""

    __slots__ = ()


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


SESSION = Call(Session)


class Context(abc.ABC):
    """One dump."""

    # Whether stock torch.load should open the result without fastmove wherever it can.
    for_torch = False

    def __init__(self, protocol: int, pickle_module: Any) -> None:
        self.protocol = protocol
        self.pickle_module = pickle_module
        self.depth = 0  # how many Roots are being saved
        self.without_optimizer: set[int] = set()  # ids of nested schedulers

    @abc.abstractmethod
    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        """A function and its arguments that rebuild a plain tensor or Parameter."""

    @abc.abstractmethod
    def storage(self, storage: torch.UntypedStorage) -> Reduced: ...

    @abc.abstractmethod
    def can_pickle(self, value: object, owner: object) -> bool:
        """Whether this pickler can save a value, supposing that it can save its owner."""

    def handle(self, storage: torch.UntypedStorage) -> object:
        """What to put into a reduce value in place of a storage."""
        return storage

    def usual(self, obj: object) -> Any:
        """The reduce value that the object would have without fastmove."""
        return obj.__reduce_ex__(self.protocol)

    def warn(self, message: str) -> None:
        warn(message)
