"""A folder, or a file in one, that is either local or behind a URL."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, NamedTuple

from .names import is_url, joined
from .saving import StorageOptions

if TYPE_CHECKING:
    from .remote import Remote


class Place(NamedTuple):
    path: str
    options: StorageOptions

    def __truediv__(self, name: str) -> Place:
        join = joined if is_url(self.path) else os.path.join
        return Place(join(self.path, name), self.options)

    def remote(self) -> Remote | None:
        """None for a local place."""
        if not is_url(self.path):
            return None
        from .remote import Remote  # importing fsspec takes a while

        return Remote(self.path, self.options)

    def versions(self) -> dict[str, object]:
        """For each name in the folder, a value that changes when its file is replaced."""
        found: dict[str, object] = {}
        with contextlib.suppress(FileNotFoundError):
            if remote := self.remote():
                return remote.versions()
            for name in os.listdir(self.path):
                found[name] = None  # stays if it has just been removed, or is a dangling link
                with contextlib.suppress(FileNotFoundError):
                    facts = os.stat(os.path.join(self.path, name))
                    found[name] = facts.st_ino, facts.st_size, facts.st_mtime_ns
        return found

    def is_link(self) -> bool:
        return not is_url(self.path) and os.path.islink(self.path)

    def make_folder(self) -> None:
        remote = self.remote()
        remote.make_folder() if remote else os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        remote = self.remote()
        with contextlib.suppress(FileNotFoundError):
            remote.remove() if remote else os.unlink(self.path)

    def remove_folder(self) -> None:
        """Removes the folder if it is empty."""
        remote = self.remote()
        with contextlib.suppress(OSError):
            remote.remove_folder() if remote else os.rmdir(self.path)
