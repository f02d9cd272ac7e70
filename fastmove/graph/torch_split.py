"""Splitting an object as `torch.save` does, into a graph that refers to storages by key."""

from __future__ import annotations

import pickle
from typing import Any

import torch
from torch._utils import (
    _rebuild_meta_tensor_no_storage,
    _rebuild_parameter,
    _rebuild_tensor_v2,
    _rebuild_tensor_v3,
)

from .._wire import session
from ..transfer.placement import META
from ..transfer.views import CONJUGATE, NEGATIVE, PARAMETER, REQUIRES_GRAD
from .context import SESSION, Call, Description, Reduced
from .split import Splitter

_CLASSES = {
    dtype: getattr(torch, name)
    for dtype, name in torch.storage._dtype_to_storage_type_map().items()
}


class _Id(list[Any]):
    """Marks the fields of a persistent id."""


class TorchSplitter(Splitter):
    """Tensors and plain containers name only torch's own functions."""

    for_torch = True

    def __init__(self, protocol: int, pickle_module: Any) -> None:
        super().__init__(protocol, pickle_module)
        # torch's reader gives a key the dtype with which it first meets it.
        self._ids: dict[torch.UntypedStorage, tuple[_Id, torch.dtype | None, int]] = {}
        self._locations: dict[torch.device, str] = {}
        self._shapes: list[tuple[int, tuple[int, ...], tuple[int, ...]]] = []

    def graph(self, obj: object) -> bytes:
        special = {_Id: tuple, torch.UntypedStorage: self._untyped, torch.TypedStorage: self._typed}

        def persistent_id(value: object) -> Any:
            if type(value) in special:
                return special[type(value)](value)  # type: ignore[operator]
            return None

        self.persistent_id = persistent_id
        try:
            graph = b"".join(self.split(obj))
        finally:
            del self.persistent_id  # a cycle would keep the storages alive
        if self.table.sizes != [size for _, _, size in self._ids.values()]:
            raise pickle.PicklingError("a storage was resized while the object was being pickled")
        return graph

    def _declare(
        self, storage: torch.UntypedStorage, dtype: torch.dtype | None
    ) -> tuple[_Id, torch.dtype | None, int]:
        known = self._ids.get(storage)
        if known is None:
            size, device = storage.nbytes(), storage.device
            location = self._locations.get(device) or self._locations.setdefault(
                device, str(device)
            )
            if dtype is None or dtype not in _CLASSES or size % dtype.itemsize:
                cls, count, dtype = torch.UntypedStorage, size, None
            else:
                cls, count = _CLASSES[dtype], size // dtype.itemsize
            fields = _Id(("storage", cls, str(self.number(storage)), location, count))
            known = self._ids[storage] = fields, dtype, size
        return known

    def _untyped(self, storage: torch.UntypedStorage) -> Any:
        return None if storage.device.type == "meta" else tuple(self._declare(storage, None)[0])

    def _typed(self, typed: torch.TypedStorage) -> Any:
        if typed._untyped_storage.device.type == "meta":
            return None
        fields, dtype, _ = self._declare(typed._untyped_storage, typed.dtype)
        return tuple(fields) if dtype is typed.dtype else None  # else its rule rewraps it

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        """Only a meta storage, which has no record, gets here."""
        return session.storage, (SESSION, "meta", storage.nbytes(), None, None)

    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        dtype, size, stride, offset, flags = description
        number = self.view_number(storage, description)
        if number == len(self._shapes):  # shared, so that the memo writes each shape once
            self._shapes.append((offset, tuple(size), stride))
        shape = self._shapes[number]
        requires_grad = bool(flags & REQUIRES_GRAD)
        own_grad = requires_grad and not flags & PARAMETER

        function: Any
        arguments: tuple[Any, ...]
        if storage.device == META:
            function, arguments = _rebuild_meta_tensor_no_storage, (dtype, *shape[1:], own_grad)
        else:
            fields, declared, _ = self._declare(storage, dtype)
            if dtype is declared:
                function, arguments = _rebuild_tensor_v2, (fields, *shape, own_grad, None)
            else:
                function, arguments = _rebuild_tensor_v3, (fields, *shape, False, None, dtype)
            if flags & (CONJUGATE | NEGATIVE):
                bits = ("conj", CONJUGATE), ("neg", NEGATIVE)
                arguments += ({name: True for name, bit in bits if flags & bit},)
        if flags & PARAMETER:
            return _rebuild_parameter, (Call(function, *arguments), requires_grad, None)
        if own_grad and function is _rebuild_tensor_v3:  # which fails if it is told itself
            state = {"requires_grad": True}
            return torch._tensor._rebuild_from_type_v2, (function, torch.Tensor, arguments, state)
        return function, arguments
