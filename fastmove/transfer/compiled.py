"""The compiled engine. Importing it fails if the extension is missing or stale."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from pathlib import Path

from zlib_ng import zlib_ng

from ..errors import warn

NAME, MAX_THREADS = "compiled", 256

_ROOT = Path(__file__).parents[2]
_CURE = (
    "In a checkout, build it with `pip install -e .`, or run from another folder to use an "
    "installed copy. Otherwise reinstall fastmove, or set FASTMOVE_PURE=1 for the slower engine "
    "that needs no extension."
)

try:
    from .._core import *  # noqa: F403
    from .._core import SOURCE_HASH, Crc32
except ImportError as error:
    raise ImportError(f"fastmove's extension is not built in {_ROOT} ({error}). {_CURE}") from error


def _source_hash() -> str:
    """The hash that CMakeLists.txt compiles in."""
    sources = (p for p in (_ROOT / "csrc").rglob("*") if p.suffix in (".cpp", ".h", ".ptx"))
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return hashlib.sha256(";".join(digests).encode()).hexdigest()


if (_ROOT / "csrc" / "pipeline.cpp").exists() and _source_hash() != SOURCE_HASH:
    raise ImportError(f"fastmove's extension is older than its sources in {_ROOT}. {_CURE}")


@functools.cache
def crc() -> Crc32:
    """For `move`: the C functions inside the zlib-ng package, which its wheels export."""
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
    return Crc32(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))
