"""Imports the compiled engine, and refuses one that is missing or stale."""

from __future__ import annotations

import hashlib
from pathlib import Path

__all__ = ["core"]

_ROOT = Path(__file__).parents[2]
_CURE = (
    "In a checkout, build it with `pip install -e .`, or run from another folder to use an "
    "installed copy. Otherwise reinstall fastmove."
)

try:
    import fastmove._core as core
except ImportError as error:
    raise ImportError(f"fastmove's extension is not built in {_ROOT} ({error}). {_CURE}") from error


def _source_hash() -> str:
    """The hash that CMakeLists.txt compiles in."""
    sources = (path for path in (_ROOT / "csrc").rglob("*") if path.suffix in (".cpp", ".h"))
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return hashlib.sha256(";".join(digests).encode()).hexdigest()


if (_ROOT / "csrc" / "pipeline.cpp").exists() and _source_hash() != core.SOURCE_HASH:
    raise ImportError(f"fastmove's extension is older than its sources in {_ROOT}. {_CURE}")
