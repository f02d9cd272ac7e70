"""`patch_torch`: fastmove's engine behind `torch.save` and `torch.load`, with torch's contents."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat import _system, _torch
from ..checkpoint import Writer
from ..errors import CorruptDataError
from ..files import background
from ..files.names import identity_of, is_url, path_of
from ..formats.sniff import HEAD_BYTES, format_of
from ..formats.torchzip.reader import ZipReader
from ..formats.torchzip.splitters import LeftToTorch, StockSplitter
from ..loading import load
from ..tensors.placement import MapLocation, Placement

Function = Callable[..., Any]

_HOMES = (torch, torch.serialization)
_PICKLERS = ("pickle", "dill", "cloudpickle")

_lock = threading.RLock()
_patches: list[Patch] = []  # those that have not been undone
_installed: list[tuple[Any, str, Function, Function]] = []  # home, name, theirs, ours
_being_loaded: list[str | None] = []  # the path of each load that is under way
_system.unlock_in_child(_lock)


class Patch(contextlib.AbstractContextManager["Patch"]):
    """torch is patched for as long as any of these has not been undone."""

    def undo(self) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
            while _installed and not _patches:
                home, name, theirs, ours = _installed.pop()
                if getattr(home, name) is ours:  # someone's later wrapper stays
                    setattr(home, name, theirs)

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_torch() -> Patch:
    """Routes `torch.save` and `torch.load` through fastmove, for all threads, until the result's
    `undo()` or the end of its `with` block. Files hold what torch's own would."""
    with _lock:
        if not _patches:
            for name, stand_in in (("save", _save), ("load", _load)):
                routed = functools.cache(functools.partial(_routed, stand_in))
                for home in _HOMES:
                    theirs = getattr(home, name)
                    _installed.append((home, name, theirs, routed(theirs)))
                    setattr(home, name, routed(theirs))
        _patches.append(patch := Patch())
    return patch


patch_torch.__module__ = "fastmove"


def _routed(stand_in: Function, theirs: Function) -> Function:
    """A replacement for `theirs` that tries `stand_in` first. That takes `theirs` and then its
    arguments, and may raise LeftToTorch. A reference that outlives the patch just calls torch."""
    signature = inspect.signature(stand_in)
    # Somebody else's wrapper has to see each call, and may be changing its arguments.
    is_torchs = getattr(theirs, "__globals__", {}).get("__name__") == _torch.SERIALIZATION

    def can_take(args: Any, kwargs: Any) -> bool:
        try:
            signature.bind(theirs, *args, **kwargs)
        except TypeError:
            return False
        return is_torchs and any(ours is routed for *_, ours in _installed[:])

    @functools.wraps(theirs)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if can_take(args, kwargs):
            with contextlib.suppress(LeftToTorch):
                return stand_in(theirs, *args, **kwargs)
        return theirs(*args, **kwargs)

    return routed


def _save(
    theirs: Function,
    /,
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Stands in for `torch.save`, or raises LeftToTorch. If only torch can pickle the object, torch
    still writes through fastmove's target, so that a file is replaced atomically."""
    background.queue.wait_for(path := path_of(f))
    is_ours = (
        _use_new_zipfile_serialization
        and getattr(pickle_module, "__name__", "") in _PICKLERS
        and pickle_protocol in range(2, pickle.HIGHEST_PROTOCOL + 1)
    )
    if _torch.serialization_state.skip_data or not (
        is_ours and hasattr(f, "write") if path is None else _can_be_replaced(path)
    ):
        raise LeftToTorch
    writer = Writer(f, None, False, None, None, not _disable_byteorder_record)

    def write() -> None:
        if is_ours:
            with contextlib.suppress(LeftToTorch):
                return writer.write_object(obj, StockSplitter(pickle_protocol, pickle_module))
        with writer.target.opened() as file:  # torch writes, and the old file is as safe as ever
            layout = _use_new_zipfile_serialization, _disable_byteorder_record
            return theirs(obj, file, pickle_module, pickle_protocol, *layout)

    writer.run(write)


def _can_be_replaced(path: str) -> bool:
    """Whether a new file may be renamed to this path, where torch would write in place. Whoever has
    the old one open, as with a NamedTemporaryFile, would not see the new. An empty file is probably
    open in that way, if only in another process."""
    try:
        old = os.stat(path)
    except OSError:
        return not is_url(path) and os.path.isdir(os.path.dirname(path) or ".")
    with _lock:  # another thread's load has it open too, and needs the old file to stay whole
        is_held = identity_of(path) not in _being_loaded and _system.is_open_here(old)
    return bool(old.st_size) and not is_held


@contextlib.contextmanager
def _loading(path: str | None) -> Iterator[None]:
    name = path and identity_of(path)
    with _lock:
        _being_loaded.append(name)
    try:
        yield
    finally:
        with _lock:
            _being_loaded.remove(name)


class _TorchsPlacement(Placement):
    """A missing device is torch's error, and `torch.device` values stay as they are."""

    def follow(self, name: str, always: bool) -> torch.device:
        return torch.device(name)

    def _default(self, location: str) -> str:
        return location


class _DamagedError(CorruptDataError, RuntimeError):
    """Also a RuntimeError, which is what callers of torch.load catch for a damaged file."""


def _load(
    theirs: Function,
    /,
    f: Any,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str = "utf-8",
) -> Any:
    """Stands in for `torch.load` of a zip, and otherwise raises LeftToTorch."""
    background.queue.wait_for(path := path_of(f))
    is_known = map_location is None or isinstance(map_location, (str, torch.device, dict))
    try:
        with _loading(path), _TorchsPlacement(map_location):  # the load below adopts this one
            if not ((is_known or callable(map_location)) and _is_zip(f)):
                raise LeftToTorch
            how: dict[str, Any] = {} if encoding == "utf-8" else {"encoding": encoding}
            return load(f, None, pickle_module, weights_only=weights_only, mmap=mmap, **how)
    except CorruptDataError as error:
        raise _DamagedError(*error.args) from None


def _is_zip(f: Any) -> bool:
    try:
        if (path := path_of(f)) is not None:
            if not os.path.isfile(path) or path.endswith(".safetensors"):
                return False
            with open(path, "rb") as file:
                return format_of(file.read(HEAD_BYTES)) is ZipReader
        start = f.tell()
        f.seek(start)  # before anything is taken that could not be put back
        head = f.read(HEAD_BYTES)
        f.seek(start)
    except (OSError, AttributeError, ValueError):
        return False
    return isinstance(head, bytes) and format_of(head) is ZipReader
