"""The context for a pickle that carries each storage inline, ahead of its users."""

from __future__ import annotations

import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._wire import session
from .._wire import tensors as wire
from .._wire.objects import same
from ..transfer import buffers
from ..transfer.views import View
from .context import SESSION, Call, Description, Reduced
from .explain import raise_explained
from .pickler import Override, RuleContext, override_for
from .prefetch import Prefetcher
from .rules import Rule
from .rules.objects import overrides
from .rules.tensors import check_reach
from .walk import walk

_BUFFER_BYTES = 1024  # smaller storages are not worth a buffer of their own
_TRUSTED_PACKAGES = frozenset(("torch", "numpy", "fastmove", *sys.stdlib_module_names))


class _Contents(Call):
    """What a pickler memoizes for a storage. A memo can outlive its dump, so the storage itself
    would not do: a later dump of a new view would get the old values."""

    storage: torch.UntypedStorage  # held, so that its id stays its own


# Alive as long as some pickler's memo is. A storage that has not changed keeps its sharing.
_written: weakref.WeakValueDictionary[tuple[object, ...], _Contents] = weakref.WeakValueDictionary()


class StreamContext(RuleContext):
    """Tensors and storages pass through the pickler's own memo, so identity holds across the
    whole pickle and not only within one Relocatable."""

    def __init__(
        self, protocol: int, pickle_module: Any, checksum: bool, written: set[int]
    ) -> None:
        super().__init__(protocol, pickle_module)
        self._checksum = checksum
        self._prefetcher = Prefetcher(written)
        self._handles: dict[torch.UntypedStorage, _Contents] = {}
        self._seen: dict[int, object] = {}
        self._views: dict[Description, tuple[tuple[Any, ...], int]] = {}
        self._custom: dict[type, bool] = {}

    def discover(self, root: object) -> set[type]:
        """Hints at the device storages below an object, and returns the types met."""
        found = list(walk(root, self._seen))
        if torch.cuda.is_initialized():
            self._prefetcher.hint(s for obj in found for s in _device_storages(obj))
        return set(map(type, found))

    def rule_for(self, cls: type) -> Rule | None:
        rule = super().rule_for(cls)
        if (
            rule is None
            and self._has_user_code(cls)
            and not overrides(cls, object, "__reduce_ex__")
        ):
            return lambda obj, context: context.usual(obj)
        return rule

    def usual(self, obj: object) -> Any:
        if not self._has_user_code(type(obj)):
            return self._ask(obj)
        reduced = self._prefetcher.watch(lambda: self._ask(obj))
        self.discover(reduced)  # it may hold tensors that did not exist before
        return reduced

    def _ask(self, obj: object) -> Any:
        return obj.__reduce_ex__(self.protocol)

    def _has_user_code(self, cls: type) -> bool:
        if cls not in self._custom:
            methods = (
                getattr(cls, m, None) for m in ("__getstate__", "__reduce__", "__reduce_ex__")
            )
            self._custom[cls] = any(
                isinstance(method, types.FunctionType)
                and str(method.__module__).partition(".")[0] not in _TRUSTED_PACKAGES
                for method in methods
            )
        return self._custom[cls]

    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        known = self._views.get(description)
        if known is None:
            view = View(*description)
            known = self._views[description] = view.encode(), view.reach()
        if known[1] > storage.nbytes():
            check_reach(storage, description)
        return wire.view, (self.handle(storage), known[0])

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        return same, (self.handle(storage),)

    def handle(self, storage: torch.UntypedStorage) -> object:
        if storage not in self._handles:
            self._handles[storage] = self._read(storage)
        return self._handles[storage]

    def _read(self, storage: torch.UntypedStorage) -> _Contents:
        device, size = storage.device, storage.nbytes()
        as_buffer = self.protocol >= 5 and size >= _BUFFER_BYTES
        data: Any
        if device.type != "cpu":
            data, crc = self._prefetcher.take(storage)
        else:  # a copy: the pickler reads it later, and the checksum has to match what it reads
            data, crc = buffers.copy_of(storage)
        key = id(storage), size, crc, as_buffer, self._checksum
        contents = _written.get(key)
        if contents is None:
            location = sys.intern(str(device))  # so that the memo writes it once
            data = pickle.PickleBuffer(data) if as_buffer else data
            check = crc if self._checksum else None
            contents = _Contents(session.storage, SESSION, location, size, data, check)
            contents.storage = storage
            _written[key] = contents
        return contents


def dump_inline(
    pickler: Any,
    dump: Callable[[Any], None],
    obj: object,
    context: StreamContext,
    override: Override | None = None,
    table: Any = None,
) -> None:
    """Runs one dump. The pickler's own hooks come before the rules, and these two before those."""
    own = getattr(pickler, "reducer_override", None)
    rules = override_for(context, None, getattr(pickler, "dispatch_table", None))

    def by_table(value: object) -> Any:
        return table[type(value)](value) if type(value) in table else NotImplemented

    hooks = [hook for hook in (override, own, by_table if table else None, rules) if hook]

    def chained(value: object) -> Any:
        for hook in hooks:
            if (reduced := hook(value)) is not NotImplemented:
                break
        return reduced

    previous = vars(pickler).get("reducer_override")
    pickler.reducer_override = chained if len(hooks) > 1 else rules
    try:
        context.discover(obj)
        dump(Call(session.finish, SESSION, obj))
    except Exception as error:
        # With hooks that a second run would not have, it could blame the wrong object.
        if type(pickler).__module__.startswith("fastmove.") and not (previous or override or table):
            raise_explained(error, obj, context)
        raise
    finally:
        del pickler.reducer_override
        if previous:
            pickler.reducer_override = previous


def _device_storages(obj: Any) -> list[torch.UntypedStorage]:
    if type(obj) is torch.TypedStorage:
        obj = obj._untyped_storage
    if type(obj) is torch.UntypedStorage:
        return [obj] if obj.device.type == "cuda" else []
    if not issubclass(type(obj), torch.Tensor):
        return []
    if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return []
    with torch._C.DisableTorchFunctionSubclass():
        return [obj.untyped_storage()] if obj.is_cuda and obj.layout is torch.strided else []
