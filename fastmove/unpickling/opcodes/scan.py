"""What a checkpoint's pickle says about its storages, learnt without running it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...tensors.table import Table
from ...tensors.views import REQUIRES_GRAD, View
from ...transfer.engine import scan_pickle
from . import pure_scan

TEXT_ID = "('storage', "  # protocol 0 has only the repr of a persistent id
_PREFIXES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "BFloat16": "bfloat16",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Bool": "bool",
    **{name: name.lower() for name in ("QInt8", "QUInt8", "QInt32", "QUInt4x2", "QUInt2x4")},
}
# The storage classes by which torch's format names a dtype. Newer dtypes have none.
STORAGE_CLASSES = {getattr(torch, d): f"{prefix}Storage" for prefix, d in _PREFIXES.items()}
_STORAGE_DTYPES = {"UntypedStorage": torch.uint8} | {v: k for k, v in STORAGE_CLASSES.items()}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def storage_dtype(name: str) -> torch.dtype | None:
    """The dtype behind the name of a storage class."""
    return _STORAGE_DTYPES.get(name)


class StorageId(NamedTuple):
    """A persistent id, by which torch's graphs refer to a storage."""

    key: str
    dtype: torch.dtype
    location: str
    size: int

    @staticmethod
    def parse(identifier: Any) -> StorageId:
        """Checks and reads an id, whose storage class may be real, torch's stand-in, or a name."""
        is_shaped = type(identifier) is tuple and len(identifier) == 5
        if not is_shaped or type(tag := _text(identifier[0])) is not str or tag != "storage":
            raise ValueError("its pickle refers to something other than a storage")
        _, cls, key, location, count = identifier
        if isinstance(cls, str):
            dtype = storage_dtype(cls.rpartition(".")[2])
        else:
            dtype = torch.uint8 if cls is torch.UntypedStorage else getattr(cls, "dtype", None)
        location = _text(location)
        if [*map(type, (key, dtype, location, count))] != [str, torch.dtype, str, int]:
            raise ValueError("its pickle describes a storage wrongly")
        assert dtype is not None
        return StorageId(key, dtype, location, count * dtype.itemsize)


def _text(value: Any) -> Any:
    return value.decode("ascii") if isinstance(value, bytes) else value


@dataclass
class Scan:
    end: int  # 0 if the pickle is cut, malformed or nested too deeply
    simple: bool = False  # csrc/scan.h explains this and the next
    only_calls_rebuild: bool = False
    globals: list[str] = field(default_factory=list)  # each as its module, a newline and its name
    keys: list[str] = field(default_factory=list)
    dtypes: list[torch.dtype] = field(default_factory=list)  # of the storages
    # If simple, with each tensor in the order in which it is rebuilt.
    table: Table = field(default_factory=Table)
    # The views that name their own dtype, and do not take their storage's.
    typed_views: set[int] = field(default_factory=set)


def scan(graph: bytes, is_legacy: bool = False) -> Scan:
    found = scan_pickle(graph, is_legacy) if scan_pickle else pure_scan.scan(graph)
    end, simple, only_calls, names, *columns = found
    kinds, keys, locations, counts, views, *tensors = columns
    dtypes: dict[str, Any] = {kind: storage_dtype(kind.rpartition("\n")[2]) for kind in set(kinds)}
    if None in dtypes.values():
        return Scan(end, globals=names)
    widths = {kind: dtype.itemsize for kind, dtype in dtypes.items()}
    table = Table([count * widths[kind] for kind, count in zip(kinds, counts)], locations)
    table.tensor_storages, table.tensor_views = tensors
    for kind, name, size, stride, offset, requires_grad in views:
        dtype = vars(torch).get(name.rpartition("\n")[2]) if name else dtypes[kind]
        if not isinstance(dtype, torch.dtype) or dtype in _QUANTIZED:
            simple, dtype, size, stride, offset = False, torch.uint8, (0,), (1,), 0  # not checked
        flags = REQUIRES_GRAD if requires_grad else 0
        table.views.append(View(dtype, tuple(size), tuple(stride), offset, flags))
    typed = {number for number, view in enumerate(views) if view[1]}
    stored = list(map(dtypes.__getitem__, kinds))
    return Scan(end, simple, only_calls, names, keys, stored, table, typed)
