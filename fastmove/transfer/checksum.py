"""zlib's CRC-32 at memory speed."""

from __future__ import annotations

from collections.abc import Iterable

from zlib_ng import zlib_ng
from zlib_ng.zlib_ng import crc32

__all__ = ["combined", "crc32"]


def combined(crcs: Iterable[int], sizes: Iterable[int]) -> int:
    """The CRC of several runs of bytes, joined."""
    total = 0
    for crc, size in zip(crcs, sizes):
        total = zlib_ng.crc32_combine(total, crc, size)
    return total
