"""One path in an fsspec file system, seen as it is now and not as some cache remembers it."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from typing import Any, NamedTuple

from . import backends
from .requests import Requests

# What the back ends call the facts that change when an object is replaced.
_VERSION = re.compile(
    "size|etag|generation|version_?id|mtime|modif(y|ied|icationtime)|last.?modified|updated|created"
    "|blob_id|sha|file_?id",
    re.I,
)


class RemotePath(NamedTuple):
    fs: Any
    path: str
    call: Requests

    def sibling(self, name: str) -> RemotePath:
        return self._replace(path=posixpath.join(posixpath.dirname(self.path), name))

    def without_cache(self) -> RemotePath:
        return self._replace(fs=self.fs.fs).without_cache() if backends.is_cache(self.fs) else self

    def open(self, mode: str, **options: Any) -> Any:
        return self.call(self.fs.open, self.path, mode, **options)

    def facts(self) -> dict[str, Any]:
        self.forget_listings()
        return self.call.patiently(self.fs.info, self.path)

    def facts_if_any(self) -> dict[str, Any] | None:
        """Unlike fsspec's `exists`, this does not take every failure for an absence."""
        try:
            return self.facts()
        except FileNotFoundError:
            return None

    @staticmethod
    def version(facts: dict[str, Any]) -> dict[str, Any]:
        """The facts that change when an object is replaced."""
        return {key: value for key, value in facts.items() if _VERSION.fullmatch(key)}

    def listing(self) -> dict[str, dict[str, Any]]:
        """The facts of each name in a folder."""
        self.forget_listings()
        found = self.call.patiently(self.fs.ls, self.path, detail=True)
        return {posixpath.basename(facts["name"].rstrip("/")): facts for facts in found}

    def discard(self) -> None:
        """Removes a file of our own, if it is there and that can be done."""
        with contextlib.suppress(Exception):
            self.fs.rm_file(self.path)

    def forget_listings(self) -> None:
        """adlfs and others answer `info` from the parent's listing, and drop only what is named."""
        for path in (self.path, posixpath.dirname(self.path)):
            with contextlib.suppress(Exception):  # a parent may be no valid path, as a Hub user is
                self.fs.invalidate_cache(path)

    def forget(self) -> None:
        """After a change, drops all that is cached of the object."""
        self.forget_listings()
        if backends.is_cache(self.fs):
            with contextlib.suppress(Exception):
                self.fs.pop_from_cache(self.path)
            with contextlib.suppress(OSError):  # `simplecache` keeps no record to pop
                os.unlink(os.path.join(self.fs.storage[-1], self.fs.hash_name(self.path)))
            self._replace(fs=self.fs.fs).forget()
