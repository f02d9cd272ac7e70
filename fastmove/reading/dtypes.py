"""The `dtype` of a load: in the table before the bytes move, and else in the loaded object."""

from __future__ import annotations

import contextlib
from collections.abc import Container
from typing import Any

import torch

from .._compat import _torch
from ..pickling.walk import walk
from ..tensors.table import Table
from ..tensors.views import View, signs_of
from .casts import copy_overflows, has_overflowed
from .optimizer_state import optimizer_keys


def checked_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and can_convert(dtype)):
        return dtype
    kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
    raise kind(f"dtype is {dtype!r}. Pass a floating-point one, such as torch.bfloat16.")


def can_convert(dtype: torch.dtype) -> bool:
    """torch cannot convert its packed pairs of 4-bit numbers."""
    return dtype.is_floating_point and dtype is not torch.float4_e2m1fn_x2


def retyped(
    table: Table, dtype: torch.dtype, fixed: Container[int]
) -> tuple[Table, dict[int, torch.dtype]]:
    """The table after the conversion, and the old dtype of each storage that changes.

    A storage that is seen through several dtypes is left to `convert_in_place`. So is one with a
    tensor of no dimensions, which is converted only if it is a Parameter: the table may not know.
    """
    # A view that is to be left alone counts as having the new dtype already.
    owns = [v.dtype if v.size and can_convert(v.dtype) else dtype for v in table.views]
    seen: dict[int, torch.dtype] = {}
    for storage, own in zip(table.tensor_storages, map(owns.__getitem__, table.tensor_views)):
        if seen.setdefault(storage, own) != own:
            seen[storage] = dtype
    old = {storage: own for storage, own in seen.items() if own != dtype and storage not in fixed}
    sizes = [
        size // old[storage].itemsize * dtype.itemsize if storage in old else size
        for storage, size in enumerate(table.sizes)
    ]
    # Each view gets a twin in the new dtype, to which the tensors of a changed storage move.
    views = table.views + [view._replace(dtype=dtype) for view in table.views]
    numbers = [
        view + len(table.views) * (storage in old)
        for storage, view in zip(table.tensor_storages, table.tensor_views)
    ]
    return Table(sizes, table.locations, views, table.tensor_storages, numbers), old


def convert_in_place(
    root: object, dtype: torch.dtype, allocated: Container[int] | None
) -> list[object]:
    """Converts the tensors that are not yet in the dtype. Those that shared a storage still do.
    Returns the new storages, or sparse tensors, in which a finite value did not fit.

    A pickle that runs code may link its object to tensors that existed before, which must not
    change. For such a load, `allocated` has the keys of the storages that it made.
    """
    tensors, kept = tensors_and_optimizer_state(root)
    # What a wrapper is made of, such as a quantized weight's scales, is for it to convert.
    kept.update(map(id, _tensors_in([vars(tensor) for tensor in tensors if _is_wrapper(tensor)])))
    groups: dict[tuple[torch.UntypedStorage, torch.dtype], list[torch.Tensor]] = {}
    overflowed: list[object] = []
    with _torch.without_subclasses(), torch.no_grad():
        for tensor in tensors:
            if id(tensor) in kept or tensor.dtype == dtype or not can_convert(tensor.dtype):
                continue
            is_count = not (tensor.dim() or isinstance(tensor, torch.nn.Parameter))  # as a `step`
            if is_count or not (allocated is None or _lies_in(tensor, allocated)):
                continue
            if _is_wrapper(tensor) or tensor.is_nested or tensor.layout is not torch.strided:
                converted = tensor.to(dtype)
                if not _is_wrapper(tensor) and has_overflowed(*map(_values, (tensor, converted))):
                    overflowed.append(tensor)
                _swap_in(tensor, converted, _is_wrapper(tensor))
            else:
                groups.setdefault((tensor.untyped_storage(), tensor.dtype), []).append(tensor)
        while groups:  # one by one, so that each old storage is freed before the next is converted
            (storage, own), views = groups.popitem()
            old = View.contiguous(own, (storage.nbytes() // own.itemsize,)).over(storage)
            storage = (new := torch.empty_like(old, dtype=dtype)).untyped_storage()
            overflowed += [storage] if copy_overflows(old, new) else []
            for tensor in views:
                shape = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
                tensor.data = View(dtype, *shape, signs_of(tensor)).over(storage)
    return overflowed


def tensors_and_optimizer_state(root: object) -> tuple[list[torch.Tensor], set[int]]:
    """All the tensors in an object, and the ids of those that are an optimizer's state."""
    seen: dict[int, Any] = {}
    objects = walk(root, seen)
    dicts = [value for value in seen.values() if issubclass(type(value), dict)]
    tensors = []
    for obj in objects:
        if issubclass(type(obj), torch.Tensor):
            tensors.append(obj)
        else:
            with contextlib.suppress(Exception):  # it may have none, and a proxy's may fail
                dicts.append({**object.__getattribute__(obj, "__dict__")})
    parts = [dict.get(each, key) for each in dicts for key in optimizer_keys(dict.keys(each))]
    with _torch.without_subclasses():
        state = [tensor for tensor in _tensors_in(parts) if not tensor.requires_grad]
    return tensors, {id(tensor) for tensor in state if not isinstance(tensor, torch.nn.Parameter)}


def _tensors_in(root: object) -> list[torch.Tensor]:
    return [obj for obj in walk(root, {}) if issubclass(type(obj), torch.Tensor)]


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ != torch.Tensor.__torch_dispatch__


def _lies_in(tensor: torch.Tensor, allocated: Container[int]) -> bool:
    if _is_wrapper(tensor):
        parts = (part for part in _tensors_in(vars(tensor)) if not _is_wrapper(part))
        return any(_lies_in(part, allocated) for part in parts)
    # One that was saved on the meta device has no storage in the file.
    return tensor.is_meta or _torch.storage_key(_values(tensor).untyped_storage()) in allocated


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """The dense tensor in which a sparse or nested one keeps its elements."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def _swap_in(tensor: torch.Tensor, converted: torch.Tensor, is_wrapper: bool) -> None:
    """Gives a tensor the converted contents. It keeps its identity, class and attributes."""
    if not is_wrapper and type(tensor) is not torch.Tensor:
        converted = _torch.make_subclass(type(tensor), converted)
    for name, value in vars(tensor).items():
        vars(converted).setdefault(name, value)
    torch.utils.swap_tensors(tensor, converted.requires_grad_(tensor.requires_grad))
