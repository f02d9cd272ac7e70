"""What a checkpoint's pickle says about its storages, learnt without running it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..tensors.table import Table
from ..tensors.views import REQUIRES_GRAD, View
from ..transfer.engine import scan_pickle

_STORAGE_DTYPES = {
    "UntypedStorage": torch.uint8,
    **{name: dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()},
}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def storage_dtype(name: str) -> torch.dtype | None:
    """The dtype behind the name of a storage class."""
    return _STORAGE_DTYPES.get(name)


@dataclass
class Scan:
    end: int  # 0 if the pickle is cut or malformed
    plain: bool  # see csrc/scan.h
    globals: set[str]  # the storage classes and dtypes that it names
    keys: list[str]
    table: Table  # if plain, with each tensor in the order in which it is rebuilt


def scan(graph: bytes) -> Scan:
    end, plain, kinds, keys, locations, counts, views, storages, view_numbers = scan_pickle(graph)
    names = {*kinds, *(view[1] for view in views)} - {""}
    dtypes = {kind: storage_dtype(kind.rpartition("\n")[2]) for kind in set(kinds)}
    if None in dtypes.values():
        return Scan(end, False, set(), [], Table())
    widths = {kind: dtype.itemsize for kind, dtype in dtypes.items() if dtype}
    table = Table([count * widths[kind] for kind, count in zip(kinds, counts)], locations)
    table.tensor_storages, table.tensor_views = storages, view_numbers
    for kind, name, size, stride, offset, requires_grad in views:
        dtype = vars(torch).get(name.rpartition("\n")[2]) if name else dtypes[kind]
        if not isinstance(dtype, torch.dtype) or dtype in _QUANTIZED:
            plain, dtype, size, stride, offset = False, torch.uint8, (0,), (1,), 0  # not checked
        flags = REQUIRES_GRAD if requires_grad else 0
        table.views.append(View(dtype, tuple(size), tuple(stride), offset, flags))
    return Scan(end, plain, {name.replace("\n", ".") for name in names}, keys, table)
