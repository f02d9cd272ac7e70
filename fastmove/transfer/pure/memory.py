"""Between addresses and Python's buffers."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from .. import hold_storages

_WRITABLE, _CONTIGUOUS = 0x200, 0x98  # PyBUF_WRITE and PyBUF_ANY_CONTIGUOUS
_Buffer = ctypes.c_size_t * 16  # room for a Py_buffer, whose first field is the address


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    """A C API function with its own prototype, since those of `ctypes.pythonapi` are shared."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_get = _python_api("PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, _Buffer, ctypes.c_int)
_release = _python_api("PyBuffer_Release", None, _Buffer)
_view = _python_api(
    "PyMemoryView_FromMemory", ctypes.py_object, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_int
)


def address_of(buffer: Any) -> int:
    found = _Buffer()
    try:
        _get(buffer, found, _CONTIGUOUS)
        return found[0]
    finally:
        _release(found)


def view(address: int, size: int) -> memoryview:
    """A writable view of raw memory. The caller must keep the memory's owner alive."""
    return _view(address, size, _WRITABLE)


def Span(address: int, size: int, owner: object) -> Any:
    """Exports memory as a buffer, and keeps its owner alive."""
    span: Any = (ctypes.c_ubyte * size).from_address(address)
    span.owner = owner
    return span


class Lease:
    def __init__(self, size: int, options: object) -> None:
        self._storage = torch.UntypedStorage(max(size, 1), device="cpu")
        self.address = self._storage.data_ptr()


def new_bytes(size: int, options: object) -> tuple[bytes, int]:
    fresh = bytes(size)
    return fresh, address_of(fresh)


def copy_to(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))


def copy_out(storage: torch.UntypedStorage, fresh: bytes) -> None:
    def copy() -> None:
        origins = hold_storages.Origins([storage], [storage.data_ptr()], [len(fresh)])
        if fresh and not origins.addresses[0]:
            raise ValueError("a storage has a size but no memory")
        origins.check()
        ctypes.memmove(address_of(fresh), origins.addresses[0], len(fresh))
        origins.check()

    hold_storages.holding([storage], copy)
