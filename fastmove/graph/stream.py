"""The context for a pickle that carries each storage inline, ahead of its users."""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from .._wire import session
from .._wire import tensors as wire
from ..transfer import buffers
from ..transfer.views import View
from .context import SESSION, Call, Description, Reduced
from .explain import raise_explained
from .pickler import RuleContext, override_for
from .prefetch import Prefetcher
from .rules import Rule
from .rules.objects import overrides
from .rules.tensors import check_reach
from .walk import walk

_ALIAS_BYTES = 1024  # smaller storages are not worth a buffer of their own
_TRUSTED_PACKAGES = frozenset(("torch", "numpy", "fastmove", *sys.stdlib_module_names))


class StreamContext(RuleContext):
    """Tensors and storages pass through the pickler's own memo, so identity holds across the
    whole pickle and not only within one Relocatable."""

    def __init__(
        self, protocol: int, pickle_module: Any, checksum: bool, written: set[int]
    ) -> None:
        super().__init__(protocol, pickle_module)
        self._checksum = checksum
        self._prefetcher = Prefetcher(checksum, written)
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
            return obj.__reduce_ex__(self.protocol)
        reduced = self._prefetcher.watch(lambda: obj.__reduce_ex__(self.protocol))
        self.discover(reduced)  # it may hold tensors that did not exist before
        return reduced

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
        return wire.view, (storage, known[0])

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        device, size = storage.device, storage.nbytes()
        data: Any
        if device.type != "cpu":
            data, crc = self._prefetcher.take(storage)
            if self.protocol >= 5 and len(data) >= _ALIAS_BYTES:
                data = pickle.PickleBuffer(data)
        elif self.protocol >= 5 and size >= _ALIAS_BYTES:
            view, crc = buffers.alias(storage, self._checksum)
            data = pickle.PickleBuffer(view)
        else:
            ((data, crc),) = buffers.to_bytes([storage], self._checksum)
        location = sys.intern(str(device))  # so that the memo writes it once
        return session.storage, (SESSION, location, size, data, crc if self._checksum else None)


def dump_inline(
    pickler: Any, dump: Callable[[Any], None], obj: object, context: StreamContext
) -> None:
    """Runs one dump of a pickler that may have hooks of its own, which come first."""
    own = getattr(pickler, "reducer_override", None)
    rules = override_for(context, None, getattr(pickler, "dispatch_table", None))

    def both(value: object) -> Any:
        reduced = own(value) if own else NotImplemented
        return rules(value) if reduced is NotImplemented else reduced

    previous = vars(pickler).get("reducer_override")
    pickler.reducer_override = both if own else rules
    try:
        context.discover(obj)
        dump(Call(session.finish, SESSION, obj))
    except Exception as error:
        # With hooks that a second run would not have, it could blame the wrong object.
        if type(pickler).__module__.startswith("fastmove.") and not previous:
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
