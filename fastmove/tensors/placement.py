"""Which device each loaded storage goes to."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

import torch
from torch.serialization import default_restore_location

from .._compat import _torch
from ..errors import DeviceFallbackWarning, warn
from ..transfer import engine
from ..transfer.engine import CPU

META = torch.device("meta")
# torch can parse the name of a plug-in's device, such as npu:0, only if the plug-in is installed.
_DEVICE_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}(:[0-9]{1,4})?")

MapLocation = str | torch.device | dict[Any, Any] | Callable[[Any, str], Any] | None

_requested: ContextVar[MapLocation] = ContextVar("fastmove.map_location", default=None)
_active: ContextVar[Placement | None] = ContextVar("fastmove.placement", default=None)


class Route(NamedTuple):
    """A storage is allocated and filled on `device`, and then passed through `finish`, if any."""

    device: torch.device
    finish: Callable[[torch.UntypedStorage], torch.UntypedStorage] | None = None


@contextlib.contextmanager
def map_location(where: MapLocation) -> Iterator[None]:
    """Sets placement for loads that fastmove does not start, such as stock `pickle.loads`.

    `where` means what it means to `torch.load`. It applies to this thread or task only.
    """
    requested, active = _requested.set(_checked(where)), _active.set(None)
    try:
        yield
    finally:
        _active.reset(active)
        _requested.reset(requested)


def _checked(where: Any) -> MapLocation:
    if isinstance(where, bytes):
        return where.decode()
    if where is None or isinstance(where, (str, torch.device, dict)) or callable(where):
        return where
    raise TypeError(f"map_location is {where!r}. Pass a device or its name, a dict or a function.")


def active_placement() -> Placement | None:
    """The placement of the load that fastmove is running on this thread, if any."""
    return _active.get()


def placement_for(where: MapLocation = None) -> Placement:
    """A new load's placement. By default a nested load shares the outer's, and its one warning."""
    if where is None and (outer := _active.get()) is not None:
        return outer
    return Placement(_requested.get() if where is None else _checked(where))


class Placement:
    """The decisions of one load. A location is the name of the device that a storage was on."""

    def __init__(self, where: MapLocation) -> None:
        self.where = where
        self._routes: dict[str, Route] = {}
        self._landed: dict[str, torch.device] = {}
        self._warned = False
        # For a load that converts dtypes: the `storage_key` of each storage that it has allocated.
        self.allocated: set[int] | None = None
        self._tokens: list[Token[Placement | None]] = []

    def __enter__(self) -> Placement:
        self._tokens.append(_active.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._tokens.pop())

    def note(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Passes through a storage that this load has allocated."""
        if self.allocated is not None:
            self.allocated.add(_torch.storage_key(storage))
        return storage

    def route(self, location: str) -> Route:
        if location not in self._routes:
            self._routes[location] = self._decide(location)
        return self._routes[location]

    def device(self, location: str) -> torch.device:
        """Where the storages from this location end up."""
        device, finish = self.route(location)
        if finish and location not in self._landed:
            finish(torch.UntypedStorage())
        return self._landed.get(location, device)

    def follow(self, name: str, always: bool) -> torch.device:
        """A `torch.device` value, moved with the tensors if it is missing here or `always`."""
        try:
            value = torch.device(name)
        except RuntimeError:
            if not _DEVICE_NAME.fullmatch(name):
                raise
            value = None
        if value and (value.type in ("cpu", "meta") or (not always and _exists(value))):
            return value
        if ":" in name or (isinstance(self.where, dict) and name in self.where):
            return self.device(name)
        origin = next((each for each in self._routes if each.startswith(f"{name}:")), f"{name}:0")
        device = self.device(origin)
        if value is None or device.type != value.type:
            return device
        # With no index it means the current device, and only map_location overrides that.
        mapped = origin in self.where if isinstance(self.where, dict) else self.where is not None
        return device if mapped and device.index != current_index(device) else value

    def _decide(self, location: str) -> Route:
        where = self.where
        if location == "meta":
            return Route(META)
        if callable(where):
            return self._through_host(location, where)
        target = where.get(location) if isinstance(where, dict) else where
        if target is None:
            if location == "cpu":
                return Route(CPU)
            target = self._default(location)
        # torch checks the name, with its own errors, and fills in a missing index.
        if str(target).partition(":")[0] == "cuda":  # even an empty storage would make a context
            device = _torch.validate_device(str(target), "cuda")
        else:
            device = default_restore_location(torch.UntypedStorage(), str(target)).device
        if device == META or engine.ordinal(device) is not None:
            return Route(device)
        return self._through_host(location, lambda s, _: default_restore_location(s, str(target)))

    def _through_host(self, location: str, place: Callable[[Any, str], Any]) -> Route:
        def finish(storage: torch.UntypedStorage) -> torch.UntypedStorage:
            placed = place(storage, location)
            if placed is None:
                placed = default_restore_location(storage, self._default(location))
            self._landed[location] = placed.device
            return placed.untyped()

        return Route(CPU, finish)

    def _default(self, location: str) -> str:
        try:
            device = torch.device(location)
        except RuntimeError:
            if _is_registered(location) or not _DEVICE_NAME.fullmatch(location):
                return location  # for torch to place, or to refuse
            target = "cpu"
        else:
            if _exists(device):
                return location
            target = device.type if _exists(torch.device(device.type)) else "cpu"
        if not self._warned:
            self._warned = True
            where = "the CPU" if target == "cpu" else f"the current {target} device"
            warn(
                f"{location} does not exist here, so what was on it is loaded onto {where}. "
                "Pass map_location, or use fastmove.map_location(), to choose a device.",
                DeviceFallbackWarning,
            )
        return target


def current_index(device: torch.device) -> int:
    """The index of the current device of this device's type."""
    return getattr(torch.get_device_module(device), "current_device", int)()


def _is_registered(tag: str) -> bool:
    """Whether something given to `torch.serialization.register_package` takes it."""
    empty = torch.UntypedStorage()
    return any(restore(empty, tag) is not None for _, _, restore in _torch.packages)


def _exists(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return True
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "device_count") or not backend.is_available():
        return False
    if getattr(backend, "_is_in_bad_fork", bool)():  # its parent has used the device, so it cannot
        return False
    return (device.index or 0) < backend.device_count()
