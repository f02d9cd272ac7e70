"""The context for a pickle that carries each storage inline, ahead of its users.

Nothing here can tell for certain when a dump has ended, so no value depends on that. A storage is
read when the pickler asks for its handle, and a pickler asks once for each object in its memo.
"""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
import types
import weakref
from typing import Any

import torch

from .._compat import _torch
from .._wire import marks, session
from .._wire import tensors as wire
from .._wire.objects import same
from ..pickling.pickler import RuleContext
from ..pickling.rules import Rule
from ..pickling.rules.context import SESSION, Call, Context, Description, Later, Reduced
from ..pickling.rules.objects import overrides
from ..pickling.rules.tensors import check_reach
from ..pickling.walk import walk
from ..tensors.views import View
from ..transfer.buffers import copy_of
from . import chunks
from .prefetch import Prefetcher
from .registry import forwarding_reducer

_BUFFER_BYTES = 1024  # smaller storages are not worth a buffer of their own
_TRUSTED_PACKAGES = frozenset(("torch", "numpy", "fastmove", *sys.stdlib_module_names))
HOLDERS = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)

# By the id of their storage, which they keep alive. Only a pickler's memo owns a handle.
Handles = dict[int, weakref.ref["Handle"]]


class _Classes:
    """What has been worked out about classes, as of one state of the marks."""

    def __init__(self) -> None:
        self.marks_made = marks.made
        self.rules: dict[type, Rule | None] = {}
        self.with_user_code: dict[type, bool] = {}
        self.settled: set[type] = set()  # in copyreg's table, or never to be


class Ledger:
    """What is known about one pickler. It lives in that pickler's memo, and goes with it.

    It unpickles as the identity function, so `(ledger, (value,))` shows it to a pickler just before
    a value. If it is then reduced a second time, this is another pickler, or one with a new memo.
    """

    viewer: weakref.ref[Viewer] | None = None  # which the memo owns, or they would form a cycle

    def __init__(self, written: Handles | None = None) -> None:
        self.times_reduced = 0
        self.reads_copyreg = False
        self._start(written)

    def _start(self, written: Handles | None = None) -> None:
        self.written = {} if written is None else written
        self.choice = chunks.Choice()
        self.walked: dict[int, object] = {}
        self.prefetcher = Prefetcher()
        self.classes = _Classes()
        self.views: dict[Description, tuple[tuple[Any, ...], int]] = {}  # encoded view, and reach

    def forget(self) -> None:
        self._start()

    def __call__(self, value: object) -> object:
        return value

    def __reduce__(self) -> Reduced:
        self.times_reduced += 1
        if self.times_reduced > 1:
            self.forget()
        return same, (same,)


class Viewer:
    """Unpickles as `wire.view`, by way of the ledger. The ledger must be saved before any handle,
    and a pickler saves a call's function before its arguments. The memo makes that a one-time
    cost."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, ledger.viewer = ledger, weakref.ref(self)

    def __call__(self, *arguments: Any) -> torch.Tensor:
        return wire.view(*arguments)

    def __reduce_ex__(self, protocol: Any) -> Reduced:
        return self._ledger, (wire.view,)


class Handle:
    """What a pickler memoizes for a storage. A memo can outlive its dump, so the storage itself
    would not do: a later dump of a new view would get the old values.

    The ledger always goes first, and drops whatever was learnt or copied for another pickler.
    """

    __slots__ = ("__weakref__", "_context", "_is_new", "_storage", "_written")

    def __init__(self, storage: torch.UntypedStorage, context: InlineContext) -> None:
        self._storage = storage
        self._context = context
        self._is_new = True
        self._written: tuple[int, bytes] | None = None  # no copy: the memo has these bytes

    def __reduce_ex__(self, protocol: Any = None) -> Reduced:
        """Reads the storage now. A large one goes in chunks if the pickler takes them and has not
        written it before. Any other goes whole."""
        storage, ledger = self._storage, self._context.ledger
        location, size = _name_of(storage.device), storage.nbytes()
        suits_chunks = size >= chunks.LEAST_BYTES and self._context.protocol >= 5
        if not suits_chunks or location == "meta" or _alive(ledger.written, id(storage)):
            return self._whole(location)
        if probe := ledger.choice.find_out():
            return probe, (Later(self.__reduce_ex__),)
        if not ledger.choice.takes_chunks:
            return self._whole(location)
        self._is_new, ledger.written[id(storage)] = False, weakref.ref(self)
        parts = ledger.prefetcher.stream(storage, size, chunks.CHUNK_BYTES)
        chunked = chunks.Chunked(parts, self._context.checksum, ledger.choice)
        return self._awaited(chunked.reduce(location, size))

    def _whole(self, location: str) -> Reduced:
        """The storage as one value. It is a copy, or the checksum might not match what is read."""
        context, key = self._context, id(self._storage)
        take = copy_of if location == "cpu" else context.ledger.prefetcher.take
        data, crc = take(self._storage)
        size = self._storage.nbytes() if location == "meta" else len(data)
        self._written = earlier = None
        if self._is_new:
            self._is_new = False
            # Under an earlier root, or in an earlier dump. If nothing has changed, they share.
            earlier = _alive(context.ledger.written, key)
            if earlier is not None and earlier._written == (size, data):
                return same, (earlier,)
            self._written = size, data
            context.ledger.written[key] = weakref.ref(self)
        as_buffer = context.protocol >= 5 and len(data) >= _BUFFER_BYTES
        contents = pickle.PickleBuffer(data) if as_buffer else data
        arguments = SESSION, location, size, contents, crc if context.checksum else None
        if earlier is not None and earlier._written is None:  # its chunks are gone from this side
            return session.shared, (SESSION, earlier, Call(session.storage, *arguments))
        return self._awaited((session.storage, arguments))

    def _awaited(self, reduced: Reduced) -> Reduced:
        if self._context.awaits_uploads:
            return reduced
        return session.finish, (SESSION, Call(reduced[0], *reduced[1]))


@functools.cache
def _name_of(device: torch.device) -> str:
    """One string object for each device, so that a pickler's memo writes the name only once."""
    return sys.intern(str(device))


def _alive(handles: Handles, key: int) -> Handle | None:
    reference = handles.get(key)
    return reference() if reference else None


class InlineContext(RuleContext):
    """The context of a dump whose storages are inline. Tensors and storages pass through the
    pickler's own memo, so identity holds across the whole pickle, not only within one root."""

    # Whether the pickle waits for all its uploads at the end. If not, it waits for each.
    awaits_uploads = True

    def __init__(self, protocol: int, pickle_module: Any, checksum: bool, ledger: Ledger) -> None:
        super().__init__(protocol, pickle_module)
        self.checksum = checksum
        self._handles: Handles = {}
        self.use(ledger)

    def use(self, ledger: Ledger) -> None:
        if ledger.classes.marks_made != marks.made:  # between two dumps of one pickler
            ledger.classes, ledger.walked = _Classes(), {}
        if ledger.choice.takes_chunks:  # asked anew for each root: `fast` may have been set since
            ledger.choice.takes_chunks = None
        self.ledger, self._classes = ledger, ledger.classes

    def discover(self, root: object) -> list[Any]:
        """The objects below this one that are new. The prefetcher learns of their storages."""
        found = walk(root, self.ledger.walked)
        if not torch.cuda.is_initialized():
            return found
        unwatched = set(filter(_has_unwatched_code, set(map(type, found))))
        for obj in found:
            if type(obj) in unwatched:
                self.ledger.prefetcher.expect_barrier()
            elif issubclass(type(obj), HOLDERS):
                storage = _storage_of(obj)
                if storage is not None and _name_of(storage.device).startswith("cuda"):
                    self.ledger.prefetcher.expect(storage)
        return found

    def rule_for(self, cls: type) -> Rule | None:
        rules = self._classes.rules
        if cls not in rules:
            rule = super().rule_for(cls)
            watched = self.has_user_code(cls) and not overrides(cls, object, "__reduce_ex__")
            rules[cls] = _watch if rule is None and watched else rule
        return rules[cls]

    def stock_reduce(self, obj: object) -> Any:
        if not self.has_user_code(type(obj)):
            return self._ask(obj)
        reduced = self.ledger.prefetcher.watch(lambda: self._ask(obj))
        self.discover(reduced)  # it may hold tensors that did not exist before
        return reduced

    def _ask(self, obj: object) -> Any:
        return obj.__reduce_ex__(self.protocol)

    def has_user_code(self, cls: type) -> bool:
        known = self._classes.with_user_code
        if cls not in known:
            methods = "__getstate__", "__reduce__", "__reduce_ex__"
            known[cls] = any(_is_users(getattr(cls, name, None)) for name in methods)
        return known[cls]

    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        ledger = self.ledger
        known = ledger.views.get(description)
        if known is None:
            view = View(*description)
            known = ledger.views[description] = view.encode(), view.reach()
        if known[1] > storage.nbytes():
            check_reach(storage, description)
        viewer = (ledger.viewer and ledger.viewer()) or Viewer(ledger)
        return viewer, (self._handle(storage), known[0])

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        return self.ledger, (self._handle(storage),)

    def handle(self, storage: torch.UntypedStorage) -> object:
        return Call(self.ledger, self._handle(storage))

    def _handle(self, storage: torch.UntypedStorage) -> Handle:
        handle = _alive(self._handles, id(storage))
        if handle is None:
            handle = Handle(storage, self)
            self._handles[id(storage)] = weakref.ref(handle)
        return handle


def _watch(obj: object, context: Context) -> Any:
    return context.stock_reduce(obj)


def _is_users(method: object) -> bool:
    if method is None or isinstance(method, (types.MethodDescriptorType, types.BuiltinMethodType)):
        return False
    return str(getattr(method, "__module__", "")).partition(".")[0] not in _TRUSTED_PACKAGES


def _has_unwatched_code(cls: type) -> bool:
    """Whether a pickler calls a user's code for this class without passing through a rule."""
    reducer = copyreg.dispatch_table.get(cls, forwarding_reducer)  # type: ignore[attr-defined]
    return _is_users(reducer) or _is_users(cls.__reduce_ex__)


def _storage_of(obj: Any) -> torch.UntypedStorage | None:
    if not isinstance(obj, torch.Tensor):
        return getattr(obj, "_untyped_storage", obj)
    try:
        if type(obj) in (torch.Tensor, torch.nn.Parameter):
            return obj.untyped_storage()
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        with _torch.without_subclasses():
            return obj.untyped_storage()
    except RuntimeError:  # a sparse tensor, for one, has none
        return None
