"""Pickles that others wrote, opened with fastmove's placement."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._wire import session
from .._wire.tensors import typed_storage
from ..errors import cut_short, damaged
from ..tensors.placement import Placement
from .scan import storage_dtype


class Substitutes:
    """What replaces a few globals during one load, in which uploads are batched."""

    def __init__(self, placement: Placement, mentions: Callable[[bytes], bool]) -> None:
        """`mentions` tells whether the pickle may contain a word."""
        self._placement = placement
        self._mentions = mentions
        self._session = session.Session()
        self._until_loaded = contextlib.ExitStack()
        self._follows_devices = False

    def swap(self, found: Any) -> Any:
        if found is torch.storage._load_from_bytes:
            return self._storage
        if found is torch.device and not self._follows_devices:
            self._follows_devices = True
            if any(map(self._mentions, (b"cuda", b"mps", b"xpu"))):
                self._until_loaded.enter_context(_FollowingDevices(self._placement))
        return found

    def _storage(self, data: bytes) -> Any:
        """A storage as stock pickle writes it: a whole legacy torch file."""
        file = io.BytesIO(data)
        for _ in ("magic", "version", "system"):
            IdReader(file).load()
        _, kind, _, location, count, *_ = IdReader(file).load()
        IdReader(file).load()  # the keys
        dtype = storage_dtype(kind)
        if dtype is None:
            raise damaged("the pickle", f"{kind} is not a kind of storage")
        contents = memoryview(data)[file.tell() + 8 :]
        size = count * torch._utils._element_size(dtype)
        if location != "meta" and len(contents) < size:
            raise cut_short("the pickle", "a storage", size, len(contents))
        storage = session.storage(self._session, location, size, contents[:size], None)
        return typed_storage(storage, dtype)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with self._placement, placing_wrappers(self._placement), self._until_loaded:
            yield
        self._session.uploads.finish()


@functools.lru_cache(maxsize=16)
def substituting(base: Any) -> Any:
    """A subclass of an unpickler that applies its instance's `substitutes`."""

    def find_class(self: Any, module: str, name: str) -> Any:
        return self.substitutes.swap(base.find_class(self, module, name))

    return type("Unpickler", (base,), {"find_class": find_class})


class _FollowingDevices(TorchFunctionMode):
    """Makes the devices that an unpickler builds exist here.

    It steps into the calls of `torch.device`. A stand-in for the class would end up in the result
    wherever a pickle holds the class itself.
    """

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Other code that calls the class, such as a __setstate__, names it. An unpickler does not.
        if func is torch.device and "device" not in sys._getframe(1).f_code.co_names:
            return self._placement.follow(result, always=False)
        return result


_FollowingDevice = torch.device  # stored pickles may name it


class IdReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> str:
        return name

    def persistent_load(self, pid: Any) -> Any:
        return pid


@contextlib.contextmanager
def placing_wrappers(placement: Placement) -> Iterator[None]:
    """Places the tensors that have no storage, for which torch asks its own `map_location`."""
    state = torch.serialization._serialization_tls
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
    """Moves the device values in plain containers, for torch's unpicklers, which have no hook."""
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
