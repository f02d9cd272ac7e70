"""Applying fastmove's placement to pickles that torch or a stock pickler wrote."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat import _torch
from .._wire import session
from .._wire.tensors import typed_storage
from ..errors import cut_short, damaged
from ..reading.contents import LoadOptions
from ..tensors.placement import Placement
from .foreign import Foreign
from .opcodes.scan import StorageId
from .unpickler import unpickler_for

# How a pickle ends a call such as torch.device("npu", 0), unless it is for the CPU. The class may
# come from the memo, so other calls match too, which only costs time.
_NOTES = rb"(?:\x94|q.|r.{4}|p\d{1,10}\n|\x95.{8}){0,3}"  # entries in the memo, and frames
_DEVICE_CALL = re.compile(
    rb"[\x8cUXVhj](?:"  # the name: first any of its opcodes, which a search finds quickly
    rb"(?<=h).|(?<=j).{4}"  # from the memo
    rb"|(?:(?<=[\x8cU]).|(?<=X).\0\0\0|(?<=V))(?!cpu|latin1)[a-z][\w:]{0,40}\n?)"  # or spelt out
    rb"%b(?:[\x85t]|(?:K.|I\d{1,4}\n)%b[\x86t])%bR" % ((_NOTES,) * 3),  # an index, and the call
    re.DOTALL,
)
_SEARCHED_BYTES = 2 << 20  # searching a longer pickle costs more than it saves


class Substitutes:
    """What replaces a few globals during one load, in which uploads are batched."""

    def __init__(self, placement: Placement, data: bytes | memoryview | None = None) -> None:
        """`data` is the pickle, if it is at hand."""
        self._placement = placement
        self._data = data
        self._foreign = Foreign()
        self._session = session.Session()
        self._until_loaded = contextlib.ExitStack()
        self._follows_devices = False
        self._unpickling: set[FrameType] = set()  # the stack when torch.device was looked up
        self._names_only = LoadOptions(placement, find_class=lambda _, name: name)

    def find_class(self, find: Callable[[str, str], Any], module: str, name: str) -> Any:
        found = self._foreign.find_class(find, module, name)
        if found is _torch.load_from_bytes:
            return self._load_storage
        if found is torch.device:  # see `_FollowingDevices._is_unpickler`
            self._unpickling.update(frame for frame, _ in traceback.walk_stack(sys._getframe()))
            self._follow_devices()
        return found

    def _follow_devices(self) -> None:
        """Starts placing the `torch.device` objects that the pickle builds. That takes a mode which
        slows every call of torch, so it starts late, and only if the pickle may name another device
        than the CPU."""
        if not self._follows_devices:
            self._follows_devices = True
            data = self._data
            if data is None or len(data) > _SEARCHED_BYTES or _DEVICE_CALL.search(data):
                mode = _FollowingDevices(self._placement, self._unpickling)
                self._until_loaded.enter_context(mode)

    def _load_storage(self, data: bytes) -> Any:
        """Loads a storage as stock pickle writes it, which is as a whole legacy torch file."""
        file = io.BytesIO(data)
        unpickler = unpickler_for(file, self._names_only, None, tuple)
        # The fourth of its five pickles is the storage's persistent id.
        parts = [unpickler.load() for _ in range(5)]
        try:
            _, dtype, location, size = StorageId.parse(parts[3][:5])
        except ValueError as error:
            raise damaged("the pickle", str(error)) from None
        contents = memoryview(data)[file.tell() + 8 :]  # past the count of its elements
        if location != "meta" and len(contents) < size:
            raise cut_short("the pickle", "a storage", size, len(contents))
        storage = session.storage(self._session, location, size, contents[:size], None)
        return typed_storage(storage, dtype)

    def run(self, load: Callable[[], Any], weights_only: bool = False) -> Any:
        """Calls an unpickler's `load`, and completes its result. torch's restricted unpickler never
        asks `find_class`, so with `weights_only` the pickle is searched for `torch.device`."""
        with self._placement, _placing_wrappers(self._placement), self._until_loaded:
            self._until_loaded.callback(self._unpickling.clear)  # frames keep their locals alive
            if weights_only and (self._data is None or re.search(b"torch\ndevice\n", self._data)):
                self._follow_devices()
            result = load()
        self._session.uploads.finish()
        return self._foreign.finished(result)


class _FollowingDevices(TorchFunctionMode):
    """Makes the devices that an unpickler builds exist here.

    The mode intercepts the calls of `torch.device`. A stand-in from `find_class` would be simpler,
    but would end up in the result wherever a pickle holds the class itself.
    """

    def __init__(self, placement: Placement, unpickling: set[FrameType]) -> None:
        super().__init__()
        self._placement, self._unpickling = placement, unpickling

    def _is_unpickler(self, caller: FrameType) -> bool:
        """Whether a call comes from the pickle, and not from code that the pickle has set off.

        The C unpickler has no frame, so its calls come from the frame that started it, which was
        already running when the class was looked up. A `__setstate__` or a reduce function starts
        later. The unpicklers in Python, pickle's and torch's, each call from one method.
        """
        code = caller.f_code
        is_pythons = (
            code.co_name == "load_reduce" or code is _torch.RestrictedUnpickler.load.__code__
        )
        return is_pythons or caller in self._unpickling

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.device or not self._is_unpickler(sys._getframe(1)):
            return func(*args, **(kwargs or {}))
        is_named = [*map(type, args)] in ([str], [str, int]) and not kwargs
        name = ":".join(map(str, args)) if is_named else str(func(*args, **(kwargs or {})))
        return self._placement.follow(name, always=False)


@contextlib.contextmanager
def _placing_wrappers(placement: Placement) -> Iterator[None]:
    """Places the tensors that have no storage, for which torch asks its own `map_location`."""
    state = _torch.serialization_state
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
