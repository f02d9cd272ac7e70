"""Applying fastmove's placement to pickles that torch or a stock pickler wrote."""

from __future__ import annotations

import collections
import contextlib
import io
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._wire import session
from .._wire.tensors import typed_storage
from ..errors import cut_short, damaged
from ..tensors.placement import Placement
from .base import LoadOptions
from .scan import StorageId
from .unpickler import unpickler_for


class Substitutes:
    """What replaces a few globals during one load, in which uploads are batched."""

    def __init__(self, placement: Placement, mentions: Callable[[bytes], bool]) -> None:
        """`mentions` tells whether the pickle may contain a word."""
        self._placement = placement
        self._mentions = mentions
        self._session = session.Session()
        self._until_loaded = contextlib.ExitStack()
        self._follows_devices = False
        self._names_only = LoadOptions(placement, find_class=lambda _, name: name)

    def find_class(self, find: Callable[[str, str], Any], module: str, name: str) -> Any:
        found = find(module, name)
        if found is _torch.load_from_bytes:
            return self._storage
        if found is torch.device and not self._follows_devices:
            self._follows_devices = True
            if any(map(self._mentions, (b"cuda", b"mps", b"xpu"))):
                self._until_loaded.enter_context(_FollowingDevices(self._placement))
        return found

    def _storage(self, data: bytes) -> Any:
        """A storage as stock pickle writes it: a whole legacy torch file."""
        file = io.BytesIO(data)
        unpickler = unpickler_for(file, self._names_only, None, tuple)
        # The fourth of its five pickles is the storage's persistent id.
        parts = [unpickler.load() for _ in range(5)]
        try:
            _, dtype, location, size = StorageId.parse(parts[3][:5])
        except ValueError as error:
            raise damaged("the pickle", str(error)) from None
        contents = memoryview(data)[file.tell() + 8 :]
        if location != "meta" and len(contents) < size:
            raise cut_short("the pickle", "a storage", size, len(contents))
        storage = session.storage(self._session, location, size, contents[:size], None)
        return typed_storage(storage, dtype)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with self._placement, placing_wrappers(self._placement), self._until_loaded:
            yield
        self._session.uploads.finish()


class _FollowingDevices(TorchFunctionMode):
    """Makes the devices that an unpickler builds exist here.

    It steps into the calls of `torch.device`. A stand-in for the class would end up in the result
    wherever a pickle holds the class itself.
    """

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Other code that calls the class, such as a __setstate__, names it. An unpickler does not.
        if func is torch.device and "device" not in sys._getframe(1).f_code.co_names:
            return self._placement.follow(result, always=False)
        return result


@contextlib.contextmanager
def placing_wrappers(placement: Placement) -> Iterator[None]:
    """Places the tensors that have no storage, for which torch asks its own `map_location`."""
    state = _torch.serialization_state or types.SimpleNamespace(map_location=None)
    previous, state.map_location = state.map_location, DeviceMap(placement)
    try:
        yield
    finally:
        state.map_location = previous


class DeviceMap(dict[Any, Any]):
    """A placement in the form of a `map_location`, for loading that torch does."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def get(self, key: Any, default: Any = None) -> str:
        return str(self._placement.device(str(key)))


def follow_devices(result: Any, placement: Placement) -> Any:
    """Moves the device values in dicts, lists and tuples. torch's unpicklers have no hook."""
    seen: dict[int, tuple[Any, Any]] = {}  # old and new; holding the old one keeps its id taken

    def follow(value: Any) -> Any:
        if type(value) is torch.device:
            return placement.follow(value, always=False)
        if id(value) in seen:
            return seen[id(value)][1]
        if type(value) is tuple:
            items = tuple(map(follow, value))
            seen[id(value)] = value, value if all(a is b for a, b in zip(items, value)) else items
            return seen[id(value)][1]
        if type(value) in (list, dict, collections.OrderedDict):
            seen[id(value)] = value, value
            for key in range(len(value)) if type(value) is list else list(value):
                value[key] = follow(value[key])
        return value

    try:
        return follow(result)
    except RecursionError:  # torch loads nesting of any depth
        return result
    finally:
        seen.clear()  # `follow` refers to itself, so only the collector would free these
