"""What is known of fsspec's back ends, from their source. Of any other, nothing is assumed."""

from __future__ import annotations

from typing import Any, NamedTuple

from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractFileSystem


class Store(NamedTuple):
    """An object store: it needs no folders, and shows nothing of an upload until its end."""

    file_class: str  # that uploads so. Another, as for Google's zonal buckets, may write in place.
    has_commit: bool  # or else `close` is what replaces the object
    most_parts: int | None = None


_STORES = {
    "s3": Store("S3File", has_commit=True, most_parts=10_000),
    "gs": Store("GCSFile", has_commit=True),
    "abfs": Store("AzureBlobFile", has_commit=False),
    "hf": Store("HfFileSystemFile", has_commit=False),
}
# The `cat_file` of others may ignore the range (sshfs), or fail to seek (Arrow).
_SERVE_RANGES = {"s3", "gs", "abfs", "http", "memory"}
# Others that are not asynchronous may share one connection among their calls.
_THREAD_SAFE = {"dbfs", "hf", "memory", "webhdfs"}


def protocols(fs: Any) -> set[str]:
    """A file system's protocols. Empty for Arrow's, which only calls itself "s3" or "gcs"."""
    if is_arrow(fs):
        return set()
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def store_of(fs: Any) -> Store | None:
    return next((_STORES[name] for name in protocols(fs) if name in _STORES), None)


def serves_ranges(fs: Any) -> bool:
    return bool(protocols(fs) & _SERVE_RANGES)


def is_thread_safe(fs: Any) -> bool:
    return bool(fs.async_impl or protocols(fs) & _THREAD_SAFE)


def is_arrow(fs: Any) -> bool:
    return any(cls.__name__ == "ArrowFSWrapper" for cls in type(fs).__mro__)


def is_cache(fs: Any) -> bool:
    return hasattr(type(fs), "pop_from_cache")


def implements(fs: Any, method: str) -> bool:
    """Whether a back end has a method of its own, asynchronous or not, in place of fsspec's."""
    classes = set(type(fs).__mro__) - {AbstractFileSystem, AsyncFileSystem}
    return any(method in vars(cls) or f"_{method}" in vars(cls) for cls in classes)
