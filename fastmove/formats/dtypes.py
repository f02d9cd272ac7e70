"""The `dtype` of a load: in the table before the bytes move, and else in the loaded object."""

from __future__ import annotations

import collections
import gc
from collections.abc import Container
from typing import Any

import torch

from .. import _torch
from ..pickling.walk import walk
from ..tensors.table import Table
from ..tensors.views import NEGATIVE, View


def checked_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and _is_float(dtype)):
        return dtype
    kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
    raise kind(f"dtype is {dtype!r}. Pass a floating-point one, such as torch.bfloat16.")


def _is_float(dtype: torch.dtype) -> bool:
    """torch cannot convert its packed pairs of 4-bit numbers."""
    return dtype.is_floating_point and dtype is not torch.float4_e2m1fn_x2


def retyped(
    table: Table, dtype: torch.dtype, fixed: Container[int]
) -> tuple[Table, dict[int, torch.dtype]]:
    """The table after the conversion, and the old dtype of each storage that changes. One that is
    seen through several dtypes stays as it is."""
    seen: dict[int, set[torch.dtype]] = {}
    for storage, view in zip(table.tensor_storages, table.tensor_views):
        seen.setdefault(storage, set()).add(table.views[view].dtype)
    old = {
        storage: own
        for storage, (own, *others) in seen.items()
        if _is_float(own) and own != dtype and not others and storage not in fixed
    }
    sizes = [
        size // old[storage].itemsize * dtype.itemsize if storage in old else size
        for storage, size in enumerate(table.sizes)
    ]
    views = table.views + [view._replace(dtype=dtype) for view in table.views]
    numbers = [
        view + len(table.views) * (storage in old)
        for storage, view in zip(table.tensor_storages, table.tensor_views)
    ]
    return Table(sizes, table.locations, views, table.tensor_storages, numbers), old


def objects_in(root: object, seen: dict[int, object]) -> list[Any]:
    """Like `walk`, with the attributes of ordered dicts."""
    found = walk(root, seen)
    ordered = [value for value in seen.values() if type(value) is collections.OrderedDict]
    return found + walk(list(map(vars, ordered)), seen)


def live_tensors() -> dict[int, object]:
    """A pickle that runs code may link its object to these, and they are not ours to change."""
    return {id(obj): obj for obj in gc.get_objects() if issubclass(type(obj), torch.Tensor)}


def convert_in_place(root: object, dtype: torch.dtype, others: dict[int, object]) -> None:
    """Converts the tensors that are not yet in the dtype. Those that shared a storage still do."""
    found = objects_in(root, others)
    tensors = [obj for obj in found if issubclass(type(obj), torch.Tensor)]
    wrappers = [t for t in tensors if type(t).__torch_dispatch__ != torch.Tensor.__torch_dispatch__]
    # What a wrapper is made of, such as a quantized weight's scales, is for it to convert.
    inner = set(map(id, walk(list(map(vars, wrappers)), {})))
    groups: dict[tuple[torch.UntypedStorage, torch.dtype], list[torch.Tensor]] = {}
    with _torch.without_subclasses(), torch.no_grad():
        for tensor in tensors:
            if id(tensor) in inner or tensor.dtype == dtype or not _is_float(tensor.dtype):
                continue
            is_wrapper = type(tensor).__torch_dispatch__ != torch.Tensor.__torch_dispatch__
            if is_wrapper or tensor.is_nested or tensor.layout is not torch.strided:
                _replace(tensor, tensor.to(dtype), is_wrapper)
            else:
                groups.setdefault((tensor.untyped_storage(), tensor.dtype), []).append(tensor)
        while groups:  # one by one, so that each old storage is freed before the next is converted
            (storage, own), views = groups.popitem()
            whole = View.contiguous(own, (storage.nbytes() // own.itemsize,))
            storage = whole.over(storage).to(dtype).untyped_storage()
            for tensor in views:
                shape = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
                tensor.data = View(dtype, *shape, NEGATIVE * tensor.is_neg()).over(storage)


def _replace(tensor: torch.Tensor, converted: torch.Tensor, is_wrapper: bool) -> None:
    if not is_wrapper and type(tensor) is not torch.Tensor:
        converted = _torch.make_subclass(type(tensor), converted)
    for name, value in vars(tensor).items():
        vars(converted).setdefault(name, value)
    torch.utils.swap_tensors(tensor, converted.requires_grad_(tensor.requires_grad))
