"""The engine in Python, for where there is no extension. `_core.pyi` has the interface.

It reports that there is no driver. So torch makes all copies to and from devices, only host memory
arrives here, and nobody asks for `Capture`, `Uploader` or `any_pinned`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..checksum import crc32
from .memory import Lease, Span, address_of, copy_out, copy_to, new_bytes
from .pipeline import move

__all__ = ["Lease", "Span", "address_of", "copy_out", "copy_to", "move", "new_bytes"]

NAME, MAX_THREADS = "pure", 1
FILE_BITS = None  # it reads one file at a time
PRECISIONS = ()  # and torch makes all conversions
bare = None  # the Python path for bare tensors does all the work
scan = None  # unpickling/opcodes/pure_scan.py takes its place


class Options(NamedTuple):
    chunk_bytes: int
    threads: int
    use_kernel: bool
    huge_pages: bool
    direct_io: bool | None


class Warming:
    """There is no second thread to get memory ready."""

    def __init__(self, address: int, size: int, owner: object, options: Options) -> None:
        pass


class HeapWarming:
    def __init__(self, size: int) -> None:
        pass


def only_for(types: tuple[type, ...], hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: hook(value) if type(value) in types else None


def crc() -> Callable[[memoryview, int], int]:
    return crc32


def driver_info() -> tuple[str, int]:
    return "the pure engine does not use it", 0


def copy_counts() -> tuple[int, int, int]:
    return 0, 0, 0


def latest_refusal() -> str:
    return ""


def empty_pool() -> None:
    """There is no pool: a lease's memory is freed with it."""


def pool_usage() -> tuple[int, int, int]:
    return 0, 0, 0
