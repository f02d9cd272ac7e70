"""zlib's CRC-32 at memory speed, for Python and for the engine's threads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable

from zlib_ng import zlib_ng
from zlib_ng.zlib_ng import crc32

from ..errors import warn
from .extension import core

__all__ = ["combined", "crc32", "engine_crc"]


def combined(crcs: Iterable[int], sizes: Iterable[int]) -> int:
    """The CRC of several runs of bytes, joined."""
    total = 0
    for crc, size in zip(crcs, sizes):
        total = zlib_ng.crc32_combine(total, crc, size)
    return total


@functools.cache
def engine_crc() -> core.Crc32:
    """The C functions inside the zlib-ng package, which its wheels export."""
    try:
        library = ctypes.CDLL(zlib_ng.__file__)
        functions = library.zng_crc32_z, library.zng_crc32_combine
    except AttributeError:
        warn(
            "this build of zlib-ng hides its CRC functions, so fastmove uses the system's zlib, "
            "which is slower. Install zlib-ng from its wheel."
        )
        library = ctypes.CDLL("libz.so.1")
        functions = library.crc32_z, library.crc32_combine64
    return core.Crc32(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))
